"""What can be set about PPO."""

from dataclasses import dataclass, field, replace
from typing import Annotated

from lmscale.alignment.settings import RecordSettings
from lmscale.data.settings import DataSettings
from lmscale.errors import UserError, require_positive
from lmscale.jobs.alignment.settings import PolicyFiles, PolicySettings
from lmscale.results import BUDGETS


@dataclass(frozen=True)
class Files(PolicyFiles):
    reward: Annotated[
        str | None, "A run of reward.py, a classifier's MODEL, or a function as FILE.py:NAME."
    ] = None


@dataclass(frozen=True)
class PromptSettings(RecordSettings):
    pretraining: DataSettings = field(default_factory=DataSettings)


@dataclass(frozen=True)
class Settings(PolicySettings):
    LENGTHS = ("episodes", *BUDGETS)

    episodes: Annotated[int | None, "Answers to sample in all; 256,000, unless `train` gives a length."] = (
        None
    )
    rollouts: Annotated[int, "Answers sampled in a round; a multiple of train.batch_size."] = 512
    passes: Annotated[int, "Times that a round's answers are trained on."] = 1
    reward_label: Annotated[str | None, "The label to reward, if files.reward is a classifier."] = None
    kl_weight: Annotated[float, "Reward lost for each nat that a token has over the starting policy."] = 0.02
    clip: Annotated[float, "How far from 1 a token's probability ratio may usefully move in a round."] = 0.2
    discount: Annotated[float, "Of later rewards, for each token."] = 1.0
    gae_lambda: Annotated[float, "1 estimates advantages from rewards alone, 0 from the next value."] = 0.95
    value_weight: Annotated[float, "Of the value head's loss."] = 0.1
    pretraining_weight: Annotated[
        float, "Of the next-token loss on data.pretraining.source, if that is set."
    ] = 1.0
    files: Files = field(default_factory=Files)
    data: PromptSettings = field(default_factory=PromptSettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("config", self, "rollouts passes clip pretraining_weight")
        if min(self.kl_weight, self.value_weight) < 0:
            raise UserError("kl_weight and value_weight cannot be negative.")
        if not (0 <= self.discount <= 1 and 0 <= self.gae_lambda <= 1):
            raise UserError("discount and gae_lambda must be from 0 to 1.")
        if self.rollouts % self.train.batch_size:
            raise UserError(
                f"rollouts ({self.rollouts}) must be a multiple of train.batch_size ({self.train.batch_size})."
            )
        if self.sample.temperature < 1e-3:
            raise UserError("PPO learns from varied answers, so sample.temperature must be at least 0.001.")
        if self.train.isolate_documents:
            raise UserError("train.isolate_documents is for pre-training on a corpus: leave it out.")
        text, usual = self.data.pretraining, DataSettings()
        if not text.source and (text != usual or self.pretraining_weight != Settings.pretraining_weight):
            raise UserError("The pre-training mix needs its text: set data.pretraining.source.")
        if text != replace(text, tokenizer=usual.tokenizer, vocab_size=usual.vocab_size):
            raise UserError("The pre-training mix is read with the model's own tokenizer: set none.")

    @property
    def steps_per_round(self) -> int:
        return self.passes * self.rollouts // self.train.batch_size
