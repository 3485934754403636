"""One table per Hugging Face architecture. Import reads it left to right, export right to left."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Key:
    """A key of config.json that holds one of our settings."""

    setting: str
    default: Any = None  # what transformers assumes when the key is absent
    words: Mapping[str, str] | None = None  # their name for a choice -> ours; export takes the first
    nested: str | None = None  # its name inside `rope_parameters`, where transformers 5 keeps it


@dataclass(frozen=True)
class Module:
    """Where one of their modules lies in our parameter tree. Several paths are one fused projection."""

    paths: str
    transposed: bool = False  # torch's Linear is (outputs, inputs); GPT-2's Conv1D is as ours
    by_head: bool = False  # fused head by head, not one projection after another
    biased: bool = True  # if not, the bias that our model has there is zero


@dataclass(frozen=True)
class Architecture:
    model_type: str
    causal_lm: str
    keys: Mapping[str, Key]
    settings: Mapping[str, Any]  # what it always has, where that differs from our defaults
    assumes: Mapping[str, Any]  # keys that change the mathematics, and the one value that we can express
    prefix: str  # of every tensor but the output layer's; checkpoints of the bare model leave it out
    modules: Mapping[str, Module]
    layers: str
    block: Mapping[str, Module]
    output: str = "lm_head"
    scales_attention: bool = True
    # The key that lists each layer's kind as [[pattern, repeats], ...], and its words for dense and banded.
    layer_kinds: tuple[str, str, str] | None = None
    # Other keys that must agree with the settings: their name -> attribute of ModelSettings.
    echoes: Mapping[str, str] = field(default_factory=dict)
    absent: Mapping[str, Any] = field(default_factory=dict)  # what transformers assumes for such keys
    # Written on export, for those who train further. Import is for inference and has no dropout.
    dropouts: Mapping[str, str] = field(default_factory=lambda: {"attention_dropout": "attention_dropout"})


def linear(paths: str, **options: bool) -> Module:
    return Module(paths, transposed=True, **options)


ACTIVATIONS = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu": "gelu",
    "relu": "relu",
    "relu2": "relu_squared",
    "silu": "silu",
    "swish": "silu",
}
QKV = "attention/query attention/key attention/value"

_GPT_KEYS = {
    "n_layer": Key("layers", 12),
    "n_embd": Key("width", 768),
    "n_head": Key("heads", 12),
    "layer_norm_epsilon": Key("norm_epsilon", 1e-5),
    "tie_word_embeddings": Key("tied", True),
}
_GPT_DROPOUTS = {"embd_pdrop": "dropout", "resid_pdrop": "dropout", "attn_pdrop": "attention_dropout"}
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
    causal_lm="GPT2LMHeadModel",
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
    layers="h",
    block=_GPT_BLOCK,
    dropouts=_GPT_DROPOUTS,
)

GPT1 = Architecture(
    model_type="openai-gpt",
    causal_lm="OpenAIGPTLMHeadModel",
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
    layers="h",
    block=_GPT_BLOCK,
    dropouts=_GPT_DROPOUTS,
)

GPT_NEO = Architecture(
    model_type="gpt_neo",
    causal_lm="GPTNeoForCausalLM",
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
    },
    settings={},
    assumes={},
    prefix="transformer.",
    modules=GPT2.modules,
    layers="h",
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
    layer_kinds=("attention_types", "global", "local"),
    dropouts={
        "embed_dropout": "dropout",
        "resid_dropout": "dropout",
        "attention_dropout": "attention_dropout",
    },
)

GPT_NEOX = Architecture(
    model_type="gpt_neox",
    causal_lm="GPTNeoXForCausalLM",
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
    },
    settings={"positions": "rotary"},
    assumes={"attention_bias": True},
    prefix="gpt_neox.",
    modules={"embed_in": Module("embedding"), "final_layer_norm": Module("final_norm")},
    layers="layers",
    block={
        "input_layernorm": Module("attention_norm"),
        "attention.query_key_value": linear(QKV, by_head=True),
        "attention.dense": linear("attention/out"),
        "post_attention_layernorm": Module("mlp_norm"),
        "mlp.dense_h_to_4h": linear("mlp/up"),
        "mlp.dense_4h_to_h": linear("mlp/down"),
    },
    output="embed_out",
    dropouts={"hidden_dropout": "dropout", "attention_dropout": "attention_dropout"},
)

_LLAMA_KEYS = {
    "num_hidden_layers": Key("layers", 32),
    "hidden_size": Key("width", 4096),
    "num_attention_heads": Key("heads", 32),
    "rope_theta": Key("rotary_base", 10_000.0, nested="rope_theta"),
    "rms_norm_eps": Key("norm_epsilon", 1e-6),
    "hidden_act": Key("activation", "silu", ACTIVATIONS),
    "tie_word_embeddings": Key("tied", False),
}

LLAMA = Architecture(
    model_type="llama",
    causal_lm="LlamaForCausalLM",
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
    layers="layers",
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
    causal_lm="Qwen3ForCausalLM",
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
    layers="layers",
    block={
        **LLAMA.block,
        "self_attn.q_norm": Module("attention/query_norm"),
        "self_attn.k_norm": Module("attention/key_norm"),
    },
    echoes={"head_dim": "head_dim"},
    absent={"head_dim": 128},
)

# Export takes the first that fits.
ARCHITECTURES = {each.model_type: each for each in (GPT2, GPT1, GPT_NEO, GPT_NEOX, LLAMA, QWEN3)}
