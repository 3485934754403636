import dataclasses
import functools

import jax
import numpy as np
import pytest
import tokenizers
from flax import linen as nn

import lmscale
from lmscale.data.framing import Frame
from lmscale.data.tokenizer import HubTokenizer
from lmscale.errors import UserError
from lmscale.evaluation import decoding, encoder_decoder
from lmscale.evaluation.model import Model
from lmscale.evaluation.network import padded
from lmscale.models import transformer
from lmscale.models.settings import Execution, ModelSettings
from lmscale.models.weights import Weights
from lmscale.objectives.seq2seq import Pair, decoder_states, pair_rows
from lmscale.parallel.mesh import MeshShape, build_mesh

SPECIALS, LETTERS, CONTEXT = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"], "abcdefghijk", 32
PAD = SPECIALS.index("<pad>")
BACKEND = tokenizers.Tokenizer(
    tokenizers.models.WordLevel({word: index for index, word in enumerate([*SPECIALS, *LETTERS])}, "<unk>")
)
BACKEND.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
BACKEND.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
BACKEND.add_special_tokens(SPECIALS)
TOKENIZER = HubTokenizer(BACKEND, 2, {"cls": 0, "mask": 4})


def sentences(count, longest, seed):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(list(LETTERS), random.integers(1, longest + 1))) for _ in range(count)]


SOURCES = ["", "a <mask> c", *sentences(9, CONTEXT - 2, 0)]
SOURCES += SOURCES[-1:]
PAIRS = [
    (source, target) for source in SOURCES for target in ("a b", "a b c d", *sentences(1, 20, len(source)))
]


@pytest.fixture(scope="module")
def peers(tmp_path_factory):
    """A random BART in transformers, and the same imported."""
    transformers = pytest.importorskip("transformers", reason="needs transformers, the reference for BART")
    torch = pytest.importorskip("torch", reason="needs PyTorch to run transformers")
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.BartConfig(
        vocab_size=TOKENIZER.vocab_size,
        d_model=16,
        max_position_embeddings=CONTEXT,
        forced_eos_token_id=None,
        **{f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()},
    )
    torch.manual_seed(0)
    theirs = transformers.BartForConditionalGeneration(config).eval().requires_grad_(False)
    for name, weight in theirs.named_parameters():
        # Large positions and sharp attention, or it would write one token again and again.
        std = 0.8 if any(part in name for part in ("positions", "q_proj", "k_proj")) else 0.27
        weight.normal_("norm" in name and name.endswith("weight"), std if weight.ndim > 1 else 0.03)
    theirs.generation_config.forced_bos_token_id = 0
    folder = tmp_path_factory.mktemp("bart")
    theirs.save_pretrained(folder)
    BACKEND.save(str(folder / "tokenizer.json"))

    def batch(texts):
        return torch.tensor(padded([row.ids for row in BACKEND.encode_batch(texts)], CONTEXT, PAD)).long()

    return lmscale.load(folder, batch_tokens=64), theirs, batch


def test_scores_agree_with_transformers(peers):
    ours, theirs, batch = peers
    sources, labels = map(batch, zip(*PAIRS, strict=True))
    logprobs = theirs(sources, sources != PAD, labels=labels).logits.log_softmax(-1).numpy()
    for scored, rows, ids in zip(ours.score(PAIRS), logprobs, labels.numpy(), strict=True):
        rows, ids = rows[ids >= len(SPECIALS)], ids[ids >= len(SPECIALS)]
        assert scored.logprob == pytest.approx(rows[np.arange(len(ids)), ids].sum(), rel=2e-5, abs=1e-4)
        assert (scored.is_greedy, scored.tokens) == ((rows.argmax(-1) == ids).all(), len(ids))


@pytest.mark.parametrize(
    ("options", "their_options"),
    [
        ({}, {}),
        (
            {"beams": 4, "length_penalty": 0},
            {"num_beams": 4, "length_penalty": 0.0, "early_stopping": "never"},
        ),
        (
            {"beams": 4, "length_penalty": 2, "beam_rule": "bart", "min_tokens": 3, "no_repeat_ngram": 3},
            {
                "num_beams": 4,
                "length_penalty": 2.0,
                "early_stopping": True,
                "min_length": 5,
                "no_repeat_ngram_size": 3,
            },
        ),
    ],
    ids=["greedy", "beams", "bart-large-cnn"],
)
def test_outputs_agree_with_transformers(peers, options, their_options):
    ours, theirs, batch = peers
    sources = batch(SOURCES)
    written = theirs.generate(
        sources, attention_mask=sources != PAD, max_new_tokens=17, **their_options
    ).tolist()
    assert len(set(map(tuple, written))) > 3
    assert ours.generate(SOURCES, 16, **options) == list(map(TOKENIZER.decode, written))


SETTINGS = ModelSettings(
    **{"layers": 2, "encoder_layers": 1, "width": 16, "heads": 4, "kv_heads": 2, "context": CONTEXT},
    **{"vocab_size": 16, "positions": "rotary", "qk_norm": True, "shared": "mlp", "tied": False},
)


@pytest.fixture(scope="module")
def weights():
    random = np.random.default_rng(1)
    params = jax.tree.map_with_path(
        lambda path, leaf: random.normal(path[-1].key == "scale", 0.4, leaf.shape).astype(np.float32),
        nn.unbox(transformer.abstract_params(SETTINGS)),
    )
    params["unembedding"][:5] = 0  # so that outputs are long
    return Weights(SETTINGS, params, 16, "float32", "random")


@jax.jit
def _as_in_training(params, rows):
    return jax.nn.log_softmax(
        transformer.logits(params, decoder_states(SETTINGS, Execution(), params, rows), 16)
    )


def logprobs(weights, source, ids):
    """Of what follows each start of the target, the empty one first."""
    rows = pair_rows([[Pair.of(Frame.of(TOKENIZER), *TOKENIZER.encode([source]), ids)]], CONTEXT, CONTEXT)
    return np.asarray(_as_in_training(weights.params, rows))[0, 1 : len(ids) + 2]


def test_a_sharded_search_that_pauses_encodes_each_source_once_and_follows_the_training_pass(
    weights, as_if_large, monkeypatch
):
    monkeypatch.setattr(decoding, "POOL_TOKENS", 16)
    monkeypatch.setattr(decoding, "FIRST_STEPS_AFTER_A_SOURCE", 1)
    read, original = [], encoder_decoder._keys_and_values

    def counted(network, rows):
        read.append(int((np.asarray(rows["segments"]) >= 0).sum()))
        return original(network, rows)

    monkeypatch.setattr(encoder_decoder, "_keys_and_values", counted)
    model = Model(weights, TOKENIZER, build_mesh(MeshShape(2, 2, 2)), batch_tokens=32)
    outputs, scores = model.generate(SOURCES, 20, ["k k"]), model.score(PAIRS)
    assert sum(read) == 2 * sum(len(BACKEND.encode(source)) for source in set(SOURCES))

    assert max(len(output.split()) for output in outputs) > 16
    for source, output in zip(SOURCES, outputs, strict=True):
        ids = []
        while len(ids) < 20 and 2 not in ids:
            ids.append(logprobs(weights, source, ids)[-1].argmax())
        assert output == TOKENIZER.decode(ids).split("k k")[0]
    for (source, target), scored in zip(PAIRS, scores, strict=True):
        (ids,) = TOKENIZER.encode([target])
        wanted = logprobs(weights, source, ids)[np.arange(len(ids)), ids].sum()
        assert scored.logprob == pytest.approx(wanted, abs=2e-4)


def test_a_sample_depends_only_on_the_part_of_its_source_that_fits(peers, caplog):
    model, fits = peers[0], " ".join(LETTERS[:10] * 3)
    greedy = functools.partial(model.generate, max_tokens=16)
    assert greedy([f"k k {fits}"]) == greedy([f"{fits} k k"], truncate="end") == greedy([fits])
    assert [record.message.split()[-1] for record in caplog.records] == ["start.", "end."]
    assert model.spare_tokens(["", fits, f"{fits} k k"]) == [30, 30, -2]
    together = greedy([*SOURCES[:5], fits, fits], temperature=1)
    assert greedy([fits, fits], temperature=1) == together[-2:]
    assert together[-1] != together[-2]


def test_what_an_encoder_decoder_cannot_do_is_refused(weights):
    model = Model(weights, TOKENIZER)
    calls = {
        "perplexity": lambda: model.score_documents(["a b"]),
        "from 1 to 31": lambda: model.score([("a", "b " * 32)]),
        "from 1 to 30": lambda: model.generate(["a"], 31),
        "min_tokens": lambda: model.generate(["a"], 4, min_tokens=5),
        "beam_rule": lambda: model.generate(["a"], 4, beam_rule="bart"),
        "start_token": lambda: Model(weights, TOKENIZER, start_token=True),
    }
    for message, call in calls.items():
        with pytest.raises(UserError, match=message):
            call()
    assert Model(dataclasses.replace(weights, decoder_start=(2,)), TOKENIZER).fingerprint != model.fingerprint
