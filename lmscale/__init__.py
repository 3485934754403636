"""Language-model scaling and few-shot experiments in JAX."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lmscale.loading import load

__all__ = ["load"]


def __getattr__(name: str) -> Any:
    # On first use, so that importing the package starts no JAX.
    if name == "load":
        from lmscale.loading import load

        return load
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
