"""Trains an encoder-decoder from scratch on parallel text, and scores its translations."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from etils import epath

from lmscale import files
from lmscale.data.corpus import PADDING
from lmscale.data.framing import Frame
from lmscale.data.order import shuffled
from lmscale.data.parallel_corpus import ParallelCorpus, TokenPairs, prepare_pairs
from lmscale.data.parallel_text import ParallelSettings, ParallelText, parts_of
from lmscale.errors import UserError
from lmscale.evaluation.model import Model
from lmscale.evaluation.translation import TranslationSettings, score_translations, translate
from lmscale.jobs import plan as planning
from lmscale.jobs.configuring.request import Request
from lmscale.jobs.configuring.run_settings import TrainingSettings
from lmscale.jobs.configuring.vocabulary import planned_model
from lmscale.jobs.inputs import existing, local, shared
from lmscale.jobs.running.course import Course, Outcome, Snapshot, TrainingJob
from lmscale.jobs.running.training import run_sweep
from lmscale.models.settings import ModelSettings
from lmscale.models.weights import Weights
from lmscale.objectives.base import Batch
from lmscale.objectives.cross_entropy import IGNORED
from lmscale.objectives.method import unigram_loss
from lmscale.objectives.seq2seq import Pair, Seq2Seq, pair_rows
from lmscale.parallel import hosts
from lmscale.parallel.mesh import Machine
from lmscale.results import Score, Table
from lmscale.training import validation
from lmscale.training.loop import Spent
from lmscale.training.plan import Plan, make_plan

SHOWN = 10  # translations in the report


@dataclass(frozen=True)
class Settings(TrainingSettings):
    label_smoothing: Annotated[float, "Share of each target that is spread over the whole vocabulary."] = 0.1
    model: ModelSettings = field(default_factory=ModelSettings)
    data: ParallelSettings = field(default_factory=ParallelSettings)
    eval: TranslationSettings = field(default_factory=TranslationSettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.label_smoothing < 1:
            raise UserError(f"label_smoothing must be at least 0 and below 1, not {self.label_smoothing}.")
        if not self.model.encoder_layers:
            raise UserError("Translation needs an encoder-decoder: set model.encoder_layers.")
        if self.train.short_fraction or not self.train.isolate_documents:
            raise UserError(
                "Pairs are packed into rows of one length, and each sees only itself: "
                "leave train.short_fraction and train.isolate_documents as they are."
            )
        if (self.eval.max_tokens or 0) > self.model.context - 2:
            raise UserError(
                f"eval.max_tokens can be at most {self.model.context - 2} with this model.context."
            )


class Translation(Course):
    name = "translation"
    settings: Settings

    def __init__(self, settings: Settings, corpus: ParallelCorpus, machine: Machine) -> None:
        self.corpus, self.tokenizer, self.fingerprint = corpus, corpus.tokenizer, corpus.fingerprint
        self.plan = plan = plan_for(settings, machine, self.live_vocab)
        self.settings = dataclasses.replace(settings, model=plan.model)
        if plan.model.vocab < self.live_vocab:
            raise UserError(
                f"The tokenizer has {self.live_vocab:,} pieces but the model only {plan.model.vocab:,}. "
                "Raise model.vocab_size, or use a smaller tokenizer."
            )
        self.frame, length = Frame.of(corpus.tokenizer), plan.schedule.length
        self.packs, self.held_out = (
            _packs(pairs, length, self.frame.overhead) for pairs in (corpus.train, corpus.validation)
        )
        if not (self.packs and self.held_out):
            raise UserError(f"Rows of {length} tokens are too short for these pairs. Raise model.context.")
        most = max(int(np.diff(packs.edges).max()) for packs in (self.packs, self.held_out))
        execution = dataclasses.replace(plan.execution, most_segments=most + 1)
        self.objective = Seq2Seq(plan.model, execution, self.live_vocab, settings.label_smoothing)
        kept = len(self.packs.members), len(self.held_out.members)
        self.notes = [
            f"{settings.data.source or 'builtin'} gives {kept[0]:,} training and {kept[1]:,} validation pairs; "
            f"{len(corpus.train) + len(corpus.validation) - sum(kept):,} more are longer than a row of "
            f"{length} tokens and are left out."
        ]

    def rows(self, step: int, numbers: np.ndarray) -> Batch:
        rows = shuffled(np.maximum(numbers, 0), len(self.packs), self.settings.seed, 0)
        packs = [
            () if number == PADDING else self.packs[row] for number, row in zip(numbers, rows, strict=True)
        ]
        return self._laid_out(self.corpus.train, packs)

    def _laid_out(self, pairs: TokenPairs, packs: Sequence[Sequence[int] | np.ndarray]) -> Batch:
        length = self.plan.schedule.length
        return pair_rows([[Pair.of(self.frame, *pairs[i]) for i in pack] for pack in packs], length, length)

    def spent(self, step: int) -> Spent:
        return super().spent(step)._replace(epochs=self.plan.schedule.rows_after(step) / len(self.packs))

    def validate(self, snapshot: Snapshot) -> list[Score]:
        affordable = max(1, self.settings.train.validation_tokens // self.plan.schedule.length)
        count = min(len(self.held_out), affordable)
        rows = self._laid_out(self.corpus.validation, [self.held_out[row] for row in range(count)])
        targets = rows["targets"][rows["targets"] != IGNORED]
        tallies = snapshot.over_rows(validation.held_out, self.objective, rows, self.plan.layout(count)[1])
        return validation.scores_of(tallies, {"val_loss": unigram_loss(targets)}, len(targets))

    def score(self, snapshot: Snapshot) -> Outcome:
        plan, settings = self.plan, self.settings
        weights = Weights(
            plan.model,
            snapshot.variables.params,
            self.live_vocab,
            plan.execution.precision,
            snapshot.weights_id(),
        )
        model = snapshot.stoppable(Model(weights, self.tokenizer, snapshot.mesh))
        sources, references = zip(*self.corpus.test[: settings.eval.limit], strict=True)
        translations = translate(model, sources, settings.eval)
        if snapshot.folder and hosts.is_primary():
            written = {"sources": sources, "references": references, "translations": translations}
            for name, texts in written.items():
                lines = "".join(" ".join(text.splitlines()) + "\n" for text in texts)
                files.write_atomically(snapshot.folder / f"{name}.txt", lines)
        task = "test" if settings.data.test_source else "validation"
        shown = list(zip(sources, translations, references, strict=True))[:SHOWN]
        return Outcome(
            score_translations(task, sources, references, translations),
            [Table("The first translations", ("Source", "Translation", "Reference"), shown)],
        )


_packs = functools.lru_cache(maxsize=4)(TokenPairs.packs)  # the runs of a sweep share them


def plan_for(settings: Settings, machine: Machine, tokenizer_size: int | None = None) -> Plan:
    model = planned_model(settings.model, settings.data.vocabulary, tokenizer_size)
    return make_plan(model, settings.train, settings.optimizer.name, settings.mesh, machine)


def courses(runs: Mapping[str, Settings], machine: Machine, workdir: epath.Path) -> dict[str, Translation]:
    planning.require_fits({name: plan_for(settings, machine) for name, settings in runs.items()})
    hosts.doing("loading text", may_take_long=True)
    corpus_for = functools.cache(lambda data: shared(prepare_pairs, data, workdir))
    return {name: Translation(run, corpus_for(run.data), machine) for name, run in runs.items()}


def _local_inputs(settings: Settings) -> list[str]:
    data = settings.data
    named = [name for name in (data.source, data.validation_source, data.test_source) if name]
    parts = [part for name in named if name != "builtin" for part in parts_of(name)]
    return local(parts) + existing([data.tokenizer])


def _scored_with(settings: Settings) -> str:
    name, columns = settings.data.test_source, settings.data.columns
    return files.fingerprint(
        [dataclasses.asdict(settings.eval), name and ParallelText.find(name, columns).identity]
    )


JOB = TrainingJob(
    "translate",
    Settings,
    plan_for,
    courses,
    _local_inputs,
    defaults=lambda known: {"train.isolate_documents": True},
    scored_with=lambda runs: list(map(_scored_with, runs)),
)


def run(request: Request) -> int:
    return run_sweep(JOB, request)
