"""Which of a graph's concepts a text mentions."""

from collections.abc import Collection, Sequence

from lmscale.word_vectors.settings import WordDataSettings
from lmscale.word_vectors.vocabulary import split_words

MOST_WORDS = 5  # in a mention
_WORDS = WordDataSettings()
_ARTICLES = ("a", "an", "the")
_STOP_WORDS = """
    a about after all also an and any are as at be been before being but by can could did do does for from had has
    have he her him his how i if in into is it its likely may me might most much my no not of often on one or our
    she should so some someone something that the their them then there these they this those to us very was we
    were what when where which while who why will with would you your
"""
STOP_WORDS = frozenset(_STOP_WORDS.split())
# An English word's ending, and what its dictionary form may have instead.
_ENDINGS: tuple[tuple[str, str], ...] = (
    *(("'s", ""), ("s", ""), ("es", ""), ("ies", "y"), ("ied", "y")),
    *(("ed", "e"), ("ed", ""), ("ing", "e"), ("ing", "")),
)


def phrase(text: str) -> str:
    """The spelling under which a concept is known."""
    return " ".join(split_words(text.replace("_", " "), _WORDS))


class Matcher:
    def __init__(self, concepts: Sequence[str], degrees: Sequence[int]) -> None:
        self._ids, self._degrees = {concept: index for index, concept in enumerate(concepts)}, degrees
        self._words = {word for concept in concepts for word in concept.split()}

    def __call__(self, text: str) -> list[int]:
        """Runs of words, as they are or in their dictionary forms. Longer and rarer concepts come first."""
        words, found = phrase(text).split(), {}
        plain = [dictionary_form(word, self._words) for word in words]
        for form in words, plain, [word for word in plain if word not in _ARTICLES]:
            for start in range(len(form)):
                for stop in range(start + 1, min(start + MOST_WORDS, len(form)) + 1):
                    concept = self._ids.get(" ".join(form[start:stop]))
                    if concept is not None and not STOP_WORDS.issuperset(form[start:stop]):
                        found[concept] = (start - stop, self._degrees[concept], concept)
        return sorted(found, key=found.__getitem__)


def dictionary_form(word: str, known: Collection[str]) -> str:
    if word in STOP_WORDS or word.endswith("ss"):
        return word
    stems = [word.removesuffix(ending) + instead for ending, instead in _ENDINGS if word.endswith(ending)]
    stems += [stem[:-1] for stem in stems if stem[-2:-1] == stem[-1:]]  # running, stopped
    return next((stem for stem in stems if len(stem) > 2 and stem in known), word)
