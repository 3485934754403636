"""The model that a stage of alignment starts from."""

import dataclasses
from dataclasses import dataclass, replace

import jax
import numpy as np

from lmscale.alignment.examples import Framing
from lmscale.alignment.policy import Policy
from lmscale.alignment.splits import trained_topics
from lmscale.data.tokenizer import ByteTokenizer, Tokenizer
from lmscale.errors import UserError
from lmscale.jobs.alignment.settings import AlignmentSettings, PolicySettings
from lmscale.jobs.running.base_model import Base, find_base
from lmscale.models.parts import fold_lora, split
from lmscale.models.settings import Execution, ModelSettings
from lmscale.objectives.base import Variables
from lmscale.scaling.accounting import Workload, count_params, flops_per_token

_MAY_CHANGE = ("dropout", "attention_dropout", "lora_rank", "lora_scale")
_BYTES = ByteTokenizer()


@dataclass(frozen=True)
class Start:
    """How a run's model relates to its base."""

    base: Base | None
    model: ModelSettings
    start_token: bool

    @classmethod
    def of(cls, settings: AlignmentSettings) -> "Start":
        model, asked = settings.model, settings.start_token
        if isinstance(settings, PolicySettings) and settings.eval.start_token:
            if asked is False:
                raise UserError("eval.start_token follows start_token here: set only that.")
            asked = True
        if not model.causal or model.encoder_layers:
            raise UserError(f"Alignment needs a decoder, such as GPT-2, which {settings.base} is not.")
        if settings.base is None:
            if model.lora_rank or model.lora_scale != ModelSettings.lora_scale:
                raise UserError("LoRA adapts a trained model. Name one, as in sft.py:MODEL.")
            return cls(None, model, asked is not False)
        base = find_base(settings.base)
        if isinstance(settings, PolicySettings):
            base.source.require_language_model()
        continues_lora = base.model.lora_rank and model.lora_rank
        for name, value in dataclasses.asdict(base.model).items():
            is_free = name in _MAY_CHANGE and not (continues_lora and name.startswith("lora"))
            if getattr(model, name) != value and not is_free:
                raise UserError(
                    f"model.{name} is {value} in {settings.base} and cannot change: leave it out."
                )
        if model.lora_scale != base.model.lora_scale and not model.lora_rank:
            raise UserError("model.lora_scale needs model.lora_rank.")
        return cls(base, model, base.source.uses_start_token(asked))

    @property
    def tokenizer(self) -> Tokenizer:
        return self.base.tokenizer if self.base else _BYTES

    @property
    def seen(self) -> frozenset[str]:
        return trained_topics(self.base.source.run_folder if self.base else None)

    @property
    def live_vocab(self) -> int:
        return self.base.weights.live_vocab if self.base else self.tokenizer.vocab_size

    def framing(self, reserved: int = 0) -> Framing:
        return Framing(
            self.tokenizer,
            self.start_token,
            self.model.context - reserved,
            self.model.positions != "relative",
        )

    def policy(self, execution: Execution, needs_reference: bool) -> Policy:
        """A base that has LoRA is its own reference with that LoRA, of which the run trains a copy."""
        if needs_reference and not self.base:
            raise UserError(
                "This stage improves a trained model. Name one, as in ppo.py:MODEL or dpo.py:MODEL."
            )
        frozen = self.model if needs_reference else None
        if self.base and self.model.lora_rank:
            frozen = replace(self.model, lora_rank=self.base.model.lora_rank)
        return Policy(self.model, execution, self.live_vocab, execution.precision, frozen)

    def values(self, policy: Policy) -> Variables | None:
        if not self.base:
            return None
        body = self.base.weights.params
        if self.base.model.lora_rank and not self.model.lora_rank:
            body = jax.tree.map(np.asarray, fold_lora(self.base.model, body))
        return Variables(
            split(body, "lora")[0] if self.model.lora_rank else body, body if policy.frozen else None
        )

    def workload(self, needs_reference: bool, forward_passes: float = 0, predicted: float = 1) -> Workload:
        """Training a token counts as three passes, or two under LoRA. `forward_passes` come on top."""
        model, params = self.model, count_params(self.model)
        plain = count_params(replace(model, lora_rank=None)).total
        passes = (2 if model.lora_rank else 3) + forward_passes
        return Workload(
            params,
            lambda length: passes / 3 * flops_per_token(model, length, predicted=predicted),
            frozen_params=plain if needs_reference or model.lora_rank else 0,
            trained_share=1 - plain / params.total if model.lora_rank else 1,
            branches=False,
        )
