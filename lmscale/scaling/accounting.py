"""Parameters and FLOPs of a model, from its settings alone."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from lmscale.models.settings import CHARACTER_DIM, GLYPH_CHANNELS, GLYPH_DIM, HIGHWAYS, ModelSettings


class ParamCount(NamedTuple):
    total: int  # with embeddings, without the rows that pad the vocabulary
    no_embedding: int  # without token, position and segment embeddings and an untied output layer


@dataclass(frozen=True)
class Workload:
    """What an objective makes of a model: all that a plan needs to know of it."""

    params: ParamCount
    flops_per_token: Callable[[int], float]  # of training, on rows of that length
    other_params: int = 0  # trained beside the model, as heads and generators are
    frozen_params: int = 0  # of the model or beside it
    trained_share: float = 1.0  # of the model's own parameters
    activations: float = 1.0  # how many passes of the model over a row they amount to
    packed: bool = False  # whether its rows hold several texts that see only themselves
    branches: bool = True  # whether a shorter run starts just as a longer one does
    remembered: int = 0  # tokens of earlier rows that each row of a batch carries, in every layer
    masked: bool = False  # whether its rows bring a mask of their own, which no flash kernel takes

    @classmethod
    def of(cls, model: ModelSettings) -> "Workload":
        """Predicting every token."""
        return cls(count_params(model), functools.partial(flops_per_token, model))


def _matrices(model: ModelSettings) -> dict[str, list[tuple[int, int]]]:
    """The inputs and outputs of each projection, by the part of the block that has it."""
    if model.is_lstm:
        half = model.embedding_dim
        return {"lstm": [(half, model.lstm_gates), (half, model.lstm_gates), (model.mlp_dim, half)] * 2}
    width, kv_width = model.width, model.num_kv_heads * model.head_dim
    attention = [(width, width), (width, kv_width), (width, kv_width), (width, width)]
    mlp = [(width, model.mlp_dim)] * (1 + model.gated) + [(model.mlp_dim, width)]
    positions = [(width, width)] * (model.positions == "relative")
    return {"attention": attention + positions, "mlp": mlp} | (
        {"cross_attention": attention} if model.encoder_layers else {}
    )


def _reader(model: ModelSettings) -> list[tuple[int, int, int]]:
    """Each layer of the CNN that reads a token's form: its inputs, its outputs, and how often it is applied."""
    if model.input == "characters":
        filters = [
            (span * CHARACTER_DIM, count, model.word_length - span + 1)
            for span, count in enumerate(model.filter_counts, 1)
        ]
        return [
            *filters,
            *[(model.filters, model.filters, 1)] * 2 * HIGHWAYS,
            (model.filters, model.embedding_dim, 1),
        ]
    if model.input == "glyphs":
        channels, window = GLYPH_CHANNELS, 9 * GLYPH_CHANNELS
        layers = [(9, channels, 34**2), (window, channels, 15**2), (window, channels, 5**2)]
        layers += [(5**2 * channels, GLYPH_DIM, 1), (GLYPH_DIM, GLYPH_DIM, 1)]
        return layers + [(GLYPH_DIM, model.embedding_dim, 1)] * (model.embedding_dim != GLYPH_DIM)
    return []


def reader_params(model: ModelSettings) -> int:
    # Besides the matrices: the characters' vectors, or the weights of two more colours, which are summed before use.
    more = {"table": 0, "characters": 256 * CHARACTER_DIM, "glyphs": 2 * 9 * GLYPH_CHANNELS}[model.input]
    return more + sum((inputs + 1) * outputs for inputs, outputs, _ in _reader(model))


def reader_activations(model: ModelSettings) -> int:
    """Values for each token."""
    return sum((inputs + outputs) * places for inputs, outputs, places in _reader(model))


def block_matrix_params(model: ModelSettings) -> int:
    return sum(inputs * outputs for part in _matrices(model).values() for inputs, outputs in part)


def count_params(model: ModelSettings) -> ParamCount:
    """With the pooler, as BERT's sizes are quoted, but with no other head. A CNN that reads tokens is no embedding."""
    stacks = [model, model.encoder] if model.encoder_layers else [model]
    body = (
        sum(map(_stack_params, stacks))
        + reader_params(model)
        + bool(model.pooler) * (model.width + 1) * model.width
    )
    own_rows = (model.context if model.positions == "learned" else 0) + model.segment_rows
    tables = (
        (model.input == "table") * model.vocab + len(stacks) * own_rows * (not model.is_lstm)
    ) * model.embedding_dim
    return ParamCount(body + tables + (0 if model.tied else model.vocab * model.output_dim), body)


def _stack_params(model: ModelSettings) -> int:
    if model.is_lstm:
        return model.layers * (block_matrix_params(model) + 2 * model.lstm_gates)
    per_norm, rank = 2 if model.norm == "layer" else 1, model.lora_rank or 0
    total = 0 if model.post_norm else per_norm * model.width
    for part, shapes in _matrices(model).items():
        bias = model.bias if part == "mlp" else model.attention_bias
        own = sum(inputs * outputs + bias * outputs + rank * (inputs + outputs) for inputs, outputs in shapes)
        if part == "attention" and model.positions == "relative":
            own += (5 if model.segment_types else 2) * model.width
        own += per_norm * model.width + (part != "mlp" and model.qk_norm) * 2 * model.head_dim
        total += own * (1 if part in model.shared_parts else model.layers)
    if narrow := model.adapter_width:
        total += 2 * model.layers * (2 * narrow * model.width + narrow + model.width)
    total += model.embedding_norm * per_norm * model.embedding_dim
    return total + bool(model.embedding_width) * (model.embedding_dim + 1) * model.width


def flops_per_token(
    model: ModelSettings,
    length: int,
    *,
    full_attention: bool = False,
    predicted: float = 1.0,
    remembered: int = 0,
    queries: float = 0.0,
) -> float:
    """Training FLOPs: 6 per weight of every matrix product, and 12 × width for each key that a query sees.

    The output projection counts, for the `predicted` share of the tokens, and the input lookup does not. A query
    sees only the keys that the causal mask and its layer's window allow, unless `full_attention`: the convention
    of PaLM, nanoGPT and published MFUs. An encoder-decoder is taken to read as many tokens as it writes.

    Relative positions make it 18 × width a key; projecting their sinusoids is no token's work, and is left out.
    Each row may also see `remembered` keys, and have `queries` states a token that only ask (XLNet's second stream).
    """

    def mean_keys(window: int | None) -> float:
        most = length + remembered
        if not model.causal:
            return min(2 * window - 1, most) if window else most
        reach = min(window or most, most)
        short = max(reach - remembered, 0)  # queries up to the first that sees so many
        return reach if full_attention else reach - short * (short - 1) / (2 * length)

    keys = 0 if model.is_lstm else sum(mean_keys(model.window_of(layer)) for layer in range(model.layers))
    relative = model.positions == "relative"
    block: float = block_matrix_params(model) - relative * model.width**2
    of_keys = 2 * model.width * model.num_kv_heads * model.head_dim
    block += queries * (block - of_keys) + remembered / length * of_keys
    weights = model.layers * block + predicted * model.vocab * model.output_dim
    weights += (model.embedding_width or 0) * model.width + sum(map(math.prod, _reader(model)))
    flops = 6 * weights + (18 if relative else 12) * model.width * keys * (1 + queries)
    if model.encoder_layers:
        flops += 12 * model.width * model.layers * length + flops_per_token(
            model.encoder, length, predicted=0
        )
    return flops
