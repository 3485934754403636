import dataclasses
import json

import numpy as np
import pytest
import safetensors.numpy
from etils import epath
from flax import traverse_util

from lmscale.data.tokenizer import ByteTokenizer
from lmscale.errors import UserError
from lmscale.hub import tensors
from lmscale.hub.exporting import export_model
from lmscale.loading import find_model
from tests.hub import peers
from tests.tiny_models import random_weights

HEADS = {
    "Model": [],
    "ForMaskedLM": ["masked"],
    "ForSequenceClassification": ["classes"],
    "ForTokenClassification": ["tokens"],
    "ForQuestionAnswering": ["span"],
    "ForMultipleChoice": ["choice"],
}
CLASSES = [
    *(
        (family, *kind)
        for family in ("Bert", "Roberta", "DistilBert", "Albert", "Electra")
        for kind in HEADS.items()
    ),
    ("Bert", "ForNextSentencePrediction", ["pair"]),
    ("Bert", "ForPreTraining", ["masked", "pair"]),
    ("Albert", "ForPreTraining", ["masked", "pair"]),
    ("Electra", "ForPreTraining", ["replaced"]),
    *(("GPT2", *kind) for kind in list(HEADS.items())[2:5]),
    ("GPTNeoX", "ForSequenceClassification", ["classes"]),
]
BERT = {"causal": False, "post_norm": True, "embedding_norm": True, "pooler": "tanh", "segment_types": 2}


def with_heads(heads, **settings):
    weights, rng = random_weights(**settings), np.random.default_rng(1)
    shapes = tensors.head_shapes(weights.model, frozenset(heads), len(peers.LABELS))
    flat = {path: rng.normal(0, 0.3, shape).astype(np.float32) for path, shape in shapes.items()}
    return dataclasses.replace(weights, **traverse_util.unflatten_dict(flat, sep="/"))


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    safetensors.numpy.save_file(change(safetensors.numpy.load(path.read_bytes())), path, {"format": "pt"})


@pytest.mark.parametrize(("family", "kind", "heads"), CLASSES)
def test_every_class_comes_in_and_goes_out_with_equal_outputs(family, kind, heads, transformers, tmp_path):
    peer = peers.save_peer(transformers, tmp_path, family, kind, pad_token_id=1)
    source = find_model(tmp_path)
    weights = source.read_weights(None)
    rows = peers.inputs(weights.model)
    theirs = peers.their_outputs(peer, rows)
    assert peers.largest_error(peers.our_outputs(weights, heads, rows), theirs) < 1e-4
    assert weights.labels == (peers.LABELS if kind.endswith("Classification") else ())

    export_model(weights, source.tokenizer, epath.Path(tmp_path / "out"))
    again = peers.load_export(transformers, tmp_path / "out", family + kind)
    assert peers.largest_error(peers.their_outputs(again, rows), theirs) < 1e-6
    assert again.config.id2label == peer.config.id2label


@pytest.mark.parametrize(
    ("name", "heads", "settings"),
    [
        (
            "BertForPreTraining",
            ["masked", "pair"],
            BERT | {"shared": "all", "mup_base_width": 8, "kv_heads": 2},
        ),
        ("BertForSequenceClassification", ["classes"], BERT | {"segment_types": None, "lora_rank": 2}),
        ("AlbertForMaskedLM", ["masked"], BERT | {"shared": "attention", "embedding_width": 8}),
        ("ElectraForPreTraining", ["replaced"], BERT | {"bias": False}),
        ("GPT2ForSequenceClassification", ["classes"], {"tied": False}),
        ("OpenAIGPTForSequenceClassification", ["classes"], {"post_norm": True}),
    ],
)
def test_our_own_models_are_rewritten_exactly(name, heads, settings, transformers, tmp_path):
    weights = with_heads(heads, **settings)
    export_model(
        weights, ByteTokenizer(), epath.Path(tmp_path), forms=peers.forms_of(weights.model, ByteTokenizer())
    )
    peer, rows = peers.load_export(transformers, tmp_path, name), peers.inputs(weights.model)
    assert (
        peers.largest_error(peers.our_outputs(weights, heads, rows), peers.their_outputs(peer, rows)) < 1e-4
    )


@pytest.mark.parametrize(
    ("heads", "settings", "named"),
    [
        (["classes"], BERT | {"pooler": None}, "BertForSequenceClassification cannot have model.pooler=None"),
        (["classes"], BERT | {"adapter_width": 4}, "model.adapter_width=4"),
        (["masked"], BERT | {"tied": False}, "model.tied=False"),
        (["masked"], BERT | {"post_norm": False}, "model.post_norm=False"),
        (["classes", "span"], BERT, "classes and span together"),
        (["classes"], {"pooler": "tanh"}, "model.pooler=tanh"),
        (["choice"], {}, "GPT2LMHeadModel cannot have a choice head"),
        (["classes"], {"positions": "rotary", "norm": "rms", "gated": True}, "a bias in its classes head"),
    ],
)
def test_what_no_class_computes_is_refused_by_name(heads, settings, named, tmp_path):
    with pytest.raises(UserError, match=named):
        export_model(with_heads(heads, **settings), ByteTokenizer(), epath.Path(tmp_path))


def test_a_mix_of_layers_is_not_dropped(tmp_path):
    weights = with_heads(["classes"], **BERT)
    weights.heads["mix"] = {"weights": np.zeros(3)}
    with pytest.raises(UserError, match="the mix head"):
        export_model(weights, ByteTokenizer(), epath.Path(tmp_path))


def test_an_old_checkpoint_keeps_its_spare_heads_and_its_vocabulary(transformers, tmp_path):
    peers.save_peer(transformers, tmp_path, "Bert", "ForPreTraining", hidden_dropout_prob=0.3)
    before, text = find_model(tmp_path), ["The Cät, 漢字 [MASK] sat"]
    fingerprint = before.read_weights(None).fingerprint
    edit_tensors(
        tmp_path,
        lambda found: {
            name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
            for name, value in found.items()
        },
    )
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": ["BertForMaskedLM"]}))
    before.tokenizer.backend.model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "tokenizer_config.json").unlink()

    after = find_model(tmp_path)
    assert after.read_weights(None).fingerprint == fingerprint
    assert (after.model.dropout, after.tokenizer.specials) == (0.3, before.tokenizer.specials)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)(text, add_special_tokens=False)
    assert after.tokenizer.encode(text) == theirs.input_ids
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "BertJapaneseTokenizer"}')
    with pytest.raises(UserError, match="plain WordPiece"):
        find_model(tmp_path)


def test_of_two_output_biases_the_one_that_transformers_uses_is_taken(transformers, tmp_path, caplog):
    peers.save_peer(transformers, tmp_path, "Albert", "ForMaskedLM")
    edit_tensors(tmp_path, lambda found: found | {"predictions.decoder.bias": np.zeros(290, np.float32)})
    weights = find_model(tmp_path).read_weights(None)
    peer, rows = transformers.AlbertForMaskedLM.from_pretrained(tmp_path), peers.inputs(weights.model)
    assert (
        peers.largest_error(peers.our_outputs(weights, ["masked"], rows), peers.their_outputs(peer, rows))
        < 1e-4
    )


@pytest.mark.parametrize(
    ("family", "kind", "key", "value"),
    [
        ("Bert", "Model", "is_decoder", True),
        ("Bert", "Model", "position_embedding_type", "relative_key"),
        ("Bert", "ForMaskedLM", "tie_word_embeddings", False),
        ("Bert", "ForSequenceClassification", "problem_type", "multi_label_classification"),
        ("Roberta", "Model", "pad_token_id", 0),
        ("Roberta", "ForMaskedLM", "hidden_act", "relu"),
        ("Albert", "Model", "inner_group_num", 2),
        ("Bart", "ForConditionalGeneration", "encoder_ffn_dim", 8),
    ],
)
def test_options_that_we_cannot_express_are_refused_by_name(family, kind, key, value, transformers, tmp_path):
    peers.save_peer(transformers, tmp_path, family, kind, **{key: value})
    with pytest.raises(UserError, match=key):
        find_model(tmp_path)


@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-uncased", "distilbert/distilbert-base-uncased", "albert/albert-base-v2"]
)
def test_published_encoders_equal_transformers(name, hub_model, transformers):
    folder = hub_model(name)
    source, pair = (
        find_model(folder),
        ("In 1905, Einstein's papers (né miracles) changed [MASK].", "Why not?"),
    )
    text = source.template.joined([np.array(ids) for ids in source.tokenizer.encode(pair)])
    theirs = transformers.AutoTokenizer.from_pretrained(folder)(*pair, return_token_type_ids=True)
    assert text["tokens"].tolist() == theirs.input_ids
    assert text["types"].tolist() == theirs.token_type_ids
    rows = {name: text[name][None].astype(np.int64) for name in peers.inputs(source.model)}
    peer = transformers.AutoModelForMaskedLM.from_pretrained(folder)
    ours = peers.our_outputs(source.read_weights(None), ["masked"], rows)
    error = peers.largest_error(ours, peers.their_outputs(peer, rows))
    print(f"{name}: {error:.1e}")
    assert error < 1e-3
