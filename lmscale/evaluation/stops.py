"""Stop strings as a table that a jitted loop can follow, however the tokens split them. NumPy only."""

import functools
import reprlib
from collections.abc import Sequence

import numpy as np
import tokenizers

from lmscale.data.tokenizer import BYTE_OF_CHARACTER, HubTokenizer, Tokenizer
from lmscale.errors import UserError

STOPPED = -1
MOST_STOP_BYTES = 1024  # the table has a row for each
FEWEST_STATES = 16  # rows are padded, so that most sets of stop strings share one compiled program


def cut(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


@functools.lru_cache(maxsize=8)
def stop_table(tokenizer: Tokenizer, stops: tuple[str, ...]) -> np.ndarray:
    """`table[state, token]` is the next state, or STOPPED. State 0 has matched nothing yet."""
    if not all(isinstance(stop, str) and stop for stop in stops):
        raise UserError(f"Every stop string must be text and not empty, unlike {reprlib.repr(stops)}.")
    if (size := len("".join(stops).encode())) > MOST_STOP_BYTES:
        raise UserError(
            f"The stop strings have {size} bytes together; at most {MOST_STOP_BYTES} are allowed."
        )
    ends = [] if tokenizer.end_id is None else [tokenizer.end_id]
    spelt = []
    for stop in stops:
        alone, after_word = tokenizer.encode([stop, "a" + stop])
        if stop in tokenizer.decode(alone) or stop in tokenizer.decode(after_word):
            spelt.append(stop.encode())
        elif len(alone) == 1 and _is_special(tokenizer, stop):
            ends += alone
        else:
            raise UserError(
                f"This model's tokenizer cannot write the stop string {stop!r}: it becomes "
                f"{tokenizer.decode(alone)!r}, so generation would never stop there. Choose another."
            )
    by_byte = _byte_table(spelt)
    states = len(by_byte) - 1
    table = np.zeros((max(FEWEST_STATES, 1 << (states - 1).bit_length()), tokenizer.vocab_size), np.int16)
    table[:states] = np.arange(states)[:, None]
    for ids, values in _byte_columns(tokenizer) if spelt else ():
        table[:states, ids] = by_byte[table[:states, ids], values]
    table[:, ends] = STOPPED
    return table


def _is_special(tokenizer: Tokenizer, text: str) -> bool:
    return isinstance(tokenizer, HubTokenizer) and any(
        token.special and token.content == text
        for token in tokenizer.backend.get_added_tokens_decoder().values()
    )


def _byte_table(stops: Sequence[bytes]) -> np.ndarray:
    """Aho and Corasick's automaton. A state is the start of a stop string; the last row is STOPPED's."""
    starts = sorted({b"", *(stop[:length] for stop in stops for length in range(len(stop)))})
    state_of = {start: state for state, start in enumerate(starts)}
    table = np.full((len(starts) + 1, 256), STOPPED, np.int16)
    table[:-1] = 0
    for start, state in sorted(state_of.items(), key=lambda item: len(item[0])):
        fallback = next((start[skip:] for skip in range(1, len(start)) if start[skip:] in state_of), b"")
        table[state] = table[state_of[fallback]]
        for value in {stop[len(start)] for stop in stops if stop.startswith(start) and stop != start}:
            longer = start + bytes([value])
            table[state, value] = STOPPED if longer.endswith(tuple(stops)) else state_of[longer]
    return table


@functools.lru_cache(maxsize=4)
def _byte_columns(tokenizer: Tokenizer) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each n: the tokens that have an n-th byte, and that byte."""
    pieces = _piece_bytes(tokenizer)
    lengths = np.array([len(piece) for piece in pieces])
    values, starts = np.frombuffer(b"".join(pieces), np.uint8), lengths.cumsum() - lengths
    columns = (np.flatnonzero(lengths > offset) for offset in range(lengths.max()))
    return [(ids, values[starts[ids] + offset]) for offset, ids in enumerate(columns)]


def _piece_bytes(tokenizer: Tokenizer) -> list[bytes]:
    """What each token adds to the middle of a text."""
    ids = range(tokenizer.vocab_size)
    # Decoders treat a text's two ends differently, so pieces are read between two that join with no space.
    frame = next(
        (
            [token]
            for token in ids
            if (text := tokenizer.decode([token])).isalnum() and tokenizer.decode([token, token]) == 2 * text
        ),
        [],
    )
    margin = len(tokenizer.decode(frame))
    texts = [tokenizer.decode([*frame, token, *frame])[margin : -margin or None] for token in ids]
    pieces = [text.encode() for text in texts]
    # Decoding hides the bytes of a piece that holds part of a character.
    partial = [token for token in ids if "\ufffd" in texts[token]]
    if isinstance(tokenizer, HubTokenizer) and isinstance(
        tokenizer.backend.decoder, tokenizers.decoders.ByteLevel
    ):
        for token in partial:
            spelling = str(tokenizer.backend.id_to_token(token))
            pieces[token] = spelling.translate(BYTE_OF_CHARACTER).encode("latin-1", "ignore")
    else:
        fallbacks = [token for token in partial if tokenizer.byte_lengths[token] == 1]
        for token, value in zip(fallbacks, range(0x80, 0x100), strict=False):
            pieces[token] = bytes([value])
    return pieces
