"""The one train step: state in, state out, sharded by `jax.jit`."""

from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from lmscale.errors import UserError
from lmscale.nested import merge
from lmscale.objectives.base import Batch, Objective, SelfUpdating, Variables
from lmscale.parallel.sharding import OPTIMIZER_RULES, RULES, shardings_of

Metrics = dict[str, Array]

COMPILER_OPTIONS: dict[str, dict[str, str | bool | int]] = {
    # This pass would drop the barriers of `transposed_copy` just before they matter.
    "cpu": {"xla_disable_hlo_passes": "cse_barrier_expander"},
    # As MaxText runs H100s: cuBLAS for every product, and collectives overlapped with compute.
    "gpu": {"xla_gpu_enable_triton_gemm": False, "xla_gpu_enable_latency_hiding_scheduler": True},
}


class TrainState(NamedTuple):
    variables: Variables
    optimizer: Any
    skipped: Array  # updates left out so far because their gradient was not finite
    skipped_in_a_row: Array


@lru_cache(maxsize=4)
def boxed_variables(objective: Objective | SelfUpdating) -> Variables:
    """Their shapes and the names of their axes."""
    return jax.eval_shape(lambda: objective.init(jax.random.key(0)))


@dataclass(frozen=True)
class Trainer:
    """The compiled programs of one objective, optimizer and mesh. Call them under `jax.set_mesh(mesh)`."""

    objective: Objective | SelfUpdating
    optimizer: optax.GradientTransformation
    mesh: Mesh  # or an AbstractMesh, to lower the step without devices
    clip_norm: float | None = None
    platform: str = "cpu"

    @cached_property
    def _boxed(self) -> Variables:
        return boxed_variables(self.objective)

    @cached_property
    def _gradient_shardings(self) -> Any:
        return shardings_of(self._boxed.params, self.mesh, OPTIMIZER_RULES)

    @cached_property
    def abstract_state(self) -> TrainState:
        """Shapes and shardings, with nothing allocated."""
        state = jax.eval_shape(self._state_of, self._boxed)
        replicated: Any = NamedSharding(self.mesh, PartitionSpec())
        by_path = dict(jax.tree.leaves_with_path(self._gradient_shardings))

        def like_its_parameter(path: tuple[Any, ...], _: Any) -> NamedSharding:
            return next((by_path[path[i:]] for i in range(len(path)) if path[i:] in by_path), replicated)

        moments = jax.tree.map_with_path(like_its_parameter, state.optimizer)
        shardings = TrainState(shardings_of(self._boxed, self.mesh), moments, replicated, replicated)
        return jax.tree.map(
            lambda x, where: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), state, shardings
        )

    @cached_property
    def _shardings(self) -> TrainState:
        return jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)

    @property
    def batch_sharding(self) -> NamedSharding:
        """Of a step's batch, whose axes are (passes, rows, ...)."""
        return NamedSharding(self.mesh, PartitionSpec(None, RULES["batch"]))

    def _state_of(self, boxed: Variables) -> TrainState:
        variables = nn.unbox(boxed)
        return TrainState(variables, self.optimizer.init(variables.params), jnp.int32(0), jnp.int32(0))

    @cached_property
    def init(self) -> Callable[[Any], TrainState]:
        """From a seed. Each device draws only its own part, and the values do not depend on the mesh."""
        return jax.jit(
            lambda seed: self._state_of(self.objective.init(jax.random.key(seed))),
            out_shardings=self._shardings,
        )

    def start(self, seed: int, given: Variables | None = None) -> TrainState:
        """The state before the first step. The leaves that `given` has take the place of random ones."""
        return (
            self.init(np.uint32(seed))
            if given is None
            else self._init_from(np.uint32(seed), self._placed(given))
        )

    def frozen(self, seed: int, given: Variables | None) -> Any:
        """That part of the starting state alone, since no checkpoint holds it."""
        if self._boxed.frozen is None:
            return None
        return jax.jit(
            lambda seed, given: self._merged(seed, given).frozen,
            out_shardings=self._shardings.variables.frozen,
            donate_argnums=1,
        )(np.uint32(seed), self._placed(Variables(None, given and given.frozen)))

    @cached_property
    def _init_from(self) -> Callable[[Any, Variables], TrainState]:
        return jax.jit(
            lambda seed, given: self._state_of(self._merged(seed, given)),
            out_shardings=self._shardings,
            donate_argnums=1,
        )

    def _merged(self, seed: Array, given: Variables) -> Variables:
        # The compiler drops the random numbers that nothing uses.
        fresh = nn.unbox(self.objective.init(jax.random.key(seed)))
        return Variables(
            *(own if new is None else merge(own, new) for own, new in zip(fresh, given, strict=True))
        )

    def _placed(self, given: Variables) -> Variables:
        wanted = dict(jax.tree.leaves_with_path(self.abstract_state.variables))

        def place(path: tuple[Any, ...], leaf: Any) -> Array:
            if path not in wanted or wanted[path].shape != leaf.shape:
                name = jax.tree_util.keystr(path[1:], simple=True, separator="/")
                here = wanted[path].shape if path in wanted else "absent"
                raise UserError(
                    f"The starting weights are another model's: {name} is {leaf.shape} there and {here} here."
                )
            # A copy, because the step consumes its state.
            return jax.make_array_from_callback(
                leaf.shape, wanted[path].sharding, lambda index: np.array(leaf[index])
            )

        return jax.tree.map_with_path(place, given)

    @cached_property
    def step(self) -> Any:
        """(state, batch, learning rate, seed, step number) to (state, metrics). The old state is consumed."""
        return jax.jit(
            self._step,
            donate_argnums=0,
            compiler_options=COMPILER_OPTIONS.get(self.platform),
            out_shardings=(self._shardings, NamedSharding(self.mesh, PartitionSpec())),
        )

    def compile_ahead(self, batch: Batch, pool: Executor) -> None:
        """The first call of `step` then finds its program ready, or meets the same error."""
        lowered = self.step.lower(self.abstract_state, batch, np.float32(0), np.uint32(0), np.uint32(0))

        def compile_under_mesh() -> None:
            with jax.set_mesh(self.mesh):
                lowered.compile()

        pool.submit(compile_under_mesh)

    def _step(
        self, state: TrainState, batch: Batch, rate: Array, seed: Array, number: Array
    ) -> tuple[TrainState, Metrics]:
        key, moments = jax.random.fold_in(jax.random.key(seed), number), state.optimizer
        if isinstance(self.objective, SelfUpdating):
            variables, metrics = self.objective.update(state.variables, batch, rate, key)
            finite = jnp.isfinite(metrics["loss"])
        else:
            variables, moments, metrics, finite = self._descend(state, batch, rate, key)
        state = TrainState(
            variables, moments, state.skipped + ~finite, jnp.where(finite, 0, state.skipped_in_a_row + 1)
        )
        return state, {**metrics, "skipped": state.skipped, "skipped_in_a_row": state.skipped_in_a_row}

    def _descend(
        self, state: TrainState, batch: Batch, rate: Array, key: Array
    ) -> tuple[Variables, Any, Metrics, Array]:
        params, frozen, before = state.variables
        gradients, metrics, carried = self.gradients(state.variables, batch, key)
        norm = optax.tree.norm(gradients)
        if self.clip_norm:
            gradients = optax.tree.scale(jnp.minimum(1, self.clip_norm / norm), gradients)
        directions, moments = self.optimizer.update(gradients, state.optimizer, params)
        finite = jnp.isfinite(norm) & jnp.isfinite(metrics["loss"])
        params, carried, moments = optax.tree.where(
            finite,
            (optax.tree.add_scale(params, -rate, directions), carried, moments),
            (params, before, state.optimizer),
        )
        return Variables(params, frozen, carried), moments, {**metrics, "grad_norm": norm}, finite

    def gradients(self, variables: Variables, batch: Batch, key: Array) -> tuple[Any, Metrics, Any]:
        """Of the whole batch's loss, however its rows are cut into passes. Also the metrics and the carried tree."""
        objective = cast(Objective, self.objective)
        passes = len(jax.tree.leaves(batch)[0])
        inputs = (batch, jax.random.split(key, passes))

        def counts_of(one: tuple[Batch, Array]) -> Mapping[str, Array]:
            return {name: term.count for name, term in objective.terms(variables, *one)[0].items()}

        def loss_of(params: Any, carried: Any, one: tuple[Batch, Array], counts: Any) -> tuple[Any, Any]:
            terms, carried = objective.terms(Variables(params, variables.frozen, carried), *one)
            means = {
                name: t.sum / jnp.maximum(counts[name] if counts else t.count, 1) for name, t in terms.items()
            }
            loss = sum(terms[name].weight * mean for name, mean in means.items())
            return loss, ({"loss": loss, **(means if len(means) > 1 else {})}, carried)

        def one_pass(carried: Any, one: tuple[Batch, Array], counts: Any = None) -> tuple[Any, Metrics, Any]:
            gradients, (metrics, carried) = jax.grad(loss_of, has_aux=True)(
                variables.params, carried, one, counts
            )
            return jax.lax.with_sharding_constraint(gradients, self._gradient_shardings), metrics, carried

        if passes == 1:
            return one_pass(variables.carried, jax.tree.map(lambda x: x[0], inputs))
        # Counts depend on the batch alone, so the compiler drops the model from this pass.
        counts = jax.tree.map(jnp.sum, jax.lax.map(counts_of, inputs))

        def accumulate(totals: tuple[Any, Any], one: tuple[Batch, Array]) -> tuple[tuple[Any, Any], Metrics]:
            gradients, metrics, carried = one_pass(totals[1], one, counts)
            return (optax.tree.add(totals[0], gradients), carried), metrics

        zeros = jax.lax.with_sharding_constraint(
            optax.tree.zeros_like(variables.params), self._gradient_shardings
        )
        (gradients, carried), metrics = jax.lax.scan(accumulate, (zeros, variables.carried), inputs)
        return gradients, jax.tree.map(jnp.sum, metrics), carried
