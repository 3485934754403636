"""ELECTRA: a small masked model fills the chosen places, and the model tells its samples from the original."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.special import entr
from jaxtyping import Array, Bool, Float, Int

from lmscale.models.heads import apply_head, init_heads, states_at
from lmscale.models.settings import VOCAB_MULTIPLE, ModelSettings
from lmscale.models.transformer import TOKEN_TABLES, Params, encode, init_params
from lmscale.objectives import masked_lm
from lmscale.objectives.base import Batch, Tally, Term, Variables
from lmscale.objectives.cross_entropy import IGNORED
from lmscale.objectives.masked_lm import MaskedLM, MaskedTokens, Output
from lmscale.objectives.masked_rows import HELD_OUT_SEED, draws_for
from lmscale.objectives.method import HeldOut
from lmscale.objectives.settings import ObjectiveSettings
from lmscale.scaling.accounting import Workload, count_params, flops_per_token

SHARED = (*TOKEN_TABLES, "position_embedding", "segment_embedding", "embedding_norm")


def generator_of(model: ModelSettings, share: float) -> ModelSettings:
    """As deep as the model, with that share of its heads and of its feed-forward width, and its embeddings."""
    heads = max(1, round(share * model.num_heads))
    width = heads * model.head_dim
    return replace(
        model,
        width=width,
        heads=heads,
        kv_heads=None,
        mlp_width=max(1, model.mlp_dim * width // model.width),
        embedding_width=None if width == model.embedding_dim else model.embedding_dim,
        pooler=None,
    )


def sample(output: Output, live_vocab: int, draws: Float[Array, "rows chosen"]) -> Int[Array, "rows chosen"]:
    """The token at which the running sum of chances passes each draw, found by block and then within it."""
    states, table = jax.lax.stop_gradient(output)

    def passing(odds: Array, goal: Array) -> tuple[Array, Array]:
        sums = odds.cumsum(-1)
        # Rounding may leave the goal past the last sum. A token without a chance is still never taken.
        last = jnp.where(odds > 0, jnp.arange(odds.shape[-1]), 0).max(-1)
        index = jnp.where((sums > goal[:, None]) & (odds > 0), jnp.arange(odds.shape[-1]), last[:, None]).min(
            -1
        )
        return index, goal - states_at(sums - odds, index)

    def at_one_place(inputs: tuple[Array, Array]) -> Array:
        logits = jnp.einsum("bd,vd->bv", inputs[0], table.astype(states.dtype)).astype(jnp.float32)
        odds = jax.nn.softmax(jnp.where(jnp.arange(len(table)) < live_vocab, logits, -jnp.inf))
        blocks = odds.reshape(len(odds), -1, VOCAB_MULTIPLE)
        block, rest = passing(blocks.sum(-1), inputs[1])
        return block * VOCAB_MULTIPLE + passing(states_at(blocks, block), rest)[0]

    places = draws.shape[1]
    together = max(size for size in range(1, 21) if places % size == 0)  # so that few logits exist at once
    return jax.lax.map(at_one_place, (states.swapaxes(0, 1), draws.T), batch_size=together).T


def with_samples(
    batch: Batch, samples: Int[Array, "rows chosen"]
) -> tuple[Array, Bool[Array, "rows length"]]:
    """What the discriminator reads, and its labels. A sample that equals the original is original."""
    tokens, targets = jnp.asarray(batch["tokens"]), batch["targets"]
    index = jnp.arange(len(tokens))[:, None], jnp.where(targets == IGNORED, tokens.shape[1], batch["places"])
    replaced = jnp.zeros(tokens.shape, bool).at[index].set(samples != targets, mode="drop")
    return tokens.at[index].set(samples, mode="drop"), replaced


@dataclass(frozen=True)
class ReplacedTokens:
    model: ModelSettings
    generator: MaskedLM
    weight: float

    def init(self, key: Array) -> Variables:
        keys = jax.random.split(key, 3)
        generator = {name: x for name, x in self.generator.init(keys[0]).params.items() if name not in SHARED}
        heads = init_heads(self.model, keys[1], {"replaced": None})
        return Variables(
            init_params(self.model, keys[2]) | {"heads": heads, "aides": {"generator": generator}}
        )

    def terms(self, variables: Variables, batch: Batch, key: Array) -> tuple[dict[str, Term], None]:
        first, second = jax.random.split(key)
        output = self._generate(variables.params, batch, first)
        _, _, losses = self._discriminate(variables.params, batch, output, second)
        replaced = Term(losses.sum(), batch["text"].sum(), self.weight)
        return {"masked": self.generator.term(output, batch), "replaced": replaced}, None

    def held_out(self, variables: Variables, batch: Batch) -> dict[str, Tally]:
        """The trivial predictor calls every token original. What it scores depends on the generator."""
        output = self._generate(variables.params, batch)
        logits, replaced, losses = self._discriminate(variables.params, batch, output)
        original = batch["text"] & ~replaced
        counts, originals = batch["text"].sum(1), original.sum(1)
        share = originals / jnp.maximum(counts, 1)
        chosen = states_at(logits, batch["places"])[:, :, None]
        compared = (states_at(replaced, batch["places"]))[:, :, None] & original[:, None]
        ranked = jnp.where(compared, (1 + jnp.sign(chosen - logits[:, None])) / 2, 0)
        generator_loss, generator_accuracy = self.generator.tallies(output, batch)
        return {
            "val_loss": Tally(losses.sum(1), counts),
            "val_loss/baseline": Tally((entr(share) + entr(1 - share)) * counts, counts),
            "val_replaced_acc": Tally((batch["text"] & ((logits > 0) == replaced)).sum(1), counts),
            "val_replaced_acc/baseline": Tally(originals, counts),
            "val_replaced_auc": Tally(ranked.sum((1, 2)), compared.sum((1, 2))),
            "val_generator_loss": generator_loss,
            "val_generator_acc": generator_accuracy,
        }

    def _generate(self, params: Params, batch: Batch, key: Array | None = None) -> Output:
        generator = self.generator
        own = params["aides"]["generator"] | {name: params[name] for name in SHARED if name in params}
        states, _ = encode(generator.model, generator.execution, own, batch, key)
        return generator.output(own, states.astype(jnp.float32) if key is None else states, batch)

    def _discriminate(
        self, params: Params, batch: Batch, output: Output, key: Array | None = None
    ) -> tuple[Array, Array, Array]:
        """Each token's logit, label and loss."""
        tokens, replaced = with_samples(batch, sample(output, self.generator.live_vocab, batch["draws"]))
        states, _ = encode(self.model, self.generator.execution, params, {**batch, "tokens": tokens}, key)
        logits = apply_head(self.model, params["heads"], "replaced", states)[..., 0]
        return (
            logits,
            replaced,
            jnp.where(batch["text"], optax.sigmoid_binary_cross_entropy(logits, replaced), 0),
        )


class Detection(MaskedTokens):
    watched = ("masked", "replaced")

    @staticmethod
    def workload(model: ModelSettings, settings: ObjectiveSettings) -> Workload:
        masking = settings.masking
        masked_lm.require_encoder(model, settings.name)
        masking.refuse("pairs span_boundary", "objective.name=masked")
        generator, width = generator_of(model, masking.generator_share), model.width
        own = count_params(replace(generator, embedding_norm=False)).no_embedding
        return Workload(
            count_params(replace(model, pooler=None)),
            lambda length: (
                flops_per_token(model, length, predicted=0)
                + 6 * width * (width + 1)
                + masked_lm.masked_flops(generator, length, masking.rate)
            ),
            own + masked_lm.masked_head_params(generator) + (width + 1) ** 2,
            activations=1 + generator.width / width,
            branches=len(masking.units) == 1,
        )

    @cached_property
    def objective(self) -> ReplacedTokens:
        masking = self.settings.masking
        generator = replace(self.masked_lm, model=generator_of(self.model, masking.generator_share))
        return ReplacedTokens(self.model, generator, masking.replaced_weight)

    def train_rows(self, numbers: np.ndarray, length: int, progress: float) -> Batch:
        return _with_draws(super().train_rows(numbers, length, progress), self.seed, numbers)

    def held_out(self, most_tokens: int) -> HeldOut:
        rows, masked, tokens = super().held_out(most_tokens)
        baselines = {"val_loss": math.nan, "val_replaced_acc": math.nan, "val_replaced_auc": 0.5}
        baselines |= {"val_generator_loss": masked["val_loss"], "val_generator_acc": masked["val_masked_acc"]}
        return HeldOut(_with_draws(rows, HELD_OUT_SEED, np.arange(len(rows["tokens"]))), baselines, tokens)


def _with_draws(rows: Batch, seed: int, numbers: np.ndarray) -> Batch:
    """The samples' randomness comes with the rows, so it does not depend on how they are cut into passes."""
    return {**rows, "draws": draws_for(seed, numbers)("samples", rows["places"].shape[1]).astype(np.float32)}


METHOD = Detection
