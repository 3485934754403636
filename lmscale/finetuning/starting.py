"""What a run takes over from its base model, and what starts fresh."""

import re
from collections.abc import Sequence

import jax
from flax import linen as nn
from flax import traverse_util

from lmscale.data.cells import fold
from lmscale.errors import UserError
from lmscale.finetuning.objective import MIX
from lmscale.finetuning.shapes.base import Shape
from lmscale.finetuning.shapes.number import Number
from lmscale.models.heads import POOLED
from lmscale.models.settings import ModelSettings
from lmscale.models.transformer import Params
from lmscale.models.weights import Weights
from lmscale.nested import merge
from lmscale.objectives.base import Variables


def head_labels(weights: Weights, head: str | None, given: Sequence[str] = ()) -> tuple[str, ...]:
    """What the outputs of the base's head are called. `given` names those that have only numbers."""
    if head not in ("classes", "tokens") or head not in weights.heads:
        return ()
    numbers = tuple(map(str, range(len(weights.heads[head]["bias"]))))
    names = tuple(re.sub(r"^LABEL_(?=\d+$)", "", label) for label in weights.labels) or numbers
    unnamed = names == numbers and len(given) == len(names) and not set(given) <= set(numbers)
    return tuple(label.strip() for label in given) if unnamed else names


def kept_heads(
    weights: Weights, model: ModelSettings, shape: Shape, given: Sequence[str], trains: bool
) -> Params:
    """The base's heads that suit the task, with their outputs put in the order of its labels."""
    has, head = weights.heads, shape.head
    pools = bool(model.pooler) and head in POOLED
    kept = {"pooler": has["pooler"]} if pools and "pooler" in has else {}
    if head is None:
        return kept
    names = head_labels(weights, head, given)
    theirs, ours = ([fold(label) for label in labels] for labels in (names, shape.labels))
    if isinstance(shape, Number) and ours == ["y"] and len(theirs) == 1 and not theirs[0].startswith("(y"):
        theirs = ours
    fits = head in has and set(ours) <= set(theirs) and (len(theirs) == 1) == isinstance(shape, Number)
    if fits and (trains or len(ours) == len(theirs)):
        columns = [theirs.index(name) for name in ours] if ours else slice(None)
        return (
            kept
            | {head: jax.tree.map(lambda x: x[..., columns], has[head])}
            | {n: has[n] for n in has if n == MIX}
        )
    if trains:
        return kept
    raise UserError(
        f"The model's head predicts {', '.join(names)[:200]}, but the task has {', '.join(shape.labels)[:200]}. "
        "Train it or, if its outputs are only numbered, name them in their order with --config.labels."
    )


def fresh_parameters(wanted: Variables, given: Variables) -> list[str]:
    """The parts that start at random. Only heads, adapters and LoRA may, and only if they are trained and so saved."""
    has, needs, trained = (
        {name: x.shape for name, x in traverse_util.flatten_dict(nn.unbox(tree), sep="/").items()}
        for tree in (merge(*given[:2]), merge(*wanted[:2]), wanted.params)
    )
    fresh = {name: part for name in trained if name not in has and (part := _added_part(name))}
    differences = [
        f"{name} is {has.get(name, 'absent')} there and {needs.get(name, 'absent')} here"
        for name in sorted(has | needs)
        if has.get(name) != needs.get(name) and name not in fresh
    ]
    if differences:
        more = f"; and {len(differences) - 4} more" if len(differences) > 4 else ""
        raise UserError(
            f"The base is another model than model.* describes: {'; '.join(differences[:4])}{more}. "
            "Leave those settings out, or set from_scratch=True."
        )
    return list(dict.fromkeys(fresh.values()))


def _added_part(name: str) -> str | None:
    if name.startswith("heads/"):
        return f"the {name.split('/')[1]} head"
    return "the adapters" if "_adapter/" in name else "LoRA" if "/lora_" in name else None
