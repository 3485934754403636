"""Tokenizers of whole words or whole characters. One too rare for an id is a run of bytes, so no text is lost."""

import itertools
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
import tokenizers
from jaxtyping import Bool
from tokenizers import decoders, models, pre_tokenizers, trainers

from lmscale.data.subwords import BPE_SPECIALS, with_bpe_specials
from lmscale.data.tokenizer import HubTokenizer, Tokenizer

CONTINUES = "⋯"  # before each byte of a run but the first; no byte is written as this character
UNKNOWN = BPE_SPECIALS.index("<unk>")  # no text is encoded as it, but a rare word may be predicted as it
_ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())
_PAGE = 256  # code points


def train_words(texts: Sequence[str], vocab_size: int) -> HubTokenizer:
    """Words are cut as GPT-2 cuts them, each with the space before it."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return _tokenizer(splitter, _by_frequency(splitter, texts, vocab_size), vocab_size)


def train_characters(texts: Sequence[str], vocab_size: int) -> HubTokenizer:
    """Spare ids go to the corpus's characters' neighbours in Unicode, which later text is likely to hold."""
    each = pre_tokenizers.Split(tokenizers.Regex(r"[\s\S]"), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    seen = _by_frequency(each, texts, vocab_size)
    units = [
        as_bytes.pre_tokenize_str(character)[0][0] for character in itertools.chain(seen, _neighbours(seen))
    ]
    return _tokenizer(pre_tokenizers.Sequence([each, as_bytes]), units, vocab_size)


def continuations(tokenizer: Tokenizer) -> Bool[np.ndarray, " vocab"]:
    """The ids that continue a rare word or character. Other tokenizers have none."""
    found = np.zeros(tokenizer.vocab_size, bool)
    backend = tokenizer.backend if isinstance(tokenizer, HubTokenizer) else None
    if backend and getattr(backend.model, "continuing_subword_prefix", None) == CONTINUES:
        found[np.array([backend.token_to_id(CONTINUES + byte) for byte in _ALPHABET])] = True
    return found


def _by_frequency(splitter: pre_tokenizers.PreTokenizer, texts: Sequence[str], most: int) -> list[str]:
    counter = tokenizers.Tokenizer(models.WordLevel())
    counter.pre_tokenizer = splitter
    counter.train_from_iterator(texts, trainers.WordLevelTrainer(vocab_size=most, show_progress=False))
    ranks = counter.get_vocab()
    return sorted(ranks, key=ranks.__getitem__)


def _neighbours(characters: Sequence[str]) -> Iterator[str]:
    for page in dict.fromkeys(ord(character) // _PAGE for character in characters):
        on_page = map(chr, range(page * _PAGE, (page + 1) * _PAGE))
        yield from (character for character in on_page if unicodedata.category(character)[0] != "C")


def _tokenizer(splitter: pre_tokenizers.PreTokenizer, units: Sequence[str], vocab_size: int) -> HubTokenizer:
    pieces = list(
        dict.fromkeys([*BPE_SPECIALS, *_ALPHABET, *(CONTINUES + byte for byte in _ALPHABET), *units])
    )
    vocab = {piece: token for token, piece in enumerate(pieces[:vocab_size])}
    backend = tokenizers.Tokenizer(
        models.BPE(vocab, [], continuing_subword_prefix=CONTINUES, ignore_merges=True)
    )
    backend.pre_tokenizer = splitter
    backend.decoder = decoders.Sequence([decoders.Replace(CONTINUES, ""), decoders.ByteLevel()])
    return with_bpe_specials(backend)
