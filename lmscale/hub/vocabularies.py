"""A checkpoint's tokenizer, and any of ours as the files that transformers reads, with the same ids."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import sentencepiece
import tokenizers
from etils import epath
from tokenizers import decoders, models, pre_tokenizers, processors

from lmscale import files
from lmscale.data.tokenizer import SPACE_MARK, ByteTokenizer, HubTokenizer, SentencePieceTokenizer, Tokenizer
from lmscale.errors import UserError

END_OF_TEXT = "<|endoftext|>"
PROBE = f"  The  sky's 12345 blue,\r\n\tné 🦉 {SPACE_MARK}漢字 {END_OF_TEXT} "
WORDPIECE_CLASSES = ("BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer")

# For one text and for a pair: "tokens", with a negative id in each text's place, and their "types".
Forms = Sequence[Mapping[str, np.ndarray]]


def read_tokenizer(folder: epath.Path, rows: int) -> HubTokenizer:
    options = _read_if_there(folder / "tokenizer_config.json")
    listed = not (folder / "tokenizer.json").exists() and (folder / "vocab.txt").exists()
    tokenizer = HubTokenizer.from_pretrained(folder, _read_wordpiece(folder, options) if listed else None)
    if tokenizer.vocab_size == rows + 1 and tokenizer.specials.get("mask") == rows:
        tokenizer = _without_mask(tokenizer)
    if tokenizer.vocab_size > rows:
        raise UserError(
            f"its tokenizer has {tokenizer.vocab_size} ids but the model only {rows} rows "
            "(vocab_size). They do not belong together."
        )
    tokenizer.backend.encode_special_tokens = bool(options.get("split_special_tokens"))
    return tokenizer


def _read_if_there(path: epath.Path) -> dict[str, Any]:
    return files.read_json(path) if path.exists() else {}


def _read_wordpiece(folder: epath.Path, options: Mapping[str, Any]) -> tokenizers.Tokenizer:
    pieces = (folder / "vocab.txt").read_text().removesuffix("\n").split("\n")
    vocab = {piece: index for index, piece in enumerate(pieces)}
    added = {token["content"] for token in options.get("added_tokens_decoder", {}).values()}
    needed = {"[UNK]", "[CLS]", "[SEP]", *added, *_read_if_there(folder / "added_tokens.json")}
    kind = (options.get("tokenizer_class") or WORDPIECE_CLASSES[0]).removesuffix("Fast")
    if kind not in WORDPIECE_CLASSES or needed - vocab.keys():
        raise UserError(
            "it has no tokenizer.json, and its vocab.txt is not the whole of a plain WordPiece tokenizer. "
            "Write one with transformers: AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)."
        )
    built = tokenizers.BertWordPieceTokenizer(
        vocab,
        lowercase=options.get("do_lower_case", True),
        strip_accents=options.get("strip_accents"),
        handle_chinese_chars=options.get("tokenize_chinese_chars", True),
    )
    built.add_special_tokens(sorted(added))
    return tokenizers.Tokenizer.from_str(built.to_str())


def _without_mask(tokenizer: HubTokenizer) -> HubTokenizer:
    """Fine-tuned BARTs have no row for the mask token, the last of their tokenizer."""
    specials, description = dict(tokenizer.specials), json.loads(tokenizer.backend.to_str())
    mask = specials.pop("mask")
    description["added_tokens"] = [token for token in description["added_tokens"] if token["id"] != mask]
    if isinstance(vocab := description["model"]["vocab"], dict):
        vocab.pop(tokenizer.backend.id_to_token(mask), None)
    return HubTokenizer(tokenizers.Tokenizer.from_str(json.dumps(description)), tokenizer.end_id, specials)


def tokenizer_files(
    tokenizer: Tokenizer, context: int, start_token: bool, forms: Forms = (), typed: bool = False
) -> dict[str, str]:
    """`forms` stands in for `start_token`. A `typed` model is told which text of a pair a token is from."""
    backend = _convert(tokenizer)
    if backend.encode(PROBE, add_special_tokens=False).ids != tokenizer.encode([PROBE])[0]:
        raise UserError("Its tokenizer would give other ids as a tokenizer.json.")
    config: dict[str, Any] = {
        # The generic class takes tokenizer.json as it is; a model's own class would rebuild parts of it.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", *["token_type_ids"] * typed, "attention_mask"],
        "model_max_length": context,
        "clean_up_tokenization_spaces": False,
        "split_special_tokens": backend.encode_special_tokens,
    }
    if (end := tokenizer.end_id) is not None:
        config |= dict.fromkeys(("bos_token", "eos_token", "pad_token"), backend.id_to_token(end))
        if start_token and not forms:
            rows = np.array([end, -1]), np.array([end, -1, end, -1])
            forms = [{"tokens": row, "types": np.zeros_like(row)} for row in rows]
    config |= {f"{name}_token": backend.id_to_token(token) for name, token in tokenizer.specials.items()}
    if "cls_token" in config:
        config["bos_token"] = config["cls_token"]
    if not forms:
        backend.post_processor = None
    elif not _already_adds(backend, forms):
        backend.post_processor = _template(backend, forms)
    return {"tokenizer.json": backend.to_str(), "tokenizer_config.json": json.dumps(config, indent=2) + "\n"}


def _already_adds(backend: tokenizers.Tokenizer, forms: Forms) -> bool:
    """If so its own post-processor is kept, which may also trim offsets."""
    rows = backend.encode("a"), backend.encode("a", "a")
    return all(
        np.where(row.special_tokens_mask, row.ids, -1).tolist() == form["tokens"].tolist()
        for row, form in zip(rows, forms, strict=True)
    )


def _template(backend: tokenizers.Tokenizer, forms: Forms) -> processors.TemplateProcessing:
    def spelt(form: Mapping[str, np.ndarray]) -> list[str]:
        texts = iter(("$A", "$B"))
        pairs = zip(form["tokens"], form["types"], strict=True)
        return [f"{next(texts) if token < 0 else f'id{token}'}:{kind}" for token, kind in pairs]

    ids = sorted({int(token) for form in forms for token in form["tokens"] if token >= 0})
    added = [{"id": f"id{token}", "ids": [token], "tokens": [backend.id_to_token(token)]} for token in ids]
    return processors.TemplateProcessing(single=spelt(forms[0]), pair=spelt(forms[1]), special_tokens=added)


def _convert(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    if isinstance(tokenizer, HubTokenizer):
        backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
        backend.encode_special_tokens = tokenizer.backend.encode_special_tokens
        return backend
    if isinstance(tokenizer, ByteTokenizer):
        backend = _bytes()
    elif isinstance(tokenizer, SentencePieceTokenizer):
        backend = _pieces(sentencepiece.SentencePieceProcessor(model_proto=tokenizer.model_proto))
    else:
        raise UserError(f"A {type(tokenizer).__name__} cannot be written as a tokenizer.json.")
    backend.encode_special_tokens = True  # in both, text that spells a special token stays text
    return backend


def _bytes() -> tokenizers.Tokenizer:
    # In the byte-level alphabet a printable byte is its own character, and the rest follow in order from 256.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in alphabet if ord(letter) >= 256)
    vocab = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    backend = tokenizers.Tokenizer(models.BPE(vocab, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([END_OF_TEXT])
    return backend


def _pieces(model: sentencepiece.SentencePieceProcessor) -> tokenizers.Tokenizer:
    # With real spaces in the pieces, a literal space mark falls back to bytes, as it does in ours.
    vocab = {model.id_to_piece(i).replace(SPACE_MARK, " "): i for i in range(model.vocab_size())}
    special = [piece for piece, i in vocab.items() if model.is_control(i) or model.is_unknown(i)]
    ordinary = {piece for piece, i in vocab.items() if not model.is_byte(i)} - set(special)
    # SentencePiece joins whichever neighbours make the best-scoring piece, so every split is a merge.
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(ordinary, key=lambda piece: (-model.get_score(vocab[piece]), vocab[piece]))
        for cut in range(1, len(piece))
        if piece[:cut] in ordinary and piece[cut:] in ordinary
    ]
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens(special)
    return backend
