"""Word vectors: CBOW, skip-gram, GloVe and fastText, trained on the one loop and scored on word benchmarks."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from etils import epath

from lmscale import files
from lmscale.data.corpus import Corpus, check_source, prepare_corpus
from lmscale.errors import UserError
from lmscale.jobs.configuring.fields import Flat
from lmscale.jobs.configuring.request import Request
from lmscale.jobs.configuring.run_settings import TrainingSettings
from lmscale.jobs.inputs import corpus_inputs, existing, shared_corpus
from lmscale.jobs.running.course import Course, Outcome, Snapshot, TrainingJob
from lmscale.jobs.running.training import run_sweep
from lmscale.models.settings import Execution, ModelSettings
from lmscale.objectives.base import Batch, Variables
from lmscale.parallel import hosts
from lmscale.parallel.mesh import Machine, MeshShape
from lmscale.results import BUDGETS, Score
from lmscale.scaling.accounting import ParamCount, Workload
from lmscale.training import validation
from lmscale.training.loop import Spent
from lmscale.training.memory import Memory
from lmscale.training.plan import Plan
from lmscale.training.schedule import make_schedule
from lmscale.word_vectors.benchmarks import load_benchmarks, neighbour_table
from lmscale.word_vectors.lessons import CountLesson, TextLesson
from lmscale.word_vectors.runs import write_vocabulary
from lmscale.word_vectors.settings import PARTICULAR, VectorSettings, WordDataSettings, WordEvalSettings
from lmscale.word_vectors.vectors import WordVectors
from lmscale.word_vectors.vocabulary import Vocabulary, word_tokenizer

LENGTH = 1000  # of a row, like word2vec's longest sentence
SMALL_TEXT = 2 * 10**7  # words; the papers' settings are for billions
_TRAIN = (
    "steps tokens flops batch_size length schedule warmup_steps warmup_fraction decay_end cooldown_fraction "
    "final_rate log_every validate_every validation_tokens checkpoint_every keep_checkpoints"
)
_SHARED = {"optimizer.learning_rate", *(f"train.{name}" for name in _TRAIN.split())}


@dataclass(frozen=True)
class Settings(TrainingSettings):
    LENGTHS = ("objective.epochs", *BUDGETS)

    objective: VectorSettings = field(default_factory=VectorSettings)
    data: WordDataSettings = field(default_factory=WordDataSettings)
    eval: WordEvalSettings = field(default_factory=WordEvalSettings)


class VectorCourse(Course):
    settings: Settings

    def __init__(self, settings: Settings, corpus: Corpus, vocabulary: Vocabulary, machine: Machine) -> None:
        self.settings, self.name, self.vocabulary = settings, settings.objective.name, vocabulary
        self.tokenizer = corpus.tokenizer
        self.fingerprint = files.fingerprint([corpus.fingerprint, len(vocabulary.words)])
        kind = CountLesson if self.name == "glove" else TextLesson
        self.lesson = kind(settings.objective, corpus, vocabulary, settings.train.length or LENGTH)
        self.objective = self.lesson.objective
        self.held_out = self.lesson.held_out(settings.train.validation_tokens)
        self.plan = self._plan(machine)
        self.notes = [
            f"The corpus {settings.data.source or 'builtin'} has {vocabulary.counts.sum():,} occurrences of "
            f"{len(vocabulary.words):,} words to train on."
        ]
        if self.name == "glove":
            self.notes.append(
                f"GloVe's tokens are co-occurrence counts, of which it has {self.lesson.tokens:,}."
            )
            if (
                settings.objective.full_count >= VectorSettings.full_count
                and corpus.train_tokens < SMALL_TEXT
            ):
                self.notes.append("On so little text GloVe learns far better with objective.full_count=10.")
        if machine.devices > 1:
            self.notes.append("Every device does all the work, so word vectors train no faster than on one.")

    def _plan(self, machine: Machine) -> Plan:
        train, method, lesson = self.settings.train, self.settings.objective, self.lesson
        if not (train.steps or train.tokens or train.flops):
            train = dataclasses.replace(train, tokens=math.ceil(method.passes * lesson.tokens))
        length, words = train.length or LENGTH, len(self.vocabulary.words)
        params = sum(map(math.prod, method.shapes(words).values()))
        workload = Workload(ParamCount(params, 0), lambda _: lesson.flops_per_token)
        return Plan(
            ModelSettings(
                layers=1, width=method.width, heads=1, vocab_size=words, causal=False
            ),  # a stand-in
            workload,
            make_schedule(train, length, workload.flops_per_token),
            machine,
            MeshShape(machine.devices, 1, 1),
            Execution(machine.platform),
            train.batch_size,
            # A second copy of the tables exists while they are drawn, and while they are saved.
            Memory(4 * params * (1 + (self.name == "glove")), 4 * params, 64 * method.at_once * method.width),
            None,
        )

    def rows(self, step: int, numbers: np.ndarray) -> Batch:
        return self.lesson.rows(self.settings.seed, numbers)

    def starting_values(self) -> Variables | None:
        return self.lesson.given

    def spent(self, step: int) -> Spent:
        spent = super().spent(step)
        return spent._replace(epochs=spent.tokens / self.lesson.tokens)

    def validate(self, snapshot: Snapshot) -> list[Score]:
        rows, baselines, tokens = self.held_out
        per_call = self.lesson.rows_per_validation
        per_call += -per_call % self.plan.shape.devices
        tallies = snapshot.over_rows(validation.held_out, self.objective, rows, per_call)
        return validation.scores_of(tallies, baselines, tokens)

    def score(self, snapshot: Snapshot) -> Outcome:
        hosts.doing("scoring and writing the vectors", may_take_long=True)
        settings = self.settings
        vectors = WordVectors.from_params(
            self.vocabulary.words, snapshot.variables.params, settings.objective, settings.data.lowercase
        )
        if snapshot.folder and hosts.is_primary():
            vectors.save(snapshot.folder / "vectors.bin", binary=True)
            vectors.save(snapshot.folder / "vectors.txt")
        scores = [score for benchmark in _benchmarks(settings.eval) for score in benchmark.score(vectors)]
        return Outcome(
            scores, [neighbour_table(vectors, [word.strip() for word in settings.eval.neighbours])]
        )

    def save_beside(self, folder: epath.Path) -> None:
        write_vocabulary(folder, self.vocabulary.words, self.vocabulary.counts)


def defaults(known: Flat) -> Flat:
    """Only here is it known which settings were given, so those that would do nothing are refused here."""
    method = known.get("objective.name", VectorSettings.name)
    foreign = {f"objective.{name}" for names in PARTICULAR.values() for name in names}
    foreign -= {f"objective.{name}" for name in PARTICULAR[method]}
    for name in known:
        if name in foreign or (name.startswith(("train.", "optimizer.", "mesh.")) and name not in _SHARED):
            raise UserError(f"{name} does not apply to {method} vectors: leave it out.")
    return {
        "optimizer.learning_rate": 0.025,
        "train.schedule": "linear",
        "train.warmup_fraction": 0.0,
        "train.final_rate": 0.0,
        "train.batch_size": 64,
        "train.length": LENGTH,
        "train.validation_tokens": 2**18,
    }


def courses(
    runs: Mapping[str, Settings], machine: Machine, workdir: epath.Path | None
) -> dict[str, VectorCourse]:
    _benchmarks.cache_clear()
    for settings in runs.values():
        check_source(settings.data)
        _benchmarks(settings.eval)

    @functools.cache
    def words_of(data: WordDataSettings) -> tuple[Corpus, Vocabulary]:
        tokenizer = word_tokenizer(data)
        corpus = shared_corpus(data, workdir, tokenizer) if workdir else prepare_corpus(data, None, tokenizer)
        hosts.doing("counting words", may_take_long=True)
        return corpus, Vocabulary.of(corpus, tokenizer, data.min_count)

    hosts.doing("loading text", may_take_long=True)
    return {name: VectorCourse(run, *words_of(run.data), machine) for name, run in runs.items()}


_benchmarks = functools.cache(load_benchmarks)


def _scored_with(settings: Settings) -> str:
    benchmarks = [vars(benchmark) for benchmark in _benchmarks(settings.eval)]
    return files.fingerprint([benchmarks, settings.eval.neighbours])


JOB = TrainingJob(
    "word_vectors",
    Settings,
    # Both the tables' size and the run's length follow from the text, so even a plan reads it.
    lambda settings, machine: courses({"": settings}, machine, None)[""].plan,
    courses,
    lambda settings: corpus_inputs(settings.data) + existing([settings.eval.data_dir, *settings.eval.tasks]),
    defaults,
    lambda runs: list(map(_scored_with, runs)),
)


def run(request: Request) -> int:
    return run_sweep(JOB, request)
