"""Transformer-XL's objective: next-token prediction, with a memory of the rows before."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Array

from lmscale.errors import UserError
from lmscale.models.attention import Visibility
from lmscale.models.settings import ModelSettings
from lmscale.models.transformer import Params, init_params, output_table
from lmscale.objectives.base import Batch, Tally, Variables
from lmscale.objectives.causal_lm import held_out_text
from lmscale.objectives.method import HeldOut, Method
from lmscale.objectives.remembering import Memory, Prediction, Remembering
from lmscale.objectives.settings import ObjectiveSettings
from lmscale.objectives.stretches import Stretches
from lmscale.scaling.accounting import Workload, count_params, flops_per_token


@dataclass(frozen=True)
class RecurrentLM(Remembering):
    def init_params(self, key: Array) -> Params:
        return init_params(self.model, key)

    def predict(self, params: Params, batch: Batch, memory: Memory | None, key: Array | None) -> Prediction:
        visibility = Visibility(segments=batch["segments"], key_segments=self.key_segments(batch, memory))
        hidden, memory = self.run(params, batch, memory, key, visibility, kept=batch["tokens"].shape[1])
        return Prediction(hidden, output_table(params), memory)

    def held_out(self, variables: Variables, batch: Batch) -> dict[str, Tally]:
        tally = super().held_out(variables, batch)["val_loss"]
        return {
            "val_loss": tally,
            "val_bits_per_byte": Tally(tally.sums, batch["bytes"].sum(1) * math.log(2)),
        }


class SegmentRecurrence(Method):
    @staticmethod
    def workload(model: ModelSettings, settings: ObjectiveSettings) -> Workload:
        if not (slots := model.memory) or not model.causal:
            raise UserError(
                "objective.name=recurrent needs a decoder with a memory: model.causal and model.memory."
            )
        return Workload(
            count_params(model),
            lambda length: flops_per_token(model, length, remembered=slots),
            remembered=slots,
        )

    @cached_property
    def objective(self) -> RecurrentLM:
        return RecurrentLM(self.model, self.execution, self.corpus.tokenizer.vocab_size, self.batch_size)

    def train_rows(self, numbers: np.ndarray, length: int, progress: float) -> Batch:
        rows, places = self._stretches(length).train(self.seed, numbers)
        return {**self._batch(rows), **places}

    def held_out(self, most_tokens: int) -> HeldOut:
        return held_out_text(self.corpus, self._batch(self._stretches(self.length).held_out(most_tokens)))

    def _stretches(self, length: int) -> Stretches:
        return Stretches(self.corpus, self.batch_size, length, length + 1)

    def _batch(self, rows: np.ndarray) -> Batch:
        opens = (rows[..., :-1] == self.corpus.tokenizer.end_id) & self.isolate_documents
        segments = opens.cumsum(-1, dtype=np.int32)
        return {"tokens": np.maximum(rows[..., :-1], 0), "targets": rows[..., 1:], "segments": segments}


METHOD = SegmentRecurrence
