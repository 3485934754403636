"""The matrix product, with a gradient that stays on the CPU's fast kernels."""

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def product(a: Float[Array, "*batch m k"], b: Float[Array, "*batch k n"], dtype: str | None = None) -> Array:
    return jnp.matmul(a, b, preferred_element_type=dtype)


def _forward(a: Array, b: Array, dtype: str | None) -> tuple[Array, tuple[Array, Array]]:
    return jnp.matmul(a, b, preferred_element_type=dtype), (a, b)


def _backward(_: str | None, operands: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    a, b = operands
    gradient = gradient.astype(a.dtype)
    with full_precision(a.dtype):
        return gradient @ b.mT, transposed_product(a, gradient)


product.defvjp(_forward, _backward)


def full_precision(dtype: jax.typing.DTypeLike) -> contextlib.AbstractContextManager[Any]:
    """Accelerators round float32 products to fewer bits unless told not to."""
    return (
        jax.default_matmul_precision("highest")
        if jnp.dtype(dtype) == jnp.float32
        else contextlib.nullcontext()
    )


def transposed_product(a: Array, b: Array, dtype: str | None = None) -> Array:
    """aᵀb. XLA's CPU kernel for a transposed left side is four times slower than its usual one."""

    def directly(a: Array, b: Array) -> Array:
        return jnp.matmul(a.mT, b, preferred_element_type=dtype)

    def by_copying_the_smaller(a: Array, b: Array) -> Array:
        if a.size > b.size:
            return by_copying_the_smaller(b, a).mT
        # Without the barrier XLA folds a later transposition back into the product.
        return jax.lax.optimization_barrier(
            jnp.matmul(transposed_copy(a, -1, -2), b, preferred_element_type=dtype)
        )

    return jax.lax.platform_dependent(a, b, cpu=by_copying_the_smaller, default=directly)


def transposed_copy(x: Array, first: int, second: int) -> Array:
    """On its own, because on a CPU arithmetic that is fused into a transposition runs up to forty times slower."""
    return jax.lax.optimization_barrier(jax.lax.optimization_barrier(x).swapaxes(first, second))
