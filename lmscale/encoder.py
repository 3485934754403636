"""Weights and a tokenizer as something that reads whole texts: it fills masks, embeds and classifies."""

import functools
import numbers
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from lmscale.data.corpus import PADDING
from lmscale.data.tokenizer import HubTokenizer
from lmscale.errors import UserError
from lmscale.evaluation.network import NonFiniteError, power_of_two
from lmscale.finetuning.objective import MIX, TaskObjective
from lmscale.finetuning.packing import Example, Packing, Rows, by_example, by_token
from lmscale.finetuning.shapes.classes import Classes
from lmscale.finetuning.template import Template
from lmscale.models.heads import masked_output
from lmscale.models.settings import Execution
from lmscale.models.transformer import Params
from lmscale.models.weights import Weights
from lmscale.parallel.sharding import MESH_AXES

PORTION = 256  # texts that are packed at once
# Sizes are rounded up to these, so that few shapes are compiled.
ROW_UNIT, FEWEST_SLOTS, MASKS_AT_ONCE = 128, 32, 32

Texts = Sequence[str | Sequence[str]]  # each a text or a pair


class Guess(NamedTuple):
    token: str
    probability: float


class Encoder:
    """Every method takes a list of texts or pairs of texts, and returns a list in the same order."""

    def __init__(
        self, weights: Weights, template: Template, both_orders: bool = False, batch_tokens: int | None = None
    ) -> None:
        if batch_tokens is not None and batch_tokens < 1:
            raise UserError(f"batch_tokens must be above 0, not {batch_tokens}.")
        self.weights, self.tokenizer = weights, template.tokenizer
        self._template, self._both_orders = template, both_orders
        device = jax.local_devices()[0]
        self._batch_tokens = batch_tokens or (512 if device.platform == "cpu" else 4096)
        self._mesh = Mesh(np.array([device]).reshape(1, 1, 1), MESH_AXES)
        tree = {**weights.params, "heads": weights.heads}
        self._params = jax.device_put(tree, NamedSharding(self._mesh, PartitionSpec()))
        execution = Execution(device.platform, weights.precision, scan=True)
        # Fine-tuning's own computation, so that a run's answers are those that it was scored on.
        self._task = TaskObjective(
            weights.model, execution, Classes(weights.labels), template.summary, weights.live_vocab
        )

    def tokens(self, texts: Texts, *, truncate: bool = False) -> list[list[str]]:
        """What the vectors of `embed` belong to."""
        examples = self._examples(texts, self.tokenizer.encode, truncate)
        return [list(map(self._spell, example.texts[0]["tokens"])) for example in examples]

    def embed(self, texts: Texts, *, truncate: bool = False) -> list[np.ndarray]:
        """The last layer's float32 vector for each token, the special ones included."""
        return list(
            self._run(_states, self._task, by_token, self._examples(texts, self.tokenizer.encode, truncate))
        )

    def fill_mask(self, texts: Texts, top_k: int = 5) -> list[list[list[Guess]]]:
        """For each mask of each text, its likeliest tokens, best first. The other masks stay masked."""
        self._require_head("masked", "fill_mask")
        if not (isinstance(top_k, numbers.Integral) and 0 < top_k <= self.tokenizer.vocab_size):
            raise UserError(
                f"top_k must be a whole number from 1 to {self.tokenizer.vocab_size}, not {top_k!r}."
            )
        mask = self.tokenizer.special("mask")
        examples = self._examples(texts, self.tokenizer.encode, None)
        places = [np.flatnonzero(example.texts[0]["tokens"] == mask) for example in examples]
        for index, own in enumerate(places):
            if not len(own):
                raise UserError(f"texts[{index}] has no mask. This model spells it {self._spell(mask)}.")
        every = self._run(_states, self._task, by_token, examples)
        masked = [state for states, own in zip(every, places, strict=True) for state in states[own]]
        guesses = self._guesses(masked, top_k)
        return [[next(guesses) for _ in own] for own in places]

    def classify(self, texts: Texts, *, truncate: bool | Literal["start"] = False) -> list[dict[str, float]]:
        """Each label's probability, likeliest first. A head with one output gives that number instead.

        With `truncate`, a text that is too long loses its end, or its "start".
        """
        self._require_head("classes", "classify")
        task = replace(self._task, mixes=MIX in self.weights.heads)
        examples = self._examples(texts, self._template.encode, truncate, self._both_orders)
        answers = []
        for logits in self._run(_logits, task, by_example, examples):
            odds = np.exp(logits.astype(np.float64) - logits.max())
            values = odds / odds.sum() if len(logits) > 1 else logits
            pairs = zip(self.weights.labels, values.tolist(), strict=True)
            answers.append(dict(sorted(pairs, key=lambda pair: -pair[1])))
        return answers

    def score(self, *_: Any, **__: Any) -> NoReturn:
        raise UserError(
            "This is no language model, so it neither scores nor generates text. Use fill_mask, embed or classify."
        )

    score_documents = generate = score

    def _require_head(self, head: str, method: str) -> None:
        if head not in self.weights.heads:
            has = ", ".join(sorted(self.weights.heads)) or "none"
            how = (
                "Use a model pre-trained with masks"
                if head == "masked"
                else "Train one with configs/finetune.py"
            )
            raise UserError(f"{method} needs a {head} head, and this model's heads are: {has}. {how}.")

    def _spell(self, token: int) -> str:
        if isinstance(self.tokenizer, HubTokenizer):
            return self.tokenizer.backend.decode([int(token)], skip_special_tokens=False)
        return self.tokenizer.decode([token])

    def _examples(
        self,
        texts: Texts,
        encode: Callable[[Sequence[str]], Sequence[Any]],
        truncate: bool | Literal["start"] | None,  # None where the caller has no such choice
        both_orders: bool = False,
    ) -> list[Example]:
        template, groups = self._template, _grouped(texts)
        encoded = iter(encode([text for group in groups for text in group]))
        examples = []
        for index, group in enumerate(groups):
            parts = [np.asarray(next(encoded), np.int32) for _ in group]
            size, room = sum(map(len, parts)), template.room(len(parts))
            if size > room and not truncate:
                fix = "Split it" if truncate is None else "Split it, or pass truncate=True to cut its end"
                raise UserError(
                    f"texts[{index}] has {size:,} tokens, but the model has room for {room:,}. {fix}."
                )
            if both_orders and len(parts) == 1:
                raise UserError(f"texts[{index}] is one text, but this model compares pairs.")
            if truncate == "start":
                parts = [part[::-1] for part in template.fitted([part[::-1] for part in parts])[0]]
            orders = (parts, parts[::-1])[: 1 + both_orders]
            joined = [template.joined(template.fitted(order)[0]) for order in orders]
            if not len(joined[0]["tokens"]):
                raise UserError(f"texts[{index}] is empty, and this model adds no token of its own to read.")
            examples.append(template.example(joined))
        return examples

    def _run(
        self,
        program: Callable[[TaskObjective, Params, Rows], Array],
        task: TaskObjective,
        unpack: Callable[[Rows, np.ndarray], Any],
        examples: Sequence[Example],
    ) -> Iterator[np.ndarray]:
        for start in range(0, len(examples), PORTION):
            portion = examples[start : start + PORTION]
            packing = Packing(portion, len(portion), unit=ROW_UNIT, width=task.model.width)
            count = packing.rows_per_step
            at_once = max(1, self._batch_tokens // packing.length) if count > 1 else 1
            rows = packing.rows(np.pad(np.arange(count), (0, -count % at_once), constant_values=PADDING))
            rows = _with_slots(rows, power_of_two(max(packing.slots, FEWEST_SLOTS)))
            with jax.set_mesh(self._mesh):
                outputs = [
                    program(task, self._params, jax.tree.map(lambda x, at=at: x[at], rows))
                    for at in np.arange(len(rows["tokens"])).reshape(-1, at_once)
                ]
            for own in unpack(rows, np.concatenate(jax.device_get(outputs))):
                yield _finite(own)

    def _guesses(self, states: Sequence[np.ndarray], top_k: int) -> Iterator[list[Guess]]:
        for start in range(0, len(states), MASKS_AT_ONCE):
            chunk = np.stack(states[start : start + MASKS_AT_ONCE])
            with jax.set_mesh(self._mesh):
                padded = np.pad(chunk, ((0, MASKS_AT_ONCE - len(chunk)), (0, 0)))
                chances = np.asarray(_token_chances(self._task, self._params, padded))
            for own in _finite(chances[: len(chunk), : self.tokenizer.vocab_size]):
                best = np.argpartition(-own, top_k - 1)[:top_k]
                yield [Guess(self._spell(token), float(own[token])) for token in best[np.argsort(-own[best])]]


def _grouped(texts: Texts) -> list[Sequence[str]]:
    is_list = isinstance(texts, Collection) and not isinstance(texts, str)
    groups = [[each] if isinstance(each, str) else each for each in texts] if is_list else []
    if not is_list or not all(
        isinstance(group, list | tuple) and len(group) in (1, 2) and all(isinstance(x, str) for x in group)
        for group in groups
    ):
        raise UserError('Pass a list of texts or pairs, such as ["A text."] or [("One text.", "Another.")].')
    return groups


def _with_slots(rows: Rows, slots: int) -> Rows:
    def widened(name: str, value: Any) -> Any:
        if name == "source":
            return _with_slots(value, slots)
        if name not in ("example", "first", "last"):
            return value
        padding = [(0, 0), (0, slots - value.shape[1]), (0, 0)][: value.ndim]
        return np.pad(value, padding, constant_values=PADDING)

    return {name: widened(name, value) for name, value in rows.items()}


def _finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise NonFiniteError
    return values


@functools.partial(jax.jit, static_argnums=0)
def _states(task: TaskObjective, params: Params, rows: Rows) -> Array:
    return task.states(params, rows).astype(jnp.float32)


@functools.partial(jax.jit, static_argnums=0)
def _logits(task: TaskObjective, params: Params, rows: Rows) -> Array:
    return task.logits(params, _states(task, params, rows), rows)


@functools.partial(jax.jit, static_argnums=0)
def _token_chances(task: TaskObjective, params: Params, states: Array) -> Array:
    hidden, table = masked_output(task.model, params, params["heads"]["masked"], states)
    return jax.nn.softmax(jnp.matmul(table, hidden.T, precision="highest").T[:, : task.live_vocab])
