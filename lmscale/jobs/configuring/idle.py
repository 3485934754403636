"""Settings that do nothing unless another has a certain value. Sweeping one would train the same run many times."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from lmscale.data.settings import DataSettings
from lmscale.errors import UserError
from lmscale.jobs.configuring.fields import Flat, fields_of

# The settings, the one that they depend on, whether its value lets them work, and how to give it such a value.
_NEEDS: tuple[tuple[str, str, Callable[[Any], Any], str], ...] = (
    ("train.warmup_fraction", "train.warmup_steps", lambda steps: steps is None, "None"),
    ("train.ramp_from", "train.ramp_fraction", bool, "a share above 0"),
    ("train.ramp_fraction", "train.ramp_from", bool, "a batch size"),
    ("train.short_length", "train.short_fraction", bool, "a share above 0"),
    ("train.short_fraction", "train.short_length", bool, "a length"),
    ("train.cooldown_fraction", "train.schedule", "wsd".__eq__, "wsd"),
    ("train.decay_end", "train.schedule", ("cosine", "linear").__contains__, "cosine or linear"),
    ("train.final_rate", "train.schedule", "inverse_sqrt".__ne__, "cosine, linear or wsd"),
    ("optimizer.momentum optimizer.muon_steps", "optimizer.name", "muon".__eq__, "muon"),
    (
        "optimizer.embedding_rate optimizer.output_rate optimizer.vector_rate",
        "optimizer.name",
        "muon".__eq__,
        "muon",
    ),
    ("model.head_width", "model.heads", lambda heads: heads is None, "None"),
    ("model.rotary_base model.rotary_fraction", "model.positions", "rotary".__eq__, "rotary"),
    ("model.lora_scale", "model.lora_rank", bool, "a rank"),
    ("isoflop.sizes isoflop.spread isoflop.tokens_per_param", "isoflop.budgets", bool, "some FLOPs"),
    ("data.phrases", "objective.masking.units", lambda units: "phrase" in (units or ()), "phrase"),
    ("data.entities", "objective.masking.units", lambda units: "entity" in (units or ()), "entity"),
    (
        "data.vocab_size",
        "data.tokenizer",
        lambda name: DataSettings(tokenizer=name).trains_tokenizer,
        "one that is trained, such as bpe",
    ),
)


def refuse_idle(cls: type, given: Iterable[str], runs: Sequence[Flat]) -> None:
    """A setting that is `given`, other than as its default, must have an effect on at least one of the runs."""
    changed = {name for name in given if any(run[name] != fields_of(cls)[name].default for run in runs)}
    for names, other, allows, remedy in _NEEDS:
        for name in changed.intersection(names.split()):
            if not any(allows(run.get(other)) for run in runs):
                advice = f", or set {other} to {remedy}" * (other in runs[0])
                raise UserError(f"{name} would have no effect here: leave it out{advice}.")
