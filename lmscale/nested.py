"""Dictionaries of dictionaries, such as configs and parameter trees. Configs import this, so it imports no JAX."""

from collections.abc import Mapping
from typing import Any


def merge(base: Mapping[str, Any] | None, over: Mapping[str, Any] | None) -> dict[str, Any]:
    """`base` with the leaves of `over` added, or put in their place. Only leaves are shared with either."""
    base, over = base or {}, over or {}
    return {
        name: merge(base.get(name), over.get(name)) if isinstance(value, Mapping) else value
        for name, value in {**base, **over}.items()
    }
