"""Word similarity and analogies. Items with a word outside the vocabulary are left out, and coverage is reported."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from etils import epath

from lmscale.errors import UserError
from lmscale.results import Score, Table
from lmscale.training.validation import ratio
from lmscale.word_vectors.benchmark_files import read_items
from lmscale.word_vectors.settings import WordEvalSettings
from lmscale.word_vectors.vectors import WordVectors

logger = logging.getLogger(__name__)

FILES = {"wordsim353": "wordsim353.tsv", "simlex999": "simlex999.txt", "analogies": "questions-words.txt"}
CANDIDATES = 300_000  # the most frequent words, among which an analogy's answer is sought, as in gensim
SHOWN_WORDS, SHOWN_NEIGHBOURS = 12, 8
_SCORES_AT_ONCE = 2**24


@dataclass(frozen=True)
class Benchmark:
    name: str
    items: Sequence[Sequence[str]]  # two words each, or an analogy's four
    ratings: Sequence[float] = ()  # of pairs

    def score(self, vectors: WordVectors) -> list[Score]:
        most = len(vectors) if self.ratings else min(len(vectors), CANDIDATES)
        places = np.array([[vectors.index(word) for word in item] for item in self.items], float)
        covered = (places < most).all(1)  # an unknown word's place is NaN
        places, scores = places[covered].astype(int), []
        if self.ratings and (found := _spearman(vectors, places, np.array(self.ratings)[covered])):
            scores = [Score(self.name, None, "spearman", *found, 0.0, primary=True, items=len(places))]
        elif not self.ratings and len(places):
            right = _answers(vectors.directions[:most], places[:, :3]) == places[:, 3]
            found, chance = ratio(right, np.ones(len(right))), 1 / max(most - 3, 1)
            scores = [Score(self.name, None, "acc", *found, chance, primary=True, items=len(places))]
        if covered.mean() < 0.9:
            outcome = "only those are scored" if scores else "it gets no score"
            logger.warning(
                "The vocabulary covers %d of the %d items of %s, and %s.",
                len(places),
                int(covered.size),
                self.name,
                outcome,
            )
        return [*scores, Score(self.name, None, "coverage", float(covered.mean()), items=int(covered.size))]


def _spearman(
    vectors: WordVectors, pairs: np.ndarray, ratings: np.ndarray
) -> tuple[float, float | None] | None:
    """With Bonett and Wright's standard error. None where there is no order to compare."""
    from scipy.stats import spearmanr

    cosines = np.prod(vectors.directions[pairs], axis=1).sum(-1)
    if len(pairs) < 4 or not (np.ptp(cosines) and np.ptp(ratings)):
        return None
    rho = float(spearmanr(cosines, ratings).statistic)
    return rho, (1 - rho**2) * math.sqrt((1 + rho**2 / 2) / (len(pairs) - 3))


def _answers(directions: np.ndarray, questions: np.ndarray) -> np.ndarray:
    """The word nearest to b - a + c, other than those three."""
    answers = []
    for part in np.array_split(questions, 1 + len(questions) * len(directions) // _SCORES_AT_ONCE):
        a, b, c = directions[part.T]
        cosines = (b - a + c) @ directions.T
        np.put_along_axis(cosines, part, -np.inf, axis=1)
        answers.append(cosines.argmax(1))
    return np.concatenate(answers)


def neighbour_table(vectors: WordVectors, words: Sequence[str]) -> Table:
    def nearest(word: str) -> str:
        try:
            return ", ".join(
                f"{near} ({cos:.2f})" for near, cos in vectors.neighbours(word, SHOWN_NEIGHBOURS)
            )
        except UserError:
            return "(not in the vocabulary)"

    ranks = np.unique(np.geomspace(1 + len(vectors) // 500, len(vectors), SHOWN_WORDS).astype(int)) - 1
    words = words or [vectors.words[rank] for rank in ranks]
    return Table("Nearest neighbours", ["word", "neighbours (cosine)"], [[w, nearest(w)] for w in words])


def load_benchmarks(settings: WordEvalSettings) -> list[Benchmark]:
    tasks = settings.tasks or (tuple(FILES) if settings.data_dir else ())
    found = [read_benchmark(*_locate(task.strip(), settings.data_dir)) for task in tasks]
    if len({benchmark.name for benchmark in found}) < len(found):
        raise UserError(f"eval.tasks has two tasks of one name: {', '.join(tasks)}. Drop or rename one.")
    return found


def _locate(task: str, data_dir: str | None) -> tuple[str, epath.Path]:
    if task not in FILES:
        if not (path := epath.Path(task).expanduser()).exists():
            raise UserError(f"eval.tasks: {task} is neither a file nor one of {', '.join(FILES)}.")
        return epath.Path(path.name.removesuffix(".gz")).stem, path
    folders = (
        [epath.Path(data_dir).expanduser() / part for part in ("word_similarity", "")] if data_dir else []
    )
    for path in (folder / (FILES[task] + ending) for folder in folders for ending in ("", ".gz")):
        if path.exists():
            return task, path
    raise UserError(
        f"{task} needs eval.data_dir to be a folder with {FILES[task]} (see docs/word-vectors.md)."
    )


def read_benchmark(name: str, path: epath.Path) -> Benchmark:
    return Benchmark(name, *read_items(path))
