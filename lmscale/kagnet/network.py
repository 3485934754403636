"""KagNet's network (Lin et al., 2019): GCN, path LSTM and hierarchical attention."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from jaxtyping import Array

from lmscale.kagnet.paths import EDGES, NONE
from lmscale.kagnet.schemas import blank
from lmscale.kagnet.settings import GraphSettings, NetworkSettings
from lmscale.objectives.base import Batch, Term, Variables


class Network(nn.Module):
    """Reads "statement" and, with a `graph`, a schema and its nodes' "vectors". Leading axes are free."""

    settings: NetworkSettings
    graph: GraphSettings | None
    relations: int

    @nn.compact
    def __call__(self, inputs: Batch, training: bool = False) -> tuple[Array, Array | None]:
        """Each statement's score, and the share of the attention that each of its paths gets."""
        width, drop = self.settings.width, nn.Dropout(self.settings.dropout, deterministic=not training)
        summary = statement = nn.relu(nn.Dense(width, name="statement")(drop(inputs["statement"])))
        attention = None
        if graph := self.graph:
            # One-hot products, since the gradient of a gather is a slow scatter. NONE selects nothing.
            visits = jax.nn.one_hot(inputs["steps"], graph.nodes)
            concepts = self._convolve(
                drop(inputs["vectors"] * graph.concept_width**0.5), visits, inputs["links"]
            )
            paths = self._read_paths(
                jnp.einsum("...psn,...nd->...psd", visits, concepts), inputs["relations"]
            )
            pooled, attention = self._attend(graph, statement, concepts, paths, inputs)
            summary = jnp.concatenate([statement, pooled], -1)
        hidden = nn.relu(nn.Dense(width, name="hidden")(drop(summary)))
        return nn.Dense(1, name="score")(hidden)[..., 0], attention

    def _convolve(self, x: Array, visits: Array, links: Array) -> Array:
        """Over the edges without their labels and directions."""
        edges = jnp.einsum("...psm,...psn->...mn", visits[..., :-1, :], visits[..., 1:, :])
        edges = edges.at[..., : links.shape[-1], : links.shape[-1]].add(links)
        edges = jnp.minimum(edges + edges.mT, 1)
        means = edges / jnp.maximum(edges.sum(-1, keepdims=True), 1)
        for layer, width in enumerate(self.settings.gcn_widths):
            x = nn.relu(nn.Dense(width, name=f"gcn_{layer}")(jnp.concatenate([x, means @ x], -1)))
        return x

    def _read_paths(self, concepts: Array, relations: Array) -> Array:
        """The last states of both directions over each path's (head, relation, tail) triples."""
        table = nn.Embed(
            2 * self.relations, concepts.shape[-1], embedding_init=nn.initializers.normal(1), name="relations"
        )
        labels = table(jnp.maximum(relations, 0))
        triples = jnp.concatenate([concepts[..., :-1, :], labels, concepts[..., 1:, :]], -1)
        finals, width = [], self.settings.lstm_width
        for name, order in ("forward", range(EDGES)), ("backward", range(EDGES)[::-1]):
            # Written out, so that all edges share one product. Flax's cell also takes far longer to compile.
            read = jnp.unstack(nn.Dense(4 * width, name=name)(triples), axis=-2)
            recurrent = nn.Dense(4 * width, use_bias=False, name=f"{name}_state")
            cell = state = jnp.zeros((*relations.shape[:-1], width))
            for edge in order:
                gates = read[edge] if edge == order[0] else read[edge] + recurrent(state)
                write, keep, show, content = jnp.split(gates, 4, -1)
                real = relations[..., edge, None] != NONE
                cell = jnp.where(real, nn.sigmoid(keep) * cell + nn.sigmoid(write) * jnp.tanh(content), cell)
                state = jnp.where(real, nn.sigmoid(show) * jnp.tanh(cell), state)
            finals.append(state)
        return jnp.concatenate(finals, -1)

    def _attend(
        self, graph: GraphSettings, statement: Array, concepts: Array, paths: Array, inputs: Batch
    ) -> tuple[Array, Array]:
        """Over the paths of each pair of concepts, and then over the pairs."""
        width, split, axes = self.settings.width, graph.question_concepts, statement.shape[:-1]
        pairs = (
            nn.Dense(width, name="pair_statement")(statement)[..., None, None, :]
            + nn.Dense(width, use_bias=False, name="pair_question")(concepts[..., :split, None, :])
            + nn.Dense(width, use_bias=False, name="pair_answer")(
                concepts[..., None, split : graph.matched, :]
            )
        )
        pairs = nn.Dense(width, name="pair")(nn.relu(pairs)).reshape(*axes, -1, width)
        present = inputs["nodes"] != NONE
        real = (present[..., :split, None] & present[..., None, split : graph.matched]).reshape(*axes, -1)
        belongs = inputs["pairs"][..., None, :] == jnp.arange(real.shape[-1])[:, None]
        keys = nn.Dense(width, use_bias=False, name="path_attention")(paths)
        by_path = _softmax(pairs @ keys.mT / width**0.5, belongs)
        query = nn.Dense(width, use_bias=False, name="pair_attention")(statement)
        by_pair = _softmax((pairs * query[..., None, :]).sum(-1) / width**0.5, real)[..., None]
        attention = (by_pair * by_path).sum(-2)
        return jnp.concatenate(
            [(attention[..., None] * paths).sum(-2), (by_pair * pairs).sum(-2)], -1
        ), attention


def _softmax(scores: Array, allowed: Array) -> Array:
    """All zeros where nothing is allowed."""
    return jax.nn.softmax(jnp.where(allowed, scores, -1e30)) * allowed


@dataclass(frozen=True)
class KagNet:
    """A row is a question: the network's inputs for each candidate, which "candidates" it has, and its "label"."""

    settings: NetworkSettings
    graph: GraphSettings | None
    relations: int
    encoder_width: int

    @property
    def network(self) -> Network:
        return Network(self.settings, self.graph, self.relations)

    def init(self, key: Array) -> Variables:
        inputs: dict[str, Any] = {"statement": jnp.zeros(self.encoder_width)}
        if self.graph:
            inputs |= blank(self.graph) | {"vectors": jnp.zeros((self.graph.nodes, self.graph.concept_width))}
        return Variables(self.network.init(key, inputs)["params"])

    def answer(self, variables: Variables, batch: Batch, key: Array | None = None) -> dict[str, Any]:
        """`key` turns dropout on. A row without candidates has no loss."""
        rngs = None if key is None else {"dropout": key}
        scores, attention = self.network.apply(
            {"params": variables.params}, batch, key is not None, rngs=rngs
        )
        logits = jnp.where(batch["candidates"], scores, -1e30)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
        return {"logits": logits, "attention": attention, "losses": losses * batch["candidates"][:, 0]}

    def terms(self, variables: Variables, batch: Batch, key: Array) -> tuple[dict[str, Term], None]:
        losses = self.answer(variables, batch, key)["losses"]
        return {"choice": Term(losses.sum(), batch["candidates"][:, 0].sum())}, None

    def flops_per_candidate(self, params: Any) -> float:
        """Of training, in the products with weights: each matrix times how often a statement uses it."""
        uses = {"relations": 0}
        if graph := self.graph:
            uses |= dict.fromkeys(("forward", "backward"), EDGES * graph.paths)
            uses |= dict.fromkeys(("forward_state", "backward_state"), (EDGES - 1) * graph.paths)
            uses["path_attention"] = graph.paths
            uses |= {name: graph.nodes for name in params if name.startswith("gcn_")}
            uses |= {"pair_question": graph.question_concepts, "pair_answer": graph.answer_concepts}
            uses["pair"] = graph.question_concepts * graph.answer_concepts
        return 6.0 * sum(uses.get(path[0].key, 1) * x.size for path, x in jax.tree.leaves_with_path(params))
