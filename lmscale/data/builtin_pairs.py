"""Built-in parallel text: sentences of a small grammar, in English and French.

A model must learn a vocabulary, move each adjective behind its noun, and make words agree with that noun's gender.
"""

import functools
import random

PAIRS = 20_000
SEED = 0


def _words(text: str) -> list[list[str]]:
    return [entry.split("/") for entry in text.split()]


_NOUNS = (
    _words("cat/chat dog/chien wolf/loup horse/cheval rabbit/lapin fox/renard duck/canard sheep/mouton"),
    _words("cow/vache goat/chèvre mouse/souris hen/poule turtle/tortue fly/mouche frog/grenouille"),
)
# After the English come the masculine and the feminine.
_ARTICLES = _words("the/le/la a/un/une this/ce/cette my/mon/ma your/ton/ta our/notre/notre")
_ADJECTIVES = _words(
    "black/noir/noire white/blanc/blanche green/vert/verte grey/gris/grise slow/lent/lente "
    "heavy/lourd/lourde happy/heureux/heureuse sad/triste/triste"
)
_VERBS = _words("sees/voit follows/suit finds/trouve likes/aime hears/entend hides/cache feeds/nourrit")
_PREPOSITIONS = _words("with/avec without/sans behind/derrière under/sous")


def _noun_phrase(rng: random.Random) -> list[str]:
    gender = rng.randrange(2)
    article, noun, adjective = map(rng.choice, (_ARTICLES, _NOUNS[gender], _ADJECTIVES))
    if rng.random() < 0.3:
        return [f"{article[0]} {noun[0]}", f"{article[1 + gender]} {noun[1]}"]
    return [
        f"{article[0]} {adjective[0]} {noun[0]}",
        f"{article[1 + gender]} {noun[1]} {adjective[1 + gender]}",
    ]


def _sentence(rng: random.Random) -> tuple[str, str]:
    parts = [_noun_phrase(rng), rng.choice(_VERBS), _noun_phrase(rng)]
    if rng.random() < 0.5:
        parts += [rng.choice(_PREPOSITIONS), _noun_phrase(rng)]
    english, french = (" ".join(words) + "." for words in zip(*parts, strict=True))
    return english, french


@functools.cache
def pairs() -> list[tuple[str, str]]:
    rng = random.Random(SEED)
    return [_sentence(rng) for _ in range(PAIRS)]
