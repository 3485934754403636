"""What PPO maximises: a reward run, a classifier's belief in a label, or a Python function. All read text."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from lmscale import results
from lmscale.alignment.examples import Framing
from lmscale.alignment.functions import ScoringFunction, find_function, names_function
from lmscale.alignment.policy import Decoder
from lmscale.alignment.preferences import rewards_at
from lmscale.data.cells import fold
from lmscale.encoder import Encoder
from lmscale.errors import UserError
from lmscale.evaluation.network import padded, power_of_two
from lmscale.loading import Source, find_model
from lmscale.models.settings import Execution
from lmscale.objectives.base import Batch, Variables
from lmscale.parallel import hosts
from lmscale.parallel.sharding import RULES
from lmscale.training.batches import Feeder, over_rows
from lmscale.training.checkpoints import checksum
from lmscale.training.plan import MOST_TOKENS

SHIFT = "reward_shift"  # the score of a reward run that is added to its head's output


class Reward(Protocol):
    @property
    def fingerprint(self) -> Any: ...

    def __call__(self, prompts: Sequence[str], answers: Sequence[str], mesh: Mesh) -> dict[str, np.ndarray]:
        """Each answer's "reward", and anything else that is worth reporting."""


def find_reward(name: str, label: str | None = None) -> Reward:
    if names_function(name):
        reward: Reward = FunctionReward(find_function(name))
    elif (source := find_model(name)).job == "reward":
        reward = LearnedReward(source)
    else:
        return ClassifierReward(source, label)
    if label is not None:
        raise UserError(f"reward_label is for a classifier, which {name} is not. Leave it out.")
    return reward


@dataclass(frozen=True)
class FunctionReward:
    function: ScoringFunction

    @property
    def fingerprint(self) -> str:
        return self.function.fingerprint

    def __call__(self, prompts: Sequence[str], answers: Sequence[str], mesh: Mesh) -> dict[str, np.ndarray]:
        return {"reward": self.function(prompts, answers)}


class ClassifierReward:
    """For the prompt and the answer together: the label's probability, or a lone output as it is.

    A probability is bounded, so it pays nothing for going to extremes.
    """

    def __init__(self, source: Source, label: str | None) -> None:
        weights = source.read_weights(None)
        if "classes" not in weights.heads:
            raise UserError(
                f"{source.origin} is neither a run of reward.py nor a classifier, so it gives no reward."
            )
        labels = weights.labels
        if label is None:
            matches = list(labels)
        else:
            matches = (
                [label] if label in labels else [known for known in labels if fold(known) == fold(label)]
            )
        if len(matches) != 1:
            raise UserError(
                f"Say which label of {source.origin} to reward: reward_label is one of {', '.join(labels)}."
            )
        self.source, self.label = source, matches[0]
        self.fingerprint = [checksum(weights.params), checksum(weights.heads), self.label]

    @functools.cached_property
    def _classifier(self) -> Encoder:
        return self.source.load_encoder()

    def __call__(self, prompts: Sequence[str], answers: Sequence[str], mesh: Mesh) -> dict[str, np.ndarray]:
        texts = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
        beliefs = self._classifier.classify(texts, truncate="start")
        rewards = np.array([belief[self.label] for belief in beliefs])
        if len(beliefs[0]) == 1:
            return {"reward": rewards}
        return {"reward": rewards, "label_share": rewards == [max(belief.values()) for belief in beliefs]}


class LearnedReward:
    def __init__(self, source: Source) -> None:
        assert source.run_folder
        summary = results.read_summary(source.run_folder)
        shifts = [score.value for score in (summary.scores if summary else ()) if score.metric == SHIFT]
        if not shifts:
            raise UserError(f"The reward run {source.origin} has not finished. Repeat its command first.")
        start_token = results.read_versioned(source.run_folder / "config.json")["settings"]["start_token"]
        self.source, self.shift = source, shifts[0]
        self._framing = Framing(source.tokenizer, start_token, source.model.context)
        self._placed: dict[Mesh, tuple[Decoder, Variables]] = {}

    @functools.cached_property
    def fingerprint(self) -> list[Any]:
        weights = self.source.read_weights(None)
        return [checksum(weights.params), checksum(weights.heads), self.shift]

    def __call__(self, prompts: Sequence[str], answers: Sequence[str], mesh: Mesh) -> dict[str, np.ndarray]:
        if mesh not in self._placed:
            weights = self.source.read_weights(mesh)
            execution = Execution(mesh.devices.flat[0].platform, weights.precision)
            decoder = Decoder(weights.model, execution, weights.live_vocab, "float32")
            self._placed[mesh] = decoder, Variables(weights.params | {"heads": weights.heads})
        pairs = list(zip(prompts, answers, strict=True))
        return {"reward": head_outputs(*self._placed[mesh], self._framing, pairs, mesh) + self.shift}


def head_outputs(
    decoder: Decoder, variables: Variables, framing: Framing, pairs: Sequence[tuple[str, str]], mesh: Mesh
) -> np.ndarray:
    """A reward model's, unshifted, for prompts and answers. A text that is too long loses its start."""
    texts = [
        (framing.opening(prompt) + answer + framing.end)[-framing.room :]
        for prompt, answer in framing.exchanges(pairs)
    ]
    length = min(power_of_two(max(32, *map(len, texts))), framing.room)
    rows = {"tokens": padded(texts, length), "last": np.array([len(text) - 1 for text in texts], np.int32)}
    sharding = NamedSharding(mesh, PartitionSpec(None, RULES["batch"]))
    feeder = Feeder(lambda numbers: {name: x[numbers] for name, x in rows.items()}, sharding)
    shards = mesh.size // mesh.shape["tensor"]
    per_shard = min(MOST_TOKENS[decoder.execution.platform] // 4 // length or 1, power_of_two(len(texts)))
    with jax.set_mesh(mesh):
        between = functools.partial(hosts.doing, "scoring answers")
        return over_rows(_read_head, decoder, variables, feeder, len(texts), per_shard * shards, between)


def _read_head(decoder: Decoder, variables: Variables, rows: Batch) -> jax.Array:
    return rewards_at(decoder, variables.params, rows, rows["last"])
