"""How far a student is from its teacher: in its predictions, its states and its attention."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from lmscale.errors import UserError, require_positive
from lmscale.models.attention import Visibility
from lmscale.models.layers import Named
from lmscale.models.product import full_precision, product, transposed_copy
from lmscale.models.settings import Execution, ModelSettings
from lmscale.models.transformer import Params, Trace, encode
from lmscale.objectives.base import Batch, Tally, Term


@dataclass(frozen=True)
class LossSettings:
    """Weights of the terms. The method and the stage set them; the defaults train a student alone."""

    hard: Annotated[float, "Weight of the loss on the true tokens or labels."] = 1.0
    soft: Annotated[float, "Weight of the divergence from the teacher's softened predictions."] = 0.0
    temperature: Annotated[float, "What both models' logits are divided by in that divergence."] = 1.0
    cosine: Annotated[float, "Weight of the cosine distance between the final states."] = 0.0
    embedding: Annotated[float, "Weight of the squared error of the projected embeddings."] = 0.0
    attention: Annotated[float, "Weight of the squared error of each layer's scores before the softmax."] = (
        0.0
    )
    hidden: Annotated[float, "Weight of the squared error of each layer's projected states."] = 0.0

    def __post_init__(self) -> None:
        require_positive("loss", self, "temperature")
        if not self.weights or min(self.weights.values()) < 0:
            raise UserError("The weights under loss.* cannot be negative, and one must be above 0.")

    @property
    def weights(self) -> dict[str, float]:
        return {name: weight for name, weight in asdict(self).items() if weight and name != "temperature"}

    @property
    def taught(self) -> bool:
        return set(self.weights) != {"hard"}

    @property
    def predicts(self) -> bool:
        """Whether the student's head learns."""
        return bool(self.hard or self.soft)

    def terms(self, tallies: Mapping[str, Tally]) -> dict[str, Term]:
        return {
            name: Term(own.sums.sum(), own.counts.sum(), self.weights[name]) for name, own in tallies.items()
        }


class Reading(NamedTuple):
    """What a model makes of some rows."""

    states: Float[Array, "rows length width"]
    trace: Trace


def imitated_layers(student: int, teacher: int) -> list[int]:
    """From 0: the last of each equal share of the teacher's layers."""
    return [layer * teacher // student - 1 for layer in range(1, student + 1)]


@dataclass(frozen=True)
class Imitation:
    """The terms that compare the insides of two models. Each is a mean over the tokens, and a sum over layers."""

    student: ModelSettings
    teacher: ModelSettings
    loss: LossSettings

    def init_projections(self, key: Array) -> Params:
        """From the student's width to the teacher's. Between equal widths they start as the identity."""
        loss, shape = self.loss, (self.student.width, self.teacher.width)
        same = shape[0] == shape[1]
        wanted = {"embeddings": loss.embedding, "states": loss.hidden or (loss.cosine and not same)}
        return {
            name: {
                "kernel": Named(
                    jnp.eye(*shape) if same else 0.02 * jax.random.normal(own, shape), (None, None)
                ),
                "bias": Named(jnp.zeros(shape[1]), (None,)),
            }
            for name, own in zip(wanted, jax.random.split(key), strict=True)
            if wanted[name]
        }

    def student_reads(self, execution: Execution, params: Params, rows: Batch, key: Array | None) -> Reading:
        return Reading(*encode(self.student, execution, params, rows, key, trace=True))

    def teacher_reads(self, execution: Execution, params: Params, rows: Batch) -> Reading:
        return Reading(*encode(self.teacher, replace(execution, remat="none"), params, rows, trace=True))

    def tallies(
        self, projections: Params, student: Reading, teacher: Reading, rows: Batch
    ) -> dict[str, Tally]:
        """Only the tokens that are "real" count, or else those outside segment 0, which is the padding."""
        loss, ours, theirs = self.loss, student.trace, teacher.trace
        real = rows["real"] if "real" in rows else rows["segments"] > 0
        pairs = list(enumerate(imitated_layers(self.student.layers, self.teacher.layers)))

        def projected(name: str, states: Array) -> Array:
            flat, own = states.reshape(-1, states.shape[-1]), projections[name]
            with full_precision(states.dtype):
                wide = product(flat, own["kernel"].astype(states.dtype), "float32") + own["bias"]
            return wide.reshape(*states.shape[:-1], -1)

        def error(name: str, states: Array, wanted: Array) -> Array:
            return jnp.square(projected(name, states) - wanted).mean(-1)

        by_token: dict[str, Array] = {}
        if loss.cosine:
            same = self.student.width == self.teacher.width
            states = student.states.astype(jnp.float32) if same else projected("states", student.states)
            by_token["cosine"] = optax.cosine_distance(
                states, teacher.states.astype(jnp.float32), epsilon=1e-8
            )
        if loss.embedding:
            by_token["embedding"] = error("embeddings", ours.embedded, theirs.embedded)
        if loss.hidden:
            by_token["hidden"] = jnp.stack(
                [error("states", ours.states[m], theirs.states[n]) for m, n in pairs]
            ).sum(0)
        if loss.attention:
            whole = slice(0, real.shape[1])
            seen = Visibility(causal=self.student.causal, segments=rows.get("segments")).allowed(whole, whole)
            errors = [
                _score_error(ours.queries_and_keys[m], theirs.queries_and_keys[n], seen) for m, n in pairs
            ]
            by_token["attention"] = jnp.stack(errors).sum(0)
        return {name: Tally(jnp.where(real, own, 0).sum(1), real.sum(1)) for name, own in by_token.items()}

    def held_out(
        self, projections: Params, student: Reading, teacher: Reading, rows: Batch
    ) -> dict[str, Tally]:
        """Each term and, if these are the whole loss, their weighted sum. The baselines answer zero to everything."""
        silent = jax.tree.map(jnp.zeros_like, (projections, student))
        metrics = {}
        for suffix, own in ("", (projections, student)), ("/baseline", silent):
            tallies = self.tallies(*own, teacher, rows)  # type: ignore[call-arg]
            if not self.loss.predicts:
                total = jnp.stack(
                    [self.loss.weights[name] * tally.sums for name, tally in tallies.items()]
                ).sum(0)
                metrics[f"val_loss{suffix}"] = Tally(total, next(iter(tallies.values())).counts)
            metrics |= {f"val_{name}_loss{suffix}": tally for name, tally in tallies.items()}
        return metrics


def _score_error(
    student: tuple[Array, Array], teacher: tuple[Array, Array], seen: Bool[Array, "#rows queries keys"]
) -> Float[Array, "rows queries"]:
    """Each query's mean over the heads and over the keys that it sees."""

    def scores(queries: Array, keys: Array) -> Array:
        keys = jnp.repeat(keys, queries.shape[2] // keys.shape[2], axis=2)
        with full_precision(queries.dtype):
            return product(transposed_copy(queries, 1, 2), transposed_copy(keys, 1, 2).mT, "float32")

    squares = jnp.where(seen[:, None], jnp.square(scores(*student) - scores(*teacher)), 0)
    return squares.sum(-1).mean(1) / seen.sum(-1)


def divergence(losses: Callable[[Array], Tally], student: Array, teacher: Array, temperature: float) -> Tally:
    """How far `losses` at the student's logits lies above its tangent at the teacher's.

    The labels cancel. For any cross-entropy, over classes, tags or a span's places, that leaves the
    Kullback-Leibler divergence from the teacher; for a squared error, the squared distance from it.
    The temperature's square keeps the gradient's size.
    """
    student, teacher = student / temperature, teacher / temperature
    level, slope = jax.jvp(lambda logits: losses(logits).sums, (teacher,), (student - teacher,))
    own = losses(student)
    return Tally(temperature**2 * (own.sums - level - slope), own.counts)
