"""Training BERT's WordPiece and RoBERTa's byte-level BPE. The same texts always give the same tokenizer."""

import logging
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from lmscale.data.tokenizer import SPECIALS, HubTokenizer
from lmscale.errors import UserError

logger = logging.getLogger(__name__)

_BERT_SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
BPE_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
_MOST_UNKNOWN = 0.01  # of the characters


def train_wordpiece(texts: Sequence[str], vocab_size: int, cased: bool = False) -> HubTokenizer:
    backend = tokenizers.Tokenizer(models.WordPiece())
    backend.normalizer = normalizers.BertNormalizer(lowercase=not cased)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    alphabet, continuations = _alphabet(backend, texts, vocab_size)
    # The trainer would number the ## characters in hash order, and it breaks ties between merges by number.
    trainer = trainers.WordPieceTrainer(
        vocab_size=vocab_size,
        special_tokens=_BERT_SPECIALS + continuations,
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)

    trained = tokenizers.Tokenizer(models.WordPiece(backend.get_vocab(), unk_token="[UNK]"))
    trained.normalizer, trained.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
    trained.decoder = decoders.WordPiece(cleanup=False)
    trained.add_special_tokens(_BERT_SPECIALS)
    specials: dict[str, Any] = {name: trained.token_to_id(f"[{name.upper()}]") for name in SPECIALS}
    trained.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[("[CLS]", specials["cls"]), ("[SEP]", specials["sep"])],
    )
    return HubTokenizer(trained, specials["sep"], specials)


def _alphabet(
    backend: tokenizers.Tokenizer, texts: Sequence[str], vocab_size: int
) -> tuple[list[str], list[str]]:
    """ASCII and the commonest other characters, in at most half of the pieces; and those that continue words."""

    def words(text: str) -> list[str]:
        return [
            word for word, _ in backend.pre_tokenizer.pre_tokenize_str(backend.normalizer.normalize_str(text))
        ]

    counts: Counter[str] = Counter()
    for character, count in Counter("".join(texts)).items():
        for normalized in "".join(words(character)):
            counts[normalized] += count
    plain = set("".join(words(string.printable)))
    alphabet: list[str] = []
    continuations: list[str] = []
    for character in sorted(plain | set(counts), key=lambda c: (c not in plain, -counts[c], c)):
        if len(alphabet) + len(continuations) + 2 > max(vocab_size // 2, 250):
            break
        alphabet.append(character)
        if len(words(f"a{character}")) == 1:
            continuations.append(f"##{character}")
    if unknown := 1 - sum(counts[c] for c in alphabet) / counts.total() if counts else 0:
        if unknown > _MOST_UNKNOWN:
            raise UserError(
                f"data.vocab_size={vocab_size} is too small for this corpus's {len(counts):,} characters: "
                f"{unknown:.0%} of the text would be [UNK]. Raise it, or set data.tokenizer=bpe."
            )
        logger.info("The rarest characters, %.3f%% of the text, make their words [UNK].", 100 * unknown)
    return alphabet, sorted(continuations)


def train_bpe(texts: Sequence[str], vocab_size: int) -> HubTokenizer:
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=BPE_SPECIALS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return with_bpe_specials(backend)


def with_bpe_specials(backend: tokenizers.Tokenizer) -> HubTokenizer:
    mask = tokenizers.AddedToken("<mask>", lstrip=True, special=True)  # it stands for a word with its space
    backend.add_special_tokens([*BPE_SPECIALS[:-1], mask])
    spellings = {"cls": "<s>", "sep": "</s>", "mask": "<mask>", "pad": "<pad>"}
    specials: dict[str, Any] = {name: backend.token_to_id(spelling) for name, spelling in spellings.items()}
    backend.post_processor = processors.RobertaProcessing(
        ("</s>", specials["sep"]), ("<s>", specials["cls"]), add_prefix_space=False
    )
    return HubTokenizer(backend, specials["sep"], specials)
