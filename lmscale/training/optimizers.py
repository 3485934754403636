"""AdamW, LAMB and Muon as directions. The step multiplies by the rate, so one program serves every rate."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from jaxtyping import Array, Float

from lmscale.models.settings import ModelSettings
from lmscale.models.transformer import abstract_params
from lmscale.parallel.sharding import OPTIMIZER_RULES, partition_spec
from lmscale.training.settings import OptimizerSettings

# Each step maps a singular value s to a·s + b·s³ + c·s⁵. Five are Muon's own (Jordan et al., 2024). Of three,
# each is the polynomial closest to 1 on what the one before leaves of [0.02, 1.02] (Amsel et al., 2025).
NEWTON_SCHULZ = {
    3: ((7.4195, -20.3077, 14.3119), (3.2635, -2.4842, 0.5225), (2.2253, -1.5796, 0.3977)),
    5: ((3.4445, -4.7750, 2.0315),) * 5,
}
# Under Muon, the most that Adam moves a head's matrix, which starts at a size of 0.02, over the learning rate.
HEAD_RATE = 0.05


def roles(params: Any) -> Any:
    """Names each parameter's kind. Rank cannot tell: a stack of norm scales has two axes, as an embedding has."""

    def role(path: tuple[Any, ...], leaf: Any) -> str:
        name = path[-1].key
        if any(
            part.key == "reader" for part in path
        ):  # the CNN over spellings or glyphs: small layers, no norms
            return "head"
        if name == "kernel":
            return "matrix" if _is_stacked(path) else "head"
        return "output" if name == "unembedding" else "embedding" if name.endswith("embedding") else "vector"

    return jax.tree.map_with_path(role, params)


def _is_stacked(path: tuple[Any, ...]) -> bool:
    return any(part.key == "layers" for part in path)


def _trust_ratios(updates: Any, params: Any) -> Any:
    """LAMB: each layer's update gets the size of its weights. As in ALBERT, norms and biases are left as they are."""

    def one(path: tuple[Any, ...], update: Array, param: Array, role: str) -> Array:
        axes = tuple(range(_is_stacked(path), update.ndim))
        step, size = (jnp.sqrt(jnp.square(x).sum(axes, keepdims=True)) for x in (update, param))
        return update if role == "vector" else update * jnp.where((step > 0) & (size > 0), size / step, 1)

    return jax.tree.map_with_path(one, updates, params, roles(params))


def make_optimizer(
    settings: OptimizerSettings, model: ModelSettings, precision: str, boxed: Any = None
) -> optax.GradientTransformation:
    """`boxed` gives the axis names of the trained tree, if that is more than the model's own."""
    direction = optax.scale_by_adam(settings.beta1, settings.beta2, settings.epsilon)
    rates = {"matrix": 1 / model.mup_ratio, "embedding": 1.0, "output": 1.0, "head": 1.0, "vector": 1.0}
    decayed = {"matrix", "embedding", "output", "head"}
    if settings.name == "muon":
        boxes = jax.tree.leaves_with_path(
            boxed or abstract_params(model), is_leaf=lambda x: isinstance(x, nn.Partitioned)
        )
        axes = {path: box.names for path, box in boxes}
        function = functools.partial(orthogonalize, steps=settings.muon_steps, precision=precision)

        def orthogonalize_all(updates: Any, _: Any) -> Any:
            return jax.tree.map_with_path(
                lambda path, stack: on_whole_matrices(function, stack, axes[path]), updates
            )

        muon = optax.chain(optax.trace(settings.momentum, nesterov=True), optax.stateless(orthogonalize_all))
        direction = optax.partition(
            {"muon": muon, "adam": direction},
            lambda params: jax.tree.map(lambda role: "muon" if role == "matrix" else "adam", roles(params)),
        )
        # A logit sums over the width, so the output layer's rate falls with it; µP has divided by part already.
        output = settings.output_rate * model.mup_ratio / model.width
        embedding = output if model.tied else settings.embedding_rate
        rates = {"matrix": 1.0, "embedding": embedding, "output": output, "vector": settings.vector_rate}
        rates["head"] = min(output, HEAD_RATE)
        decayed = {"matrix"}

    def scale_and_decay(updates: Any, params: Any) -> Any:
        def one(update: Array, param: Array, role: str) -> Array:
            return (
                rates[role] * update + settings.weight_decay * param
                if role in decayed
                else rates[role] * update
            )

        return jax.tree.map(one, updates, params, roles(params))

    trust = [optax.stateless(_trust_ratios)] * (settings.name == "lamb")
    return optax.chain(direction, optax.stateless(scale_and_decay), *trust)


def orthogonalize(update: Float[Array, "layers inputs outputs"], steps: int, precision: str) -> Array:
    """Muon's update for all layers at once: singular values near √(outputs / inputs).

    That size changes each output by the same amount at any width, which makes the rate transfer as under µP.
    """
    inputs, outputs = update.shape[-2:]
    x = update / (jnp.linalg.norm(update, axis=(-2, -1), keepdims=True) + 1e-20)
    x = x.astype(precision)
    x = x.mT if inputs > outputs else x
    for step, (a, b, c) in enumerate(NEWTON_SCHULZ[steps]):
        gram = x @ x.mT
        if step == 0:
            # The Gram matrix's norm bounds the largest singular value more tightly, and comes free.
            bound = jnp.linalg.norm(gram.astype(jnp.float32), axis=(-2, -1), keepdims=True) + 1e-20
            x, gram = (x * bound**-0.5).astype(precision), (gram / bound).astype(precision)
        x = a * x + (b * gram + c * gram @ gram) @ x
    x = x.mT if inputs > outputs else x
    return x.astype(update.dtype) * (outputs / inputs) ** 0.5


def on_whole_matrices(function: Callable[[Array], Array], stack: Array, names: Sequence[str | None]) -> Array:
    """Trades each device's slice of every layer for a few whole layers and back, so `function` needs no traffic."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size <= 1:
        return function(stack)
    spec = partition_spec(stack.shape, names, mesh, OPTIMIZER_RULES)
    splits = [(dimension, axes) for dimension, axes in enumerate(spec) if axes]

    def on_one_device(x: Array) -> Array:
        devices = math.prod(jax.lax.axis_size(axes) for _, axes in splits)
        x = jnp.pad(x, ((0, -len(x) % devices), (0, 0), (0, 0)))
        for dimension, axes in splits:
            x = jax.lax.all_to_all(x, axes, 0, dimension, tiled=True)
        x = function(x)
        for dimension, axes in reversed(splits):
            x = jax.lax.all_to_all(x, axes, dimension, 0, tiled=True)
        return x[: len(stack)]

    return jax.shard_map(on_one_device, in_specs=spec, out_specs=spec, check_vma=False)(stack)
