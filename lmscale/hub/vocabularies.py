"""Any of our tokenizers as the files that transformers reads, with the same ids."""

import json
from typing import Any

import sentencepiece
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from lmscale.data.tokenizer import SPACE_MARK, ByteTokenizer, HubTokenizer, SentencePieceTokenizer, Tokenizer
from lmscale.errors import UserError

END_OF_TEXT = "<|endoftext|>"
PROBE = f"  The  sky's 12345 blue,\r\n\tné 🦉 {SPACE_MARK}漢字 {END_OF_TEXT} "


def tokenizer_files(tokenizer: Tokenizer, context: int, start_token: bool) -> dict[str, str]:
    backend = _convert(tokenizer)
    if backend.encode(PROBE, add_special_tokens=False).ids != tokenizer.encode([PROBE])[0]:
        raise UserError("Its tokenizer would give other ids as a tokenizer.json.")
    config: dict[str, Any] = {
        # The generic class takes tokenizer.json as it is; a model's own class would rebuild parts of it.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": context,
        "clean_up_tokenization_spaces": False,
        "split_special_tokens": backend.encode_special_tokens,
    }
    backend.post_processor = None
    if tokenizer.end_id is not None:
        end = backend.id_to_token(tokenizer.end_id)
        config |= dict.fromkeys(("bos_token", "eos_token", "pad_token"), end)
        if start_token:
            backend.post_processor = processors.TemplateProcessing(
                single=[end, "$A"], pair=[end, "$A", end, "$B"], special_tokens=[(end, tokenizer.end_id)]
            )
    return {"tokenizer.json": backend.to_str(), "tokenizer_config.json": json.dumps(config, indent=2) + "\n"}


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
