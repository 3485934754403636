"""What the configs of model families share. Configs import this, so it imports no JAX."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from lmscale.errors import UserError

# The built-in corpus's puzzles begin a document, so their prompts do too.
_ON_BUILTIN = {"tasks": ("rules",), "shots": (0, 1, 5), "start_token": True}

# Two of GPT-3's own tasks that are generated, so that no command depends on a download that it did not ask for.
_ON_ANY_TEXT = {"tasks": ("arithmetic_2da", "random_insertion"), "limit": 200}


def family(
    name: str,
    argument: str,
    sizes: Mapping[str, Mapping[str, Any]],
    shared: Mapping[str, Any],
    *,
    tiny: Mapping[str, Any] | None = None,
    trial: Mapping[str, Any] | None = None,
    prompted: bool = True,
) -> ConfigDict:
    """The config for the sizes named in `argument`, or for `tiny`: the same recipe, small enough for any machine.

    `tiny` and `trial` change how those are cut down. A model that is not `prompted` gets no few-shot tasks.
    """
    config = _cut_down(name, argument, sizes, shared)
    small = config.get("trial", config)
    if not prompted:
        del small.eval
        if "eval" in config:
            del config.eval
    with config.ignore_type():
        small.update((tiny if small is config else trial) or {})
    return config


def denoising_family(
    name: str,
    argument: str,
    sizes: Mapping[str, Mapping[str, Any]],
    shared: Mapping[str, Any],
    tiny_steps: int,
) -> ConfigDict:
    """For an encoder-decoder that restores text."""
    data = {"tokenizer": "bpe", "vocab_size": 512}
    # Short rows and many steps, or it would end before the decoder has learnt to read its source.
    tiny = {
        "model": {"layers": 1, "encoder_layers": 1},
        "data": data,
        "train": {"length": 32, "steps": tiny_steps, "validate_every": 200},
        "paper": {
            "model": {"dropout": 0.0},
            "optimizer": {"learning_rate": 2e-3},
            "train": {"warmup_fraction": 0.1},
        },
    }
    return family(name, argument, sizes, shared, tiny=tiny, trial={"data": data}, prompted=False)


def _cut_down(
    name: str, argument: str, sizes: Mapping[str, Mapping[str, Any]], shared: Mapping[str, Any]
) -> ConfigDict:
    wanted = [size.strip().lower() for size in argument.split(",") if size.strip()] or [next(iter(sizes))]
    if unknown := [size for size in wanted if size not in (*sizes, "tiny")]:
        raise UserError(f"{name} has no size {unknown[0]!r}; its sizes are tiny, {', '.join(sizes)}.")
    config = ConfigDict({"job": "pretrain", "eval": _ON_ANY_TEXT, **shared})
    if "tiny" not in wanted:
        config.runs = [{"name": size, **sizes[size]} for size in wanted]
        config.trial = {
            "data": {"tokenizer": "bytes"},
            "train": {
                "steps": 80,
                "batch_size": 4,
                "length": 128,
                "ramp_fraction": 0,
                "warmup_fraction": 0.2,
                "validation_tokens": 4096,
            },
            "eval": {**_ON_BUILTIN, "limit": 10},
            "mesh": {"tensor": None},
        }
        return config
    if len(wanted) > 1:
        raise UserError("tiny has its own tokenizer and batch, so it cannot share a sweep with other sizes.")
    config.name, config.runs = f"{name}-tiny", [{"name": "tiny"}]
    config.update(
        model={"layers": 2, "width": 64, "head_width": 16, "context": 128, "vocab_size": None},
        data={"tokenizer": "bytes", "vocab_size": 2048},
        train={"batch_size": 16, "validate_every": 100, "validation_tokens": 2**16},
        eval={**_ON_BUILTIN, "limit": 50},
        paper={"train": {"ramp_fraction": 0, "warmup_fraction": 0.05}, "optimizer": {"learning_rate": 3e-3}},
    )
    config.train.steps, config.train.tokens = 600, None
    return config
