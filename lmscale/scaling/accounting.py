"""Parameters and FLOPs of a model, from its settings alone."""

from typing import NamedTuple

from lmscale.models.settings import ModelSettings


class ParamCount(NamedTuple):
    total: int  # with embeddings, without the rows that pad the vocabulary
    no_embedding: int  # without token and position embeddings and an untied output layer


def block_matrix_params(model: ModelSettings) -> int:
    kv_width = model.num_kv_heads * model.head_dim
    return model.width * (2 * model.width + 2 * kv_width + (2 + model.gated) * model.mlp_dim)


def count_params(model: ModelSettings) -> ParamCount:
    norm = model.width * (2 if model.norm == "layer" else 1)
    biases = 3 * model.width + 2 * model.num_kv_heads * model.head_dim + (1 + model.gated) * model.mlp_dim
    block = block_matrix_params(model) + model.bias * biases + 2 * norm + model.qk_norm * 2 * model.head_dim
    body = model.layers * block + (0 if model.post_norm else norm)
    rows = model.vocab * (1 if model.tied else 2) + (model.context if model.positions == "learned" else 0)
    return ParamCount(body + rows * model.width, body)


def flops_per_token(model: ModelSettings, length: int, *, full_attention: bool = False) -> float:
    """Training FLOPs: 6 per weight of every matrix product, and 12 × width for each key that a query sees.

    The output projection counts and the input lookup does not. A query sees only the keys that the causal mask
    and its layer's window allow, unless `full_attention`: the convention of PaLM, nanoGPT and published MFUs.
    """

    def mean_keys(window: int | None) -> float:
        reach = min(window or length, length)
        return reach if full_attention else reach - reach * (reach - 1) / (2 * length)

    keys = sum(mean_keys(model.window_of(layer)) for layer in range(model.layers))
    return (
        6 * (model.layers * block_matrix_params(model) + model.vocab * model.width) + 12 * model.width * keys
    )
