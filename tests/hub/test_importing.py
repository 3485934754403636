import json

import jax
import numpy as np
import pytest
import safetensors.numpy

import lmscale
from lmscale.data.tokenizer import ByteTokenizer
from lmscale.errors import UserError
from lmscale.hub.configs import read_config
from lmscale.hub.vocabularies import tokenizer_files
from lmscale.loading import find_model

GPT = {"n_layer": 2, "n_embd": 32, "n_head": 2, "n_positions": 16}
SIZES = {"hidden_size": 32, "intermediate_size": 48, "max_position_embeddings": 16}
ROTARY = {**SIZES, "num_hidden_layers": 2, "num_attention_heads": 4}
TINY = {
    "gpt2": {**GPT, "n_inner": 40, "layer_norm_epsilon": 0.01},
    "openai-gpt": GPT,
    "gpt_neo": {**SIZES, "num_layers": 2, "num_heads": 2, "window_size": 5}
    | {"attention_types": [[["global", "local"], 1]]},
    "gpt_neox": {**ROTARY, "rotary_pct": 0.5, "rotary_emb_base": 50.0},
    "llama": {**ROTARY, "num_key_value_heads": 2, "rope_theta": 30.0, "tie_word_embeddings": True},
    "qwen3": {**ROTARY, "num_key_value_heads": 1, "head_dim": 8},
}


@pytest.fixture
def saved(transformers, tmp_path):
    """Has transformers write a tiny model with every parameter random, and returns that model."""
    import torch

    def save(model_type, dtype=torch.float32, bare=False, **options):
        special = {"vocab_size": 260, "bos_token_id": 256, "eos_token_id": 256}
        config = transformers.AutoConfig.for_model(model_type, **TINY[model_type], **special)
        torch.manual_seed(0)
        peer = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in peer.parameters():
            parameter.data += 0.3 * torch.randn_like(parameter)
            parameter.data = parameter.data.to(dtype)
        (peer.base_model if bare else peer).save_pretrained(tmp_path, **options)
        for name, text in tokenizer_files(ByteTokenizer(), 16, start_token=False).items():
            (tmp_path / name).write_text(text)
        return peer.float()

    return save


def read(folder):
    return find_model(folder).read_weights(None)


@pytest.mark.parametrize("model_type", TINY)
def test_logits_equal_transformers(model_type, saved, logit_error, tmp_path):
    peer = saved(model_type)
    weights = read(tmp_path)
    assert weights.precision == "float32"
    assert weights.model.dropout == (0.1 if model_type in ("gpt2", "openai-gpt") else 0)
    assert logit_error(weights, peer) < 1e-4


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"max_shard_size": "20KB"}),
        ("gpt2", {"bare": True}),
        ("gpt_neox", {"save_original_format": False}),
    ],
)
def test_every_way_of_saving_gives_the_same_weights(model_type, options, saved, tmp_path):
    saved(model_type)
    plain = read(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    saved(model_type, **options)
    assert ("max_shard_size" in options) == (len(list(tmp_path.glob("*.safetensors"))) > 1)
    assert jax.tree.all(jax.tree.map(np.array_equal, read(tmp_path).params, plain.params))
    assert read(tmp_path).fingerprint == plain.fingerprint


def test_a_bfloat16_checkpoint_computes_in_float32(saved, logit_error, tmp_path):
    import torch

    peer = saved("gpt2", torch.bfloat16)
    assert logit_error(lmscale.load(tmp_path).weights, peer) < 1e-4
    assert lmscale.load(tmp_path).weights.precision == "float32"
    assert lmscale.load(tmp_path, precision="bfloat16").fingerprint != lmscale.load(tmp_path).fingerprint


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("gpt2", "model_type", "t5"),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("gpt2", "scale_attn_weights", False),
        ("gpt2", "activation_function", "quick_gelu"),
        ("gpt2", "num_attention_heads", 4),
        ("gpt2", "tie_word_embeddings", "false"),
        ("gpt2", "n_layer", 2.5),
        ("gpt2", "quantization_config", {"bits": 4}),
        ("gpt2", "auto_map", {"AutoModel": "own.Model"}),
        ("gpt_neo", "attention_types", [[["local"], 2]]),
        ("gpt_neox", "attention_bias", False),
        ("gpt_neox", "rope_scaling", {"type": "linear", "factor": 2}),
        ("llama", "rope_parameters", {"rope_type": "llama3"}),
        ("llama", "head_dim", 16),
        ("llama", "mlp_bias", True),
        ("llama", "rope_interleaved", True),
        ("llama", "is_causal", False),
        ("qwen3", "use_sliding_window", True),
        ("qwen3", "layer_types", ["sliding_attention"] * 2),
    ],
)
def test_options_that_we_cannot_express_are_refused_by_name(model_type, key, value):
    config = {"model_type": model_type, **TINY[model_type]}
    assert read_config(config).layers == 2
    with pytest.raises(UserError, match=key):
        read_config(config | {key: value})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n_layer": 3}, r"missing: transformer\.h\.2"),
        ({"n_layer": 1}, r"unexpected in a GPT2LMHeadModel: transformer\.h\.1"),
        ({"n_layer": 10**9}, "only 28 tensors"),
        ({"n_positions": 32}, r"wpe\.weight has shape \(16, 32\)"),
        ({"tie_word_embeddings": False}, r"missing: lm_head\.weight"),
        ({"vocab_size": 200}, "257 ids"),
    ],
)
def test_a_config_that_disagrees_with_the_tensors_is_found_early(change, message, saved, tmp_path):
    saved("gpt2")
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(UserError, match=message):
        find_model(tmp_path)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("transformer.ln_f.bias", np.full(32, np.nan, np.float32), "NaN"),
        ("transformer.ln_f.bias", np.zeros(32, np.int8), "quantised"),
        ("lm_head.weight", np.zeros((260, 32), np.float32), "tie_word_embeddings is true"),
    ],
)
def test_bad_tensors_are_refused(name, value, message, saved, tmp_path):
    saved("gpt2")
    path = tmp_path / "model.safetensors"
    safetensors.numpy.save_file(safetensors.numpy.load(path.read_bytes()) | {name: value}, path)
    with pytest.raises(UserError, match=message):
        read(tmp_path)


def test_damaged_missing_and_pickled_files_are_named(saved, tmp_path):
    saved("gpt2", max_shard_size="20KB")
    shard = min(tmp_path.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(UserError, match=f"{shard.name} is damaged"):
        find_model(tmp_path)
    shard.unlink()
    with pytest.raises(UserError, match=f"lacks {shard.name}"):
        find_model(tmp_path)
    (tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(UserError, match="Pickled"):
        find_model(tmp_path)


def test_a_start_token_of_its_own_is_not_dropped_silently(saved, tmp_path):
    import tokenizers

    saved("llama")
    backend = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    backend.add_special_tokens(["<s>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 257)])
    backend.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(UserError, match=r"starts every text with the ids \[257\]"):
        lmscale.load(tmp_path)
    assert lmscale.load(tmp_path, start_token=False).spare_tokens(["abc"]) == [13]


@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "openai-community/openai-gpt",
        "EleutherAI/pythia-70m",
        "HuggingFaceTB/SmolLM2-135M",
    ],
)
def test_published_models_equal_transformers(name, hub_model, transformers, logit_error):
    import torch

    folder = hub_model(name)
    source = find_model(folder)
    text = (
        'In 1905, Einstein\'s  four papers (né "miracles") changed physics.\n\nQ: Why?\nA: Because of light'
    )
    tokens = source.tokenizer.encode([text])
    assert tokens == transformers.AutoTokenizer.from_pretrained(folder)([text])["input_ids"]
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    error = logit_error(source.read_weights(None), peer, np.array(tokens))
    print(f"{name}: {error:.1e}")
    assert error < 1e-3
