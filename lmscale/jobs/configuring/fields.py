"""From layers of dotted names and values to nested, typed settings dataclasses."""

import dataclasses
import difflib
import functools
import math
import types
import typing
from collections.abc import Iterator, Mapping
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from lmscale.errors import UserError

T = TypeVar("T")
Flat = dict[str, Any]


class Field(NamedTuple):
    kind: Any
    meaning: str
    default: Any


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Flat:
    flat = {}
    for name, value in nested.items():
        flat.update(
            flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
        )
    return flat


def _own_fields(cls: type) -> Iterator[tuple[str, Field]]:
    hints = typing.get_type_hints(cls, include_extras=True)
    for field in dataclasses.fields(cls):
        hint = hints[field.name]
        kind, meaning = typing.get_args(hint)[:2] if typing.get_origin(hint) is Annotated else (hint, "")
        yield field.name, Field(kind, meaning, field.default)


@functools.cache
def fields_of(cls: type) -> dict[str, Field]:
    """Every setting under `cls`, by dotted name."""
    fields = {}
    for name, field in _own_fields(cls):
        if dataclasses.is_dataclass(field.kind):
            fields.update(
                {
                    f"{name}.{inner}": value
                    for inner, value in fields_of(typing.cast(type, field.kind)).items()
                }
            )
        else:
            fields[name] = field
    return fields


def typed(cls: type, values: Mapping[str, Any]) -> Flat:
    """Checks names and converts values, which may be text from the command line."""
    fields = fields_of(cls)
    converted = {}
    for name, value in values.items():
        if name not in fields:
            same_ending = [known for known in fields if known.split(".")[-1] == name.split(".")[-1]]
            close = same_ending or difflib.get_close_matches(name, fields, n=1)
            hint = f"Did you mean {' or '.join(close)}?" if close else "--settings lists them."
            raise UserError(f"There is no setting {name}. {hint}")
        try:
            converted[name] = _convert(value, fields[name].kind)
        except (ValueError, TypeError, InvalidOperation):
            sweeps, is_list = "train.steps" in fields, typing.get_origin(fields[name].kind) is tuple
            several = sweeps and not is_list and isinstance(value, str) and "," in value
            hint = f" To try several values, write --config.sweep.{name}={value}." * several
            raise UserError(f"{name} must be {describe(fields[name].kind)}, not {value!r}.{hint}") from None
    return converted


def build(cls: type[T], values: Mapping[str, Any]) -> T:
    def assemble(cls: Any, values: Flat, base: Any) -> Any:
        arguments = {}
        for name, field in _own_fields(cls):
            if dataclasses.is_dataclass(field.kind):
                inner = {
                    key.removeprefix(f"{name}."): v for key, v in values.items() if key.startswith(f"{name}.")
                }
                arguments[name] = assemble(field.kind, inner, field.default)
            elif name in values:
                arguments[name] = values[name]
        return dataclasses.replace(base, **arguments) if isinstance(base, cls) else cls(**arguments)

    return assemble(cls, typed(cls, values), None)


def _convert(value: Any, kind: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        if value is None or value == "None" or (value == "none" and str not in arguments):
            return None
        return _convert(value, arguments[0])
    if origin is tuple:
        return tuple(
            _convert(item, arguments[0]) for item in split_list(value, keep_spaces=arguments[0] is str)
        )
    if origin is Literal:
        return arguments[arguments.index(value.lower() if isinstance(value, str) else value)]
    if kind is bool:
        return ("false", "true", "0", "1", "no", "yes").index(str(value).lower()) % 2 == 1
    if kind is int:
        number = Decimal(str(value))
        if not number.is_finite() or number.adjusted() > 30 or number != int(number):
            raise ValueError
        return int(number)
    if kind is float:
        if isinstance(value, bool) or not math.isfinite(float(value)):
            raise ValueError
        return float(value)
    if not isinstance(value, kind):
        raise TypeError
    return value


def split_list(value: Any, keep_spaces: bool = False) -> list[Any]:
    """A list as it is, or the items of comma-separated text."""
    if isinstance(value, str):
        return [item if keep_spaces else item.strip() for item in value.split(",") if item]
    return list(value) if isinstance(value, list | tuple | range) else [value]


def describe(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return describe(arguments[0])
    if origin is tuple:
        return f"a comma-separated list, each {describe(arguments[0])}"
    if origin is Literal:
        return "one of " + ", ".join(map(str, arguments))
    return {bool: "True or False", int: "a whole number", float: "a number", str: "text"}[kind]
