"""Relative positions, memory and the query stream, against transformers' XLNet and against plain attention."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import linen as nn

from lmscale.data.tokenizer import ByteTokenizer
from lmscale.evaluation.model import Model
from lmscale.models.settings import Execution, ModelSettings
from lmscale.models.transformer import abstract_params, encode, logits
from lmscale.models.weights import Weights
from lmscale.objectives.permuted_lm import PermutedLM
from lmscale.objectives.remembering import Memory
from lmscale.scaling.accounting import count_params, flops_per_token
from tests.trainers import random_rows

XLNET = ModelSettings(
    **{
        "layers": 2,
        "width": 32,
        "heads": 4,
        "context": 16,
        "vocab_size": 128,
        "causal": False,
        "post_norm": True,
    },
    **{"activation": "gelu", "positions": "relative", "memory": 12, "segment_types": 2},
)
OBJECTIVE = PermutedLM(XLNET, Execution(), 128, lanes=2)
RANDOM = np.random.default_rng(0)
PLACES = np.array([[3, 15, 4, 9], [12, 1, 8, 7]])
BATCH = {
    "tokens": random_rows(2, 15),
    "types": np.tile(np.repeat([0, 1, 2], [10, 5, 1]), (2, 1)),
    "segments": np.zeros((2, 16), int),
    "places": PLACES,
    "ranks": (np.eye(16, dtype=int)[PLACES] * np.arange(1, 5)[:, None]).sum(1),
}
MEMORY = Memory(RANDOM.normal(size=(2, 2, 12, 32)).astype(np.float32), np.ones((2, 12), bool))


def drawn(boxed):
    """Large enough for every term of a score to matter."""
    random = np.random.default_rng(1)
    return jax.tree.map_with_path(
        lambda path, x: random.normal(path[-1].key == "scale", 0.3, x.shape).astype(np.float32),
        nn.unbox(boxed),
    )


PARAMS = jax.device_put(drawn(jax.eval_shape(OBJECTIVE.init_params, jax.random.key(0))))


@jax.jit
def predicted(batch):
    hidden, table, memory = OBJECTIVE.predict(PARAMS, batch, MEMORY, None)
    return hidden @ table.T, memory


@pytest.fixture(scope="module")
def peer():
    torch = pytest.importorskip("torch", reason="compares with transformers")
    transformers = pytest.importorskip("transformers", reason="compares with transformers")
    config = transformers.XLNetConfig(
        vocab_size=128,
        d_model=32,
        n_layer=2,
        n_head=4,
        d_inner=128,
        mem_len=12,
        reuse_len=8,
        layer_norm_eps=1e-5,
    )
    embedding, aides = jax.device_get((PARAMS["embedding"], PARAMS["aides"]))
    state = {"lm_loss.weight": embedding, "lm_loss.bias": aides["output_bias"]}
    body = {"word_embedding.weight": embedding, "mask_emb": aides["query_start"][None, None]}
    for index in range(2):
        own = jax.tree.map(lambda x, index=index: np.asarray(x)[index], PARAMS["layers"])
        attention, relative = own["attention"], own["attention"]["relative"]
        kernels = {
            "q": attention["query"],
            "k": attention["key"],
            "v": attention["value"],
            "r": relative["position"],
        }
        layer = {f"rel_attn.{name}": x["kernel"].reshape(32, 4, 8) for name, x in kernels.items()}
        layer["rel_attn.o"] = attention["out"]["kernel"].T.reshape(32, 4, 8)
        layer["rel_attn.seg_embed"] = relative["segments"]
        for theirs, ours in {"w": "content", "r": "position", "s": "segment"}.items():
            layer[f"rel_attn.r_{theirs}_bias"] = relative[f"{ours}_bias"]
        for theirs, norm in {"rel_attn": own["attention_norm"], "ff": own["mlp_norm"]}.items():
            layer |= {f"{theirs}.layer_norm.weight": norm["scale"], f"{theirs}.layer_norm.bias": norm["bias"]}
        for theirs, dense in {"layer_1": own["mlp"]["up"], "layer_2": own["mlp"]["down"]}.items():
            layer |= {f"ff.{theirs}.weight": dense["kernel"].T, f"ff.{theirs}.bias": dense["bias"]}
        body |= {f"layer.{index}.{name}": x for name, x in layer.items()}
    state |= {f"transformer.{name}": x for name, x in body.items()}
    model = transformers.XLNetLMHeadModel(config).eval().requires_grad_(False)
    model.load_state_dict({name: torch.tensor(x) for name, x in state.items()})
    return model, torch.tensor


def test_the_query_stream_and_the_memory_agree_with_transformers(peer):
    model, tensor = peer
    ranks = BATCH["ranks"]
    hidden = (ranks[:, None] >= ranks[..., None]) & (ranks[:, None] > 0)
    theirs = model(
        tensor(BATCH["tokens"]).long(),
        token_type_ids=tensor(BATCH["types"]),
        mems=list(tensor(MEMORY.states).permute(1, 2, 0, 3)),
        perm_mask=tensor(hidden).float(),
        target_mapping=tensor(np.eye(16)[PLACES]).float(),
    )
    scores, memory = predicted(BATCH)
    np.testing.assert_allclose(scores, theirs.logits, atol=1e-4)
    np.testing.assert_allclose(memory.states, np.stack(theirs.mems).transpose(2, 0, 1, 3), atol=1e-4)


def test_packed_rows_are_encoded_as_transformers_encodes_each_text(peer):
    model, tensor = peer
    rows = {
        "tokens": BATCH["tokens"],
        "types": BATCH["types"],
        "segments": np.tile(np.arange(16) >= 6, (2, 1)),
    }
    ours = jax.jit(lambda: encode(XLNET, Execution(scan=True), PARAMS, rows)[0])()
    for text in (np.s_[:, :6], np.s_[:, 6:]):
        theirs = model.transformer(
            tensor(rows["tokens"][text]).long(), token_type_ids=tensor(rows["types"][text])
        )
        np.testing.assert_allclose(ours[text], theirs.last_hidden_state, atol=1e-4)


def test_a_target_is_seen_only_by_later_targets():
    before = predicted(BATCH)[0]
    for turn in range(4):
        after = predicted(BATCH | {"tokens": BATCH["tokens"] + (BATCH["ranks"] == turn + 1)})[0]
        changed = np.abs(after - before).max(-1) > 0
        assert changed.tolist() == [[later > turn for later in range(4)]] * 2


def test_the_memory_knows_nothing_of_the_half_that_the_next_row_reads():
    late = np.arange(16) >= 8
    batch = BATCH | {"ranks": BATCH["ranks"] + 16 * late}
    before, after = (predicted(batch | {"tokens": BATCH["tokens"] + late * change})[1] for change in (0, 1))
    assert np.array_equal(before.states, after.states)


def test_scores_and_generations_are_those_of_the_uncached_model():
    model = ModelSettings(2, 32, 4, kv_heads=2, context=96, vocab_size=257, positions="relative", window=70)
    params = drawn(abstract_params(model))
    params["embedding"][np.r_[:97, 123:257]] *= 0.01  # so that it writes letters

    @jax.jit
    def plain(params, tokens):
        return jax.nn.log_softmax(
            logits(params, encode(model, Execution(), params, {"tokens": tokens})[0][0], 257)
        )

    def logprobs(text):
        return np.asarray(plain(params, np.array([list(text.ljust(96).encode())])))[: len(text)]

    cached = Model(Weights(model, params, 257, "float32", ""), ByteTokenizer(), batch_tokens=128)
    start = "".join(RANDOM.choice(list("abcdefgh"), 80))
    pairs = [(start, "abc"), (start, "abd"), (start[:30], "zy"), (start[::-1], "q"), ("x", start)]
    for (context, rest), scored in zip(pairs, cached.score(pairs), strict=True):
        expected = logprobs(context + rest)[
            np.arange(len(rest)) + len(context) - 1, list(rest.encode())
        ].sum()
        assert scored.logprob == pytest.approx(expected, rel=1e-4)
    prompts = [start, start[:5], "zz"]
    for text, written in zip(prompts, cached.generate(prompts, 6), strict=True):
        assert len(written) == 6
        assert logprobs(text + written)[-7:-1].argmax(-1).tolist() == list(written.encode())


@pytest.mark.parametrize(
    "changes", [{}, {"segment_types": None, "lora_rank": 2, "shared": "attention", "kv_heads": 2}]
)
def test_the_count_is_the_tree_s(changes):
    model = dataclasses.replace(XLNET, **changes)
    assert count_params(model).total == sum(x.size for x in jax.tree.leaves(abstract_params(model)))


def test_flops_are_those_of_xla_s_count():
    model = dataclasses.replace(XLNET, layers=12, width=1024, context=32, memory=24, vocab_size=2048)
    objective = PermutedLM(model, Execution(), 2048, lanes=128)
    variables = nn.unbox(jax.eval_shape(objective.init, jax.random.key(0)))
    batch = {name: np.zeros((128, 32), np.int32) for name in ("tokens", "types", "segments", "ranks")}
    batch |= {name: np.zeros((128, 4), np.int32) for name in ("places", "targets")}
    batch |= {name: np.zeros(128, np.int32) for name in ("lane", "place", "next_place")}

    def loss(params, carried):
        return objective.terms(variables._replace(params=params, carried=carried), batch, None)[0][
            "token"
        ].sum

    counted = jax.jit(jax.grad(loss)).lower(variables.params, variables.carried).cost_analysis()["flops"]
    expected = flops_per_token(model, 32, predicted=1 / 8, remembered=24, queries=1 / 8)
    assert counted / (128 * 32) == pytest.approx(expected, rel=0.02)
