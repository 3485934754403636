"""GPT-1 and its descendants."""

from collections.abc import Mapping
from typing import Any

from lmscale.errors import UserError
from lmscale.hub.architectures.table import ACTIVATIONS, Architecture, Key, ModelClass, Module, linear
from lmscale.models.settings import ModelSettings

QKV = "attention/query attention/key attention/value"


def _classes(family: str, language_model: str = "ForCausalLM", output: str = "lm_head") -> list[ModelClass]:
    return [
        ModelClass(family + language_model, {output: Module("unembedding")}),
        ModelClass(f"{family}ForSequenceClassification", {"score": linear("heads/classes", biased=False)}),
    ]


def _read_layer_kinds(config: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    runs, layers = config.get("attention_types") or [[["global", "local"], 12]], values["layers"]
    kinds = [kind for pattern, repeats in runs for kind in pattern * repeats]
    if kinds == ["global"] * layers:
        return {"window": None}
    if kinds != (["global", "local"] * layers)[:layers]:
        raise UserError(f"attention_types={runs} is not supported: layers must alternate global and local.")
    return {}


def _write_layer_kinds(model: ModelSettings) -> dict[str, Any]:
    kinds = ["local" if model.window_of(layer) else "global" for layer in range(model.layers)]
    return {"attention_types": [[kinds, 1]]}


_GPT_KEYS = {
    "n_layer": Key("layers", 12),
    "n_embd": Key("width", 768),
    "n_head": Key("heads", 12),
    "layer_norm_epsilon": Key("norm_epsilon", 1e-5),
    "tie_word_embeddings": Key("tied", True),
    "embd_pdrop": Key("dropout", 0.1),
    "resid_pdrop": Key("dropout", 0.1),
    "attn_pdrop": Key("attention_dropout", 0.1),
}
_GPT_BLOCK = {
    "ln_1": Module("attention_norm"),
    "attn.c_attn": Module(QKV),
    "attn.c_proj": Module("attention/out"),
    "ln_2": Module("mlp_norm"),
    "mlp.c_fc": Module("mlp/up"),
    "mlp.c_proj": Module("mlp/down"),
}

GPT2 = Architecture(
    model_type="gpt2",
    classes=[
        *_classes("GPT2", "LMHeadModel"),
        ModelClass("GPT2ForTokenClassification", {"classifier": linear("heads/tokens")}),
        ModelClass("GPT2ForQuestionAnswering", {"qa_outputs": linear("heads/span")}),
    ],
    keys={
        **_GPT_KEYS,
        "n_inner": Key("mlp_width"),
        "n_positions": Key("context", 1024),
        "vocab_size": Key("vocab_size", 50257),
        "activation_function": Key("activation", "gelu_new", ACTIVATIONS),
    },
    settings={},
    assumes={
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    },
    prefix="transformer.",
    modules={"wte": Module("embedding"), "wpe": Module("position_embedding"), "ln_f": Module("final_norm")},
    layers="h.{}",
    block=_GPT_BLOCK,
)

GPT1 = Architecture(
    model_type="openai-gpt",
    classes=_classes("OpenAIGPT", "LMHeadModel"),
    keys={
        **_GPT_KEYS,
        "n_positions": Key("context", 512),
        "vocab_size": Key("vocab_size", 40478),
        # Here alone, "gelu" means the tanh approximation.
        "afn": Key(
            "activation", "gelu", {"gelu": "gelu_tanh", "relu": "relu", "silu": "silu", "swish": "silu"}
        ),
    },
    settings={"post_norm": True},
    assumes={},
    prefix="transformer.",
    modules={"tokens_embed": Module("embedding"), "positions_embed": Module("position_embedding")},
    layers="h.{}",
    block=_GPT_BLOCK,
)

GPT_NEO = Architecture(
    model_type="gpt_neo",
    classes=_classes("GPTNeo"),
    keys={
        "num_layers": Key("layers", 24),
        "hidden_size": Key("width", 2048),
        "num_heads": Key("heads", 16),
        "intermediate_size": Key("mlp_width"),
        "max_position_embeddings": Key("context", 2048),
        "vocab_size": Key("vocab_size", 50257),
        "window_size": Key("window", 256),
        "layer_norm_epsilon": Key("norm_epsilon", 1e-5),
        "activation_function": Key("activation", "gelu_new", ACTIVATIONS),
        "tie_word_embeddings": Key("tied", True),
        "embed_dropout": Key("dropout", 0.0),
        "resid_dropout": Key("dropout", 0.0),
        "attention_dropout": Key("attention_dropout", 0.0),
    },
    settings={},
    assumes={},
    prefix="transformer.",
    modules=GPT2.modules,
    layers="h.{}",
    block={
        "ln_1": Module("attention_norm"),
        "attn.attention.q_proj": linear("attention/query", biased=False),
        "attn.attention.k_proj": linear("attention/key", biased=False),
        "attn.attention.v_proj": linear("attention/value", biased=False),
        "attn.attention.out_proj": linear("attention/out"),
        "ln_2": Module("mlp_norm"),
        "mlp.c_fc": linear("mlp/up"),
        "mlp.c_proj": linear("mlp/down"),
    },
    scales_attention=False,
    read=_read_layer_kinds,
    write=_write_layer_kinds,
)

GPT_NEOX = Architecture(
    model_type="gpt_neox",
    classes=_classes("GPTNeoX", output="embed_out"),
    keys={
        "num_hidden_layers": Key("layers", 44),
        "hidden_size": Key("width", 6144),
        "num_attention_heads": Key("heads", 64),
        "intermediate_size": Key("mlp_width", 24576),
        "max_position_embeddings": Key("context", 2048),
        "vocab_size": Key("vocab_size", 50432),
        "rotary_emb_base": Key("rotary_base", 10_000.0, nested="rope_theta"),
        "rotary_pct": Key("rotary_fraction", 0.25, nested="partial_rotary_factor"),
        "layer_norm_eps": Key("norm_epsilon", 1e-5),
        "use_parallel_residual": Key("parallel_block", True),
        "hidden_act": Key("activation", "gelu", ACTIVATIONS),
        "tie_word_embeddings": Key("tied", False),
        "hidden_dropout": Key("dropout", 0.0),
        "attention_dropout": Key("attention_dropout", 0.0),
    },
    settings={"positions": "rotary"},
    assumes={"attention_bias": True},
    prefix="gpt_neox.",
    modules={"embed_in": Module("embedding"), "final_layer_norm": Module("final_norm")},
    layers="layers.{}",
    block={
        "input_layernorm": Module("attention_norm"),
        "attention.query_key_value": linear(QKV, by_head=True),
        "attention.dense": linear("attention/out"),
        "post_attention_layernorm": Module("mlp_norm"),
        "mlp.dense_h_to_4h": linear("mlp/up"),
        "mlp.dense_4h_to_h": linear("mlp/down"),
    },
    copies={"lm_head.weight": "embed_out.weight"},
)

_LLAMA_KEYS = {
    "num_hidden_layers": Key("layers", 32),
    "hidden_size": Key("width", 4096),
    "num_attention_heads": Key("heads", 32),
    "rope_theta": Key("rotary_base", 10_000.0, nested="rope_theta"),
    "rms_norm_eps": Key("norm_epsilon", 1e-6),
    "hidden_act": Key("activation", "silu", ACTIVATIONS),
    "tie_word_embeddings": Key("tied", False),
    "attention_dropout": Key("attention_dropout", 0.0),
}

LLAMA = Architecture(
    model_type="llama",
    classes=_classes("Llama"),
    keys={
        **_LLAMA_KEYS,
        "num_key_value_heads": Key("kv_heads"),
        "intermediate_size": Key("mlp_width", 11008),
        "max_position_embeddings": Key("context", 2048),
        "vocab_size": Key("vocab_size", 32000),
        "attention_bias": Key("bias", False),
    },
    settings={"positions": "rotary", "norm": "rms", "gated": True},
    assumes={"rope_interleaved": False, "partial_rotary_factor": 1.0, "sliding_window": None},
    prefix="model.",
    modules={"embed_tokens": Module("embedding"), "norm": Module("final_norm")},
    layers="layers.{}",
    block={
        "input_layernorm": Module("attention_norm"),
        "self_attn.q_proj": linear("attention/query"),
        "self_attn.k_proj": linear("attention/key"),
        "self_attn.v_proj": linear("attention/value"),
        "self_attn.o_proj": linear("attention/out"),
        "post_attention_layernorm": Module("mlp_norm"),
        "mlp.gate_proj": linear("mlp/gate"),
        "mlp.up_proj": linear("mlp/up"),
        "mlp.down_proj": linear("mlp/down"),
    },
    echoes={"head_dim": "head_dim", "mlp_bias": "bias"},
    absent={"mlp_bias": False},
)

QWEN3 = Architecture(
    model_type="qwen3",
    classes=_classes("Qwen3"),
    keys={
        **_LLAMA_KEYS,
        "num_key_value_heads": Key("kv_heads", 32),
        "intermediate_size": Key("mlp_width", 22016),
        "max_position_embeddings": Key("context", 32768),
        "vocab_size": Key("vocab_size", 151936),
    },
    settings={**LLAMA.settings, "bias": False, "qk_norm": True},
    assumes={"attention_bias": False, "partial_rotary_factor": 1.0, "use_sliding_window": False},
    prefix="model.",
    modules=LLAMA.modules,
    layers="layers.{}",
    block={
        **LLAMA.block,
        "self_attn.q_norm": Module("attention/query_norm"),
        "self_attn.k_norm": Module("attention/key_norm"),
    },
    echoes={"head_dim": "head_dim"},
    absent={"head_dim": 128},
)
