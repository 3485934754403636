"""A config and its overrides, expanded into one set of settings for each run.

Later layers win: defaults, the job's or recipe's, the config, the run's entry, the trial's cuts, and last
the sweep together with the command line.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from lmscale import files
from lmscale.errors import UserError
from lmscale.jobs.configuring import isoflop
from lmscale.jobs.configuring.fields import Flat, build, flatten, split_list, typed
from lmscale.jobs.configuring.idle import refuse_idle
from lmscale.jobs.configuring.request import Request
from lmscale.jobs.configuring.run_settings import MODERN, RunSettings, modern_for_size
from lmscale.results import BUDGETS

MOST_RUNS = 1000
# Setting a name discards what lower layers said about these, which belonged with the value that it replaces.
DISPLACES: dict[str, tuple[str, ...]] = {
    "data.tokenizer": ("data.cased",),
    "model.head_width": ("model.heads",),
    "train.warmup_fraction": ("train.warmup_steps",),
    "eval.tasks": ("eval.limit", "eval.start_token"),
}


@dataclass(frozen=True)
class Point:
    """One run of a sweep."""

    name: str
    size: str
    settings: Any  # of its job's class
    swept: tuple[str, ...]  # names of the settings that the sweep varies
    own: tuple[str, ...]  # those, and what its size sets: what the experiment's other runs need not share


def expand(
    request: Request, cls: type = RunSettings, defaults: Callable[[Flat], Flat] = lambda known: {}
) -> list[Point]:
    """`defaults` derives the lowest layer from the others, as a model's shape follows from its name."""
    config = dict(request.config)
    entries = config.pop("runs", None) or [{"name": "model"}]
    flat = flatten(config)
    paper, trial, config_axes = (_take(flat, section) for section in ("paper", "trial", "sweep"))
    overrides = dict(request.overrides)
    given_axes = _take(overrides, "sweep")
    if both := sorted(given_axes.keys() & overrides.keys()):
        raise UserError(f"{both[0]} is both set and swept on the command line: give one of the two.")
    given = overrides | given_axes
    replaced = {*overrides, *_displaced(cls, given)}
    axes = {name: values for name, values in config_axes.items() if name not in replaced} | given_axes
    layers = _Layers(cls, defaults, paper, flat, trial if request.is_trial else {}, overrides)

    points = []
    for swept in _combinations(cls, axes):
        if not layers.known({}, swept).get("isoflop.budgets"):
            points += [layers.point(flatten(entry), swept) for entry in entries]
            continue
        if clash := [name for name in (*BUDGETS, "model.width", "model.layers") if name in overrides | swept]:
            raise UserError(f"{clash[0]} cannot be set: isoflop.budgets decides each run's size and length.")
        shared, _ = layers.resolve({}, swept)
        sizes = isoflop.sizes_for(shared, lambda entry, swept=swept: layers.resolve(entry, swept)[0])  # type: ignore[misc]
        points += [layers.point(entry, {**swept, "train.flops": budget}) for budget, entry in sizes]
    _require_few(len(points))
    names = [point.name for point in points]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UserError(f"The sweep has the run {repeated[0]} twice: name each size and value once.")
    flats = [flatten(asdict(point.settings)) for point in points]
    if not request.is_trial:  # whose cuts idle what the full run would use
        refuse_idle(cls, given, flats)
    varying = {name for name, value in flats[0].items() if any(flat[name] != value for flat in flats)}
    return [replace(point, own=tuple(sorted(varying.union(point.own)))) for point in points]


@dataclass(frozen=True)
class _Layers:
    cls: type
    defaults: Callable[[Flat], Flat]
    paper: Flat
    config: Flat
    trial: Flat
    overrides: Flat

    def point(self, entry: Flat, swept: Flat) -> Point:
        size = str(entry.pop("name", ""))
        if not re.fullmatch(r"\w[\w.=+-]*", size) or size in ("plots", "tokens"):
            raise UserError(f"Each of config.runs needs a name that can be a folder's; {size!r} cannot.")
        settings, own = self.resolve(entry, swept)
        leaves = [name.split(".")[-1] for name in swept]
        labels = (
            f"{leaf if leaves.count(leaf) == 1 else name}={_label(value)}"
            for leaf, (name, value) in zip(leaves, swept.items(), strict=True)
        )
        return Point("-".join([size, *labels]), size, settings, tuple(swept), own)

    def known(self, entry: Flat, swept: Flat) -> Flat:
        return _merge(self.cls, self._upper(entry, swept))[0]

    def _upper(self, entry: Flat, swept: Flat) -> list[tuple[Flat, bool]]:
        return [(self.config, False), (entry, True), (self.trial, False), (swept | self.overrides, False)]

    def resolve(self, entry: Flat, swept: Flat) -> tuple[Any, tuple[str, ...]]:
        entry = {name: value for name, value in entry.items() if name != "name"}
        entry_paper = _take(entry, "paper")
        known = self.known(entry, swept)
        if known.get("recipe") == "modern":
            recipe = [(MODERN, "recipe" in swept), (modern_for_size(known), True)]
        else:
            recipe = [(self.paper, "recipe" in swept), (entry_paper, True)]
        values, own = _merge(self.cls, [(self.defaults(known), False), *recipe, *self._upper(entry, swept)])
        return build(self.cls, values), (*own, *swept)


def _merge(cls: type, layers: Sequence[tuple[Flat, bool]]) -> tuple[Flat, list[str]]:
    """Also names the values whose winning layer is marked True."""
    merged: dict[str, tuple[Any, bool]] = {}
    for layer, is_own in layers:
        for name in _displaced(cls, layer):
            merged.pop(name, None)
        for name, value in typed(cls, layer).items():
            # Repeating a run's own value, as --config.stage does, leaves it the run's own.
            merged[name] = value, is_own or merged.get(name) == (value, True)
    return {name: value for name, (value, _) in merged.items()}, [name for name in merged if merged[name][1]]


def _displaced(cls: Any, layer: Flat) -> set[str]:
    displaces = DISPLACES | dict.fromkeys(cls.LENGTHS, cls.LENGTHS)
    return {other for name in layer for other in displaces.get(name, ())}


def _take(flat: Flat, section: str) -> Flat:
    return {
        name.removeprefix(f"{section}."): flat.pop(name)
        for name in list(flat)
        if name.startswith(f"{section}.")
    }


def _combinations(cls: type, axes: Mapping[str, Any]) -> Iterator[Flat]:
    values = {name: split_list(listed) for name, listed in axes.items()}
    for name, listed in values.items():
        if not listed or name.startswith("report."):
            raise UserError(
                f"sweep.{name} must list values of a setting of the runs, such as sweep.seed=0,1,2."
            )
    _require_few(math.prod(map(len, values.values())))
    for combination in itertools.product(*values.values()):
        yield typed(cls, dict(zip(values, combination, strict=True)))


def _require_few(runs: int) -> None:
    if runs > MOST_RUNS:
        raise UserError(f"The sweep has {runs:,} runs; the limit is {MOST_RUNS:,}.")


def _label(value: Any) -> str:
    """Short, safe in a path, and different for different values."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        short = re.sub(r"\.?0*e\+?(-?)0*(?=\d)", r"e\1", f"{value:.12e}")
        return (
            short
            if len(short) < len(str(value)) - 1 and float(short) == value
            else str(value).replace("+", "")
        )
    text = "+".join(map(str, value)) if isinstance(value, tuple) else str(value)
    safe = re.sub(r"[^\w.+-]+", "_", text)[-24:]
    return text if safe == text else f"{safe}_{files.fingerprint(text)[:6]}"
