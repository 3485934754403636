"""BERT's objective: predict chosen tokens, and optionally whether a pair is true and a span from its ends."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from lmscale.errors import UserError
from lmscale.models.heads import apply_head, init_heads, masked_output, states_at, with_bias
from lmscale.models.settings import Execution, ModelSettings
from lmscale.models.transformer import Params, encode, init_params, output_table
from lmscale.objectives.base import Batch, Tally, Term, Validated, Variables
from lmscale.objectives.cross_entropy import (
    IGNORED,
    best_tokens,
    chunk_tokens,
    row_losses,
    summed_cross_entropy,
)
from lmscale.objectives.excerpts import most_in_a_row
from lmscale.objectives.masked_rows import MaskedRows
from lmscale.objectives.method import HeldOut, Method, unigram_loss
from lmscale.objectives.settings import ObjectiveSettings
from lmscale.objectives.span_boundary import OFFSET_WIDTH, OFFSETS, SpanBoundary
from lmscale.scaling.accounting import Workload, count_params, flops_per_token

Output = tuple[Array, Array]  # the chosen places' states and a table, whose product is their logits


@dataclass(frozen=True)
class MaskedLM:
    model: ModelSettings
    execution: Execution
    live_vocab: int
    mask_id: int
    pairs: bool = False
    span_boundary: bool = False

    def init(self, key: Array) -> Variables:
        keys = jax.random.split(key, 3)
        params = init_params(self.model, keys[0])
        params["heads"] = init_heads(self.model, keys[1], dict.fromkeys(["masked", *["pair"] * self.pairs]))
        if self.span_boundary:
            state = jnp.zeros(self.model.width)
            params["aides"] = {
                "span_boundary": SpanBoundary(self.model).init(keys[2], state, state, 0)["params"]
            }
        return Variables(params)

    def terms(self, variables: Variables, batch: Batch, key: Array) -> tuple[dict[str, Term], None]:
        params = variables.params
        states, _ = encode(self.model, self.execution, params, batch, key)
        terms = {
            name: self.term(output, batch) for name, output in self.outputs(params, states, batch).items()
        }
        if self.pairs:
            losses, _ = self._pair_tallies(params, states, batch)
            terms["pair"] = Term(losses.sums.sum(), losses.counts.sum())
        return terms, None

    def held_out(self, variables: Variables, batch: Batch) -> dict[str, Tally]:
        params = variables.params
        states = encode(self.model, self.execution, params, batch)[0].astype(jnp.float32)
        tallies = {}
        for name, output in self.outputs(params, states, batch).items():
            loss_name = "val_loss" if name == "masked" else f"val_{name}_loss"
            tallies[loss_name], tallies[f"val_{name}_acc"] = self.tallies(output, batch)
        if "pair_labels" in batch:
            tallies["val_pair_loss"], tallies["val_pair_acc"] = self._pair_tallies(params, states, batch)
        return tallies

    def output(self, params: Params, states: Float[Array, "rows length width"], batch: Batch) -> Output:
        """Only the chosen places pass through the head and the output layer."""
        return masked_output(
            self.model, params, params["heads"]["masked"], states_at(states, batch["places"])
        )

    def term(self, output: Output, batch: Batch) -> Term:
        loss = summed_cross_entropy(*output, batch["targets"], self.live_vocab, self._chunk)
        return Term(loss, jnp.sum(batch["targets"] != IGNORED))

    def tallies(self, output: Output, batch: Batch) -> tuple[Tally, Tally]:
        """The loss on all chosen tokens, and the accuracy on those behind a mask, which cannot be copied."""
        targets = batch["targets"]
        losses = row_losses(*output, targets, self.live_vocab, self._chunk)
        hidden = (states_at(batch["tokens"], batch["places"]) == self.mask_id) & (targets != IGNORED)
        right = hidden & (best_tokens(*output, self.live_vocab) == targets)
        return Tally(losses, (targets != IGNORED).sum(1)), Tally(right.sum(1), hidden.sum(1))

    @property
    def _chunk(self) -> int:
        return chunk_tokens(self.execution.platform, self.model.padded_vocab)

    def outputs(self, params: Params, states: Array, batch: Batch) -> dict[str, Output]:
        outputs = {"masked": self.output(params, states, batch)}
        if self.span_boundary:
            firsts, lasts = batch["span_firsts"], batch["span_lasts"]
            hidden, bias = SpanBoundary(self.model).apply(
                {"params": params["aides"]["span_boundary"]},
                *(states_at(states, firsts - 1), states_at(states, lasts + 1), batch["places"] - firsts),
            )
            outputs["boundary"] = with_bias(hidden, output_table(params), bias)  # type: ignore[arg-type]
        return outputs

    def _pair_tallies(self, params: Params, states: Array, batch: Batch) -> tuple[Tally, Tally]:
        labels = batch["pair_labels"]
        logits = apply_head(self.model, params["heads"], "pair", states_at(states, batch["pair_places"]))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))
        counts = (labels != IGNORED).sum(1)
        right = (logits.argmax(-1) == labels).sum(1)
        return Tally(jnp.where(labels != IGNORED, losses, 0).sum(1), counts), Tally(right, counts)


def require_encoder(model: ModelSettings, objective: str) -> None:
    if model.causal:
        raise UserError(f"objective.name={objective} needs an encoder: set model.causal=False.")
    if model.mup_base_width:
        raise UserError("µP is not worked out for the norm in an encoder's head: unset model.mup_base_width.")


def masked_head_params(model: ModelSettings) -> int:
    return (model.width + 2 + (model.norm == "layer")) * model.output_dim + model.vocab


def masked_flops(model: ModelSettings, length: int, rate: float) -> float:
    """A token's training FLOPs, with the head and the output layer at the chosen places alone."""
    return flops_per_token(model, length, predicted=rate) + 6 * rate * model.width * model.output_dim


def majority_share(values: np.ndarray) -> float:
    return float(np.bincount(values).max() / len(values)) if len(values) else math.nan


class MaskedTokens(Method):
    @staticmethod
    def workload(model: ModelSettings, settings: ObjectiveSettings) -> Workload:
        masking = settings.masking
        require_encoder(model, settings.name)
        masking.refuse("generator_share replaced_weight", "objective.name=replaced")
        pairs, width = masking.pairs != "none", model.width
        other, extra_weights = masked_head_params(model) + pairs * 2 * (width + 1), 0
        if masking.span_boundary:
            mixing = (2 * width + OFFSET_WIDTH) * width
            other += (
                OFFSETS * OFFSET_WIDTH
                + mixing
                + (2 + (model.norm == "layer")) * width
                + masked_head_params(model)
            )
            extra_weights = mixing + (width + model.vocab) * model.output_dim
        return Workload(
            count_params(model if pairs else replace(model, pooler=None)),  # only pairs train a pooler
            lambda length: masked_flops(model, length, masking.rate) + 6 * masking.rate * extra_weights,
            other,
            branches=len(masking.units) == 1,
            packed=pairs,
        )

    @property
    def last_stage(self) -> float:
        return self.settings.masking.stage_starts[-1]

    @cached_property
    def rows(self) -> MaskedRows:
        return MaskedRows(self.corpus, self.settings.masking, self.isolate_documents)

    @cached_property
    def masked_lm(self) -> MaskedLM:
        masking, tokenizer = self.settings.masking, self.corpus.tokenizer
        # The padding is a segment too.
        execution = replace(
            self.execution, most_segments=1 + (most_in_a_row(self.length) if self.rows.packed else 1)
        )
        return MaskedLM(
            *(self.model, execution, tokenizer.vocab_size, tokenizer.special("mask")),
            *(masking.pairs != "none", masking.span_boundary),
        )

    @property
    def objective(self) -> Validated:
        return self.masked_lm

    def train_rows(self, numbers: np.ndarray, length: int, progress: float) -> Batch:
        return self.rows.train(self.seed, numbers, length, progress)

    def held_out(self, most_tokens: int) -> HeldOut:
        """The baselines know only how often each token, or each label, is the answer in these rows."""
        rows = self.rows.held_out(self.length, most_tokens)
        chosen = rows["targets"] != IGNORED
        hidden = chosen & (np.take_along_axis(rows["tokens"], rows["places"], 1) == self.masked_lm.mask_id)
        loss, accuracy = unigram_loss(rows["targets"][chosen]), majority_share(rows["targets"][hidden])
        baselines = {"val_loss": loss, "val_masked_acc": accuracy}
        if self.masked_lm.span_boundary:
            baselines |= {"val_boundary_loss": loss, "val_boundary_acc": accuracy}
        if "pair_labels" in rows:
            labels = rows["pair_labels"][rows["pair_labels"] != IGNORED]
            baselines |= {"val_pair_loss": unigram_loss(labels), "val_pair_acc": majority_share(labels)}
        return HeldOut(rows, baselines, int(rows["text"].sum()))


METHOD = MaskedTokens
