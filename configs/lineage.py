"""Six ways of pre-training at equal compute, each fine-tuned on the same tasks: lineage.py:tiny, small or base."""

from typing import Any, NamedTuple

from ml_collections import ConfigDict

from lmscale.errors import UserError


class Size(NamedTuple):
    layers: int
    width: int
    context: int
    vocab_size: int
    batch_size: int
    flops: tuple[float, ...]
    finetune: dict[str, Any]


SIZES = {
    "small": Size(
        2, 64, 64, 384, 16, (6e10, 2.4e11, 9.6e11), {"limit": 1024, "epochs": 12, "rate_share": 0.8}
    ),
    "tiny": Size(1, 32, 32, 384, 16, (2e10,), {"limit": 512, "dev_limit": 256}),
    "base": Size(12, 768, 512, 30522, 256, (1e18, 4e18, 1.6e19), {"tasks": ("sst2", "mrpc", "rte", "stsb")}),
}


def objectives(size: Size) -> list[dict[str, Any]]:
    """The transformers share today's block and optimizer, so that they differ in their objective alone."""
    encoder, half = {"causal": False}, max(1, size.layers // 2)
    recurrent = {
        "body": "lstm",
        "input": "characters",
        "causal": False,
        "tied": False,
        "layers": min(2, size.layers),
    }
    spelling = {"filters": 2 * size.width, "word_length": 12}
    return [
        {"name": "causal"},
        {"name": "masked", "objective": {"name": "masked"}, "model": encoder},
        {"name": "replaced", "objective": {"name": "replaced"}, "model": encoder},
        {"name": "permuted", "objective": {"name": "permuted"}, "model": encoder | {"positions": "relative"}},
        {
            "name": "denoising",
            "objective": {"name": "denoising"},
            "model": {"layers": half, "encoder_layers": half},
        },
        {
            "name": "elmo",
            "recipe": "paper",
            "objective": {"name": "two_way"},
            "model": recurrent | spelling | {"mlp_width": 2 * size.width},
            "optimizer": {"learning_rate": min(1e-2, 0.75 / size.width), "weight_decay": 0.0},
        },
    ]


def get_config(argument: str = "") -> ConfigDict:
    name = argument.strip().lower() or "small"
    if name not in SIZES:
        raise UserError(f"lineage has no size {argument!r}; its sizes are {', '.join(SIZES)}.")
    size = SIZES[name]
    config = ConfigDict({"job": "lineage", "name": f"lineage-{name}", "recipe": "modern"})
    config.model = {"layers": size.layers, "width": size.width, "context": size.context}
    config.data = {"tokenizer": "bpe", "vocab_size": size.vocab_size}
    config.train = {"batch_size": size.batch_size, "validation_tokens": 256 * size.context}
    config.sweep = {"train": {"flops": size.flops}}
    config.finetune = {"tasks": ("which_rule",)} | size.finetune
    config.runs = objectives(size)
    return config
