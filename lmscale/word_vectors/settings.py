"""What can be set about word vectors."""

from dataclasses import dataclass
from typing import Annotated, Literal

from lmscale.data.settings import DataSettings
from lmscale.errors import UserError, require_positive

MOST_WINDOW = 100


@dataclass(frozen=True)
class WordDataSettings(DataSettings):
    tokenizer: Annotated[str, "Always whole words."] = "words"
    vocab_size: Annotated[int, "Most words that get a vector; the most frequent are kept."] = 1_000_000
    validation_share: Annotated[float, "The share of documents held out for validation."] = 0.01
    min_count: Annotated[int, "Words that are rarer in the training text are removed from it."] = 5
    lowercase: Annotated[bool, "Fold words to lower case."] = True
    words: Annotated[
        Literal["letters", "spaces"],
        "A word is a run of letters and digits, or all that lies between spaces.",
    ] = "letters"

    def __post_init__(self) -> None:
        if self.tokenizer != "words" or self.cased:
            raise UserError(
                "Word vectors take no data.tokenizer or data.cased: data.words and data.lowercase define a word."
            )
        super().__post_init__()
        require_positive("data", self, "vocab_size min_count")


@dataclass(frozen=True)
class VectorSettings:
    name: Annotated[Literal["cbow", "skipgram", "glove", "fasttext"], "The method."] = "skipgram"
    width: Annotated[int, "Size of a word's vector."] = 100
    window: Annotated[int, "Most words on each side that count as a word's context."] = 5
    epochs: Annotated[
        float | None, "Length of the run in passes; by default 5, and GloVe's 50, or 100 from a width of 300."
    ] = None
    at_once: Annotated[int, "Words, or GloVe's counts, whose updates are computed together."] = 1024
    negatives: Annotated[int, "Noise words for each true one. Not for GloVe."] = 5
    noise_power: Annotated[float, "Noise words are drawn by their count to this power. Not for GloVe."] = 0.75
    subsample: Annotated[
        float | None, "Words above this frequency are dropped at random; None keeps all. Not for GloVe."
    ] = 1e-3
    shortest_ngram: Annotated[int, "fastText: fewest characters in an n-gram."] = 3
    longest_ngram: Annotated[int, "fastText: most characters in an n-gram."] = 6
    buckets: Annotated[int, "fastText: rows that the n-grams are hashed into."] = 2_000_000
    full_count: Annotated[float, "GloVe: the count from which a pair has full weight, x_max."] = 100.0
    count_power: Annotated[float, "GloVe: the power by which the weight grows up to there, α."] = 0.75

    def __post_init__(self) -> None:
        require_positive(
            "objective",
            self,
            "width window epochs at_once negatives subsample shortest_ngram buckets full_count",
        )
        if self.window > MOST_WINDOW:
            raise UserError(f"objective.window must be at most {MOST_WINDOW}, not {self.window}.")
        if self.longest_ngram < self.shortest_ngram:
            raise UserError("objective.longest_ngram cannot be below objective.shortest_ngram.")
        if (self.subsample or 0) >= 1:
            raise UserError(f"objective.subsample is a frequency below 1, not {self.subsample}.")

    @property
    def passes(self) -> float:
        return self.epochs or (5 if self.name != "glove" else 50 if self.width < 300 else 100)

    def shapes(self, words: int) -> dict[str, tuple[int, int]]:
        """Of the two tables. fastText's n-grams follow its words, and GloVe's rows end with a bias."""
        columns = self.width + (self.name == "glove")
        return {
            "inputs": (words + self.buckets * (self.name == "fasttext"), columns),
            "outputs": (words, columns),
        }


_SAMPLING = ("negatives", "noise_power", "subsample")
# The settings that only some methods have.
PARTICULAR = {
    "cbow": _SAMPLING,
    "skipgram": _SAMPLING,
    "fasttext": (*_SAMPLING, "shortest_ngram", "longest_ngram", "buckets"),
    "glove": ("full_count", "count_power"),
}


@dataclass(frozen=True)
class WordEvalSettings:
    tasks: Annotated[
        tuple[str, ...],
        "wordsim353, simlex999, analogies, or paths of such files; by default all three if `data_dir` is set.",
    ] = ()
    data_dir: Annotated[str | None, "A folder that holds those three, itself or in word_similarity/."] = None
    neighbours: Annotated[
        tuple[str, ...],
        "Words whose nearest neighbours the report shows; by default some of all frequencies.",
    ] = ()
