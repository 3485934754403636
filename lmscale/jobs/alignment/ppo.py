"""PPO: rounds of sampling answers, rewarding them, and a few steps towards the better ones."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from etils import epath

from lmscale import files
from lmscale.alignment import recipes
from lmscale.alignment.advantages import estimate_advantages, token_rewards, whiten
from lmscale.alignment.ppo import Proximal
from lmscale.alignment.rewards import find_reward
from lmscale.alignment.sampling import Samples, sampling_keys
from lmscale.alignment.splits import Item, load_split, trained_topics
from lmscale.data.corpus import PADDING
from lmscale.data.order import shuffled
from lmscale.errors import UserError
from lmscale.finetuning.packing import length_unit
from lmscale.jobs.alignment.courses import PolicyStage, mean_score
from lmscale.jobs.alignment.ppo_settings import Settings
from lmscale.jobs.alignment.stage_job import stage_job
from lmscale.jobs.configuring.request import Request
from lmscale.jobs.inputs import shared_corpus
from lmscale.jobs.running.course import Snapshot
from lmscale.jobs.running.training import run_sweep
from lmscale.objectives.base import Batch
from lmscale.objectives.cross_entropy import IGNORED
from lmscale.parallel.mesh import Machine
from lmscale.results import Curve, Score
from lmscale.training.logbook import Line
from lmscale.training.loop import Spent
from lmscale.training.plan import make_plan

PROMPT_STREAM, EPISODE_STREAM = 0, 1
# Sampling an answer, and scoring it under the policy and under the reference.
ROLLOUT_PASSES = 3
# Validations along the way may sample this many answers for each one that is trained on.
VALIDATION_SHARE = 0.25


class Reinforcement(PolicyStage):
    name, kind, needs_reference = "ppo", "prompts", True
    curves = (
        Curve("kl", "reward", "KL from the starting policy (nats an answer)", "Reward"),
        Curve("val_kl", "val_reward", "Held-out KL (nats an answer)", "Held-out reward"),
        Curve("val_kl", "task_score", "Held-out KL (nats an answer)", "True task score"),
    )
    settings: Settings
    objective: Proximal

    def lay_out(self, settings: Settings, machine: Machine) -> None:
        if not settings.files.reward:
            raise UserError(
                "Name the reward: --config.files.reward= a run of reward.py, a classifier or FILE.py:NAME."
            )
        model, train = settings.model, settings.train
        max_tokens = settings.sample.tokens_in(model.context)
        seen = self.start.seen | trained_topics(epath.Path(settings.files.reward).expanduser())
        self.split = load_split(settings.data, self.kind, self.start.framing(max_tokens), seen)
        longest = max(len(ids) for _, ids in (*self.split.training, *self.split.held_out)) + max_tokens - 1
        unit = length_unit(machine.platform, elsewhere=4)
        length = min(math.ceil(longest / unit) * unit, model.context)
        if not (train.steps or train.tokens or train.flops):
            rounds = math.ceil((settings.episodes or recipes.PAPER_LENGTH[self.name]) / settings.rollouts)
            train = replace(train, steps=rounds * settings.steps_per_round)
        mixed = bool(settings.data.pretraining.source)
        workload = self.start.workload(
            True, ROLLOUT_PASSES / settings.passes + 3 * mixed, max_tokens / length
        )
        self.plan = make_plan(
            *(model, replace(train, length=length), settings.optimizer.name, settings.mesh, machine),
            replace(workload, activations=1 + mixed),
        )

    def prepare(self, workdir: epath.Path) -> None:
        super().prepare(workdir)
        settings, length = self.settings, self.plan.schedule.length
        self.refresh_every = settings.steps_per_round
        self.reward = find_reward(str(settings.files.reward), settings.reward_label)
        self.corpus = None
        if settings.data.pretraining.source:
            self.corpus = shared_corpus(settings.data.pretraining, workdir, self.tokenizer)
            self.corpus.check_fits(length, self.plan.model.vocab)
        mixed = self.corpus and self.corpus.fingerprint
        self.fingerprint = files.fingerprint([self.fingerprint, self.reward.fingerprint, mixed])
        self.objective = Proximal(
            # The decoder draws only ids that the tokenizer has, so those are the policy's choices.
            replace(self.policy, vocab=self.tokenizer.vocab_size),
            *(settings.rollouts, length, self.max_tokens, settings.sample.temperature),
            *(settings.clip, settings.value_weight, settings.pretraining_weight if mixed else 0),
        )

    def refresh(self, snapshot: Snapshot) -> dict[str, np.ndarray]:
        settings, prompts = self.settings, self.split.training
        done = snapshot.step // settings.steps_per_round
        numbers = done * settings.rollouts + np.arange(settings.rollouts)
        chosen = [prompts[index] for index in shuffled(numbers, len(prompts), settings.seed, PROMPT_STREAM)]
        samples = self.answer(self.model_at(snapshot), chosen, sampling_keys(settings.seed, numbers))
        scores = self.reward(samples.prompts, samples.answers, snapshot.mesh)["reward"]
        rows, assessed = self._assess(self.objective, samples, snapshot)
        real, log_ratios = rows["targets"] != IGNORED, assessed["logprobs"] - assessed["reference"]
        rewards = token_rewards(scores, settings.kl_weight * log_ratios, real)
        advantages = estimate_advantages(
            rewards, assessed["values"], real, settings.discount, settings.gae_lambda
        )
        numeric = {
            "logprobs": assessed["logprobs"],
            "advantages": whiten(advantages, real),
            "returns": advantages + assessed["values"],
            "reward": scores,
            "kl": log_ratios.sum(1),
        }
        return rows | {name: values.astype(np.float32) for name, values in numeric.items()}

    def rows(self, step: int, numbers: np.ndarray) -> Batch:
        """Each pass over a round's episodes is a run of that many numbers, and so a permutation of its own."""
        seed, real, numbers = self.settings.seed, numbers != PADDING, np.maximum(numbers, 0)
        episodes = shuffled(numbers, self.settings.rollouts, seed, EPISODE_STREAM)
        batch: dict[str, Any] = {"episode": np.where(real, episodes, PADDING).astype(np.int32)}
        if self.corpus:
            text = np.where(
                real[:, None], self.corpus.train_rows(seed, self.plan.schedule.length, numbers), PADDING
            )
            batch["pretraining"] = self.objective.language_model.make_batch(text)
        return batch

    def spent(self, step: int) -> Spent:
        return super().spent(step)._replace(epochs=self._episodes_after(step) / len(self.split.training))

    @property
    def validate_every(self) -> int:
        steps = self.plan.schedule.steps
        affordable = int(VALIDATION_SHARE * self._episodes_after(steps) / len(self.scored_prompts))
        return max(super().validate_every, math.ceil(steps / max(affordable, 1)))

    @property
    def scored_prompts(self) -> Sequence[Item]:
        return self.held_out_prompts

    def measure(self, samples: Samples, snapshot: Snapshot) -> dict[str, np.ndarray]:
        rewarded = self.reward(samples.prompts, samples.answers, snapshot.mesh)
        lengths = np.array([len(ids) for ids in samples.answer_ids])
        own = {"val_reward": rewarded.pop("reward"), "answer_tokens": lengths}
        return super().measure(samples, snapshot) | rewarded | own

    def validate(self, snapshot: Snapshot) -> list[Score]:
        scores = self.sampled_scores(snapshot)
        assert self._latest
        _, assessed = self._assess(self.objective.exact, self._latest, snapshot)
        divergence = mean_score("val_kl", (assessed["logprobs"] - assessed["reference"]).sum(1))
        return [replace(s, primary=s.metric != "answer_tokens") for s in (*scores, divergence)]

    def require_healthy(self, lines: Sequence[Line]) -> None:
        """The loss is relative to each round's own answers, so its level says nothing."""

    def _assess(
        self, objective: Proximal, samples: Samples, snapshot: Snapshot
    ) -> tuple[dict[str, Any], Any]:
        rows = objective.rows(samples.prompt_ids, samples.answer_ids)
        _, per_call = self.plan.layout(self.settings.train.batch_size)
        return rows, snapshot.over_rows(Proximal.assess, objective, rows, per_call)

    def _episodes_after(self, step: int) -> int:
        return math.ceil(step / self.settings.steps_per_round) * self.settings.rollouts


JOB = stage_job(Reinforcement, "ppo", Settings)


def run(request: Request) -> int:
    return run_sweep(JOB, request)
