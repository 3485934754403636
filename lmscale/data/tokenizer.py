"""Text to token ids and back: bytes, SentencePiece and Hugging Face tokenizers behind one interface."""

import abc
import contextlib
import functools
import io
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
import sentencepiece
import tokenizers
from etils import epath

from lmscale import files, results
from lmscale.data.downloads import DownloadError, Repository
from lmscale.errors import UserError

DESCRIPTION_FILE = "lmscale_tokenizer.json"
SPECIALS = ("cls", "sep", "mask", "pad")
SPACE_MARK = "\u2581"  # how SentencePiece writes a space
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
SENTENCE_CHARS = 1024  # SentencePiece's trainer skips longer inputs, so texts are cut to this
# None of our SentencePiece pieces goes on past the end of a word, and the library is faster on short texts.
_PART = re.compile(f"{SPACE_MARK}|[^{SPACE_MARK}]{{1,256}} *[^ {SPACE_MARK}]*")
# Byte-level BPE writes the bytes that do not print as the characters from 256 on.
BYTE_OF_CHARACTER = dict(enumerate([*range(33), *range(127, 161), 173], 256))


class Tokenizer(abc.ABC):
    vocab_size: int
    end_id: int | None  # end of text, which also separates documents and starts a sequence
    specials: Mapping[str, int] = MappingProxyType({})  # the ids that it has of SPECIALS

    def special(self, name: str) -> int:
        if name not in self.specials:
            raise UserError(
                f"This needs a tokenizer with a {name} token, such as data.tokenizer=wordpiece or bpe."
            )
        return self.specials[name]

    @abc.abstractmethod
    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Uses all cores and adds no special tokens."""

    def encode_documents(self, texts: Sequence[str]) -> list[np.ndarray]:
        """For a corpus: text that spells a special token stays text."""
        return [np.array(ids, np.int32) for ids in self.encode(texts)]

    @abc.abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Drops special tokens and cleans nothing up."""

    @property
    @abc.abstractmethod
    def pieces(self) -> list[bytes]:
        """The UTF-8 text that each id stands for. Special tokens have none."""

    @functools.cached_property
    def byte_lengths(self) -> np.ndarray:
        return np.array([len(piece) for piece in self.pieces], np.int32)

    @property
    @abc.abstractmethod
    def fingerprint(self) -> str: ...

    @abc.abstractmethod
    def save(self, folder: epath.Path) -> None: ...


class ByteTokenizer(Tokenizer):
    vocab_size = 257
    end_id = 256

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [list(text.encode()) for text in texts]

    def encode_documents(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(int(token) for token in ids if token < 256).decode(errors="replace")

    @functools.cached_property
    def pieces(self) -> list[bytes]:
        return [bytes([byte]) for byte in range(256)] + [b""]

    @property
    def fingerprint(self) -> str:
        return files.fingerprint("bytes")

    def save(self, folder: epath.Path) -> None:
        results.write_versioned(epath.Path(folder) / DESCRIPTION_FILE, {"kind": "bytes"})


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, model_proto: bytes) -> None:
        self.model_proto = model_proto
        self._model = sentencepiece.SentencePieceProcessor()
        self._model.load_from_serialized_proto(model_proto)  # the constructor accepts an empty file
        self.vocab_size = self._model.vocab_size()
        self.end_id = self._model.eos_id()
        self._space_mark_ids = [self._model.piece_to_id(f"<0x{byte:02X}>") for byte in SPACE_MARK.encode()]

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int) -> "SentencePieceTokenizer":
        """Lossless BPE. All of `texts` is held in memory, so pass a sample."""
        # The trainer skips any sentence that holds U+2585, its own mark for an unknown character.
        parts = (part for text in texts for part in text.split("\u2585"))
        sentences = [
            part[i : i + SENTENCE_CHARS] for part in parts for i in range(0, len(part), SENTENCE_CHARS)
        ]
        if not any(sentence.strip() for sentence in sentences):
            raise UserError("There is no text to train a tokenizer on. Check data.source.")
        model = io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(sentences),
                model_writer=model,
                model_type="bpe",
                vocab_size=vocab_size,
                hard_vocab_limit=False,
                normalization_rule_name="identity",
                remove_extra_whitespaces=False,
                add_dummy_prefix=False,
                byte_fallback=True,
                allow_whitespace_only_pieces=True,
                max_sentence_length=4 * SENTENCE_CHARS,
                bos_id=-1,
                eos_id=1,
                eos_piece="<|endoftext|>",
                minloglevel=2,
            )
        except (RuntimeError, ValueError) as error:
            needed = re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error))
            if not needed:
                raise
            raise UserError(
                f"data.vocab_size={vocab_size} is too small: the bytes and this corpus's characters "
                f"alone take {needed[1]} pieces. Raise it, or set data.tokenizer=bytes."
            ) from error
        return cls(model.getvalue())

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [ids.tolist() for ids in self.encode_documents(texts)]

    def encode_documents(self, texts: Sequence[str]) -> list[np.ndarray]:
        split_texts = [_PART.findall(text) or [""] for text in texts]
        parts = [part for split in split_texts for part in split if part != SPACE_MARK]
        threads = min(CORES, len(parts))
        encoded = iter(self._model.encode(parts, return_type="numpy", num_threads=threads) if parts else [])
        # A literal space mark would decode as a space, so it is spelt in bytes.
        return [
            np.concatenate(
                [self._space_mark_ids if part == SPACE_MARK else next(encoded) for part in split],
                dtype=np.int32,
            )
            for split in split_texts
        ]

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode([int(token) for token in ids if token != self._model.unk_id()])

    @functools.cached_property
    def pieces(self) -> list[bytes]:
        def spell(token: int) -> bytes:
            if self._model.is_control(token) or self._model.is_unknown(token):
                return b""
            piece = self._model.id_to_piece(token)
            if self._model.is_byte(token):
                return bytes.fromhex(piece[3:5])
            return piece.replace(SPACE_MARK, " ").encode()

        return [spell(token) for token in range(self.vocab_size)]

    @functools.cached_property
    def fingerprint(self) -> str:
        # Not of the model file, which also records how the trainer was called.
        return files.fingerprint(
            [(self._model.id_to_piece(i), self._model.get_score(i)) for i in range(self.vocab_size)]
        )

    def save(self, folder: epath.Path) -> None:
        files.write_atomically(epath.Path(folder) / "tokenizer.model", self.model_proto)
        results.write_versioned(
            epath.Path(folder) / DESCRIPTION_FILE, {"kind": "sentencepiece", "bytes": len(self.model_proto)}
        )


class HubTokenizer(Tokenizer):
    def __init__(
        self, backend: tokenizers.Tokenizer, end_id: int | None, specials: Mapping[str, int] | None = None
    ) -> None:
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend
        self.end_id = end_id
        self.specials = dict(specials or {})
        self.vocab_size = max(backend.get_vocab().values()) + 1

    @classmethod
    def from_pretrained(
        cls, name_or_folder: epath.PathLike, backend: tokenizers.Tokenizer | None = None
    ) -> "HubTokenizer":
        folder = _pretrained_folder(os.fspath(name_or_folder))
        backend = backend or _read_backend(folder / "tokenizer.json")
        config: dict[str, Any] = {}
        for name in ("config.json", "special_tokens_map.json", "tokenizer_config.json"):
            if (folder / name).exists():
                config |= files.read_json(folder / name)

        def first_id(*candidates: Any) -> int | None:
            for token in candidates:
                token = token[0] if isinstance(token, list) and token else token
                token = token.get("content") if isinstance(token, dict) else token
                token = backend.token_to_id(token) if isinstance(token, str) else token
                if isinstance(token, int) and token >= 0 and backend.id_to_token(token) is not None:
                    return token
            return None

        # Where a config leaves a special token out, transformers assumes BERT's or RoBERTa's spelling.
        added = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
        roberta = {"cls": "<s>", "sep": "</s>", "mask": "<mask>", "pad": "<pad>"} if "<mask>" in added else {}
        found = {
            name: first_id(config.get(f"{name}_token"), *added & {f"[{name.upper()}]"}, roberta.get(name))
            for name in SPECIALS
        }
        specials = {name: token for name, token in found.items() if token is not None}
        ends = map(config.get, ("eos_token", "eos_token_id", "bos_token", "bos_token_id"))
        return cls(backend, first_id(*ends, specials.get("sep")), specials)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [row.ids for row in self.backend.encode_batch_fast(list(texts), add_special_tokens=False)]

    def encode_documents(self, texts: Sequence[str]) -> list[np.ndarray]:
        rows = self.literal_backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(row.ids, np.int32) for row in rows]

    def encode_with_offsets(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """As `encode_documents`, with each token's first character and the one after its last."""
        rows = self.literal_backend.encode_batch(list(texts), add_special_tokens=False)
        return [(np.array(row.ids, np.int32), np.array(row.offsets, np.int64).reshape(-1, 2)) for row in rows]

    @functools.cached_property
    def literal_backend(self) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        backend.encode_special_tokens = True
        return backend

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(
            [int(token) for token in ids if token != self.end_id], skip_special_tokens=True
        )

    @functools.cached_property
    def pieces(self) -> list[bytes]:
        description = json.loads(self.backend.to_str())
        model = description["model"]
        byte_level = '"ByteLevel"' in json.dumps([description["pre_tokenizer"], description["decoder"]])
        prefix, suffix = model.get("continuing_subword_prefix"), model.get("end_of_word_suffix")

        def spell(piece: str) -> bytes:
            if byte_level:
                return (
                    piece.removeprefix(prefix or "")
                    .translate(BYTE_OF_CHARACTER)
                    .encode("latin-1", errors="replace")
                )
            if model.get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", piece):
                return bytes.fromhex(piece[3:5])
            if suffix:
                piece = piece.replace(suffix, " ")
            if prefix:
                piece = piece.removeprefix(prefix) if piece.startswith(prefix) else " " + piece
            return piece.replace(SPACE_MARK, " ").encode()

        pieces = [b""] * self.vocab_size
        for piece, token in self.backend.get_vocab(with_added_tokens=False).items():
            pieces[token] = spell(piece)
        for added in description["added_tokens"]:
            pieces[added["id"]] = b"" if added["special"] else added["content"].encode()
        for token in [*self.specials.values(), *([] if self.end_id is None else [self.end_id])]:
            pieces[token] = b""
        return pieces

    @functools.cached_property
    def fingerprint(self) -> str:
        return files.fingerprint([json.loads(self.backend.to_str()), self.end_id])

    def save(self, folder: epath.Path) -> None:
        files.write_atomically(epath.Path(folder) / "tokenizer.json", self.backend.to_str())
        results.write_versioned(
            epath.Path(folder) / DESCRIPTION_FILE,
            {"kind": "hub", "end_id": self.end_id, "specials": self.specials},
        )


def _read_backend(path: epath.Path) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_buffer(path.read_bytes())
    except (FileNotFoundError, ValueError) as error:
        raise UserError(f"Cannot read a Hugging Face tokenizer from {path}: {error}") from error


def _pretrained_folder(name: str) -> epath.Path:
    if epath.Path(name).expanduser().is_dir():
        return epath.Path(name).expanduser()
    repository, _, revision = name.partition("@")
    wanted = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "config.json"]
    try:
        return Repository(repository, revision=revision or None).download(wanted)
    except DownloadError as error:
        raise UserError(
            f"The tokenizer {name!r} is neither a folder nor a model that can be downloaded: {error} "
            "Use bytes, sentencepiece, wordpiece, bpe, a run's folder or a hub name."
        ) from error


def load_tokenizer(folder: epath.PathLike) -> Tokenizer:
    """Reads what `Tokenizer.save` wrote."""
    folder = epath.Path(folder)
    if not (folder / DESCRIPTION_FILE).exists():
        raise UserError(f"{folder} holds no lmscale tokenizer: {DESCRIPTION_FILE} is missing.")
    description = results.read_versioned(folder / DESCRIPTION_FILE)
    if description["kind"] == "bytes":
        return ByteTokenizer()
    if description["kind"] == "hub":
        return HubTokenizer(
            _read_backend(folder / "tokenizer.json"), description["end_id"], description.get("specials")
        )
    with contextlib.suppress(FileNotFoundError, RuntimeError, ValueError):
        proto = (folder / "tokenizer.model").read_bytes()
        # Cut between two pieces, it would still parse, as a smaller tokenizer.
        if description.get("bytes", len(proto)) == len(proto):
            return SentencePieceTokenizer(proto)
    raise UserError(f"{folder / 'tokenizer.model'} is missing or damaged. Restore it.")


def find_tokenizer(name: str) -> Tokenizer:
    """`bytes`, a run's folder, a Hugging Face folder or a hub name."""
    if name == "bytes":
        return ByteTokenizer()
    root = epath.Path(name).expanduser()
    for folder in (root, root / "tokenizer"):
        if (folder / DESCRIPTION_FILE).exists():
            return load_tokenizer(folder)
    return HubTokenizer.from_pretrained(name)
