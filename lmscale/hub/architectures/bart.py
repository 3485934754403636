"""BART, an encoder-decoder."""

from lmscale.hub.architectures.table import (
    ACTIVATIONS,
    Architecture,
    Key,
    ModelClass,
    Module,
    Modules,
    linear,
)


def _attention(theirs: str, ours: str) -> Modules:
    parts = {"q_proj": "query", "k_proj": "key", "v_proj": "value", "out_proj": "out"}
    projections = {f"{theirs}.{name}": linear(f"{ours}/{part}") for name, part in parts.items()}
    return projections | {f"{theirs}_layer_norm": Module(f"{ours}_norm")}


_ENCODER_BLOCK = {
    **_attention("self_attn", "attention"),
    "fc1": linear("mlp/up"),
    "fc2": linear("mlp/down"),
    "final_layer_norm": Module("mlp_norm"),
}

BART = Architecture(
    model_type="bart",
    classes=[ModelClass("BartForConditionalGeneration", {"lm_head": Module("unembedding")})],
    keys={
        "decoder_layers": Key("layers", 12),
        "encoder_layers": Key("encoder_layers", 12),
        "d_model": Key("width", 1024),
        "decoder_attention_heads": Key("heads", 16),
        "decoder_ffn_dim": Key("mlp_width", 4096),
        "max_position_embeddings": Key("context", 1024),
        "vocab_size": Key("vocab_size", 50265),
        "activation_function": Key("activation", "gelu", ACTIVATIONS),
        "scale_embedding": Key("scale_embedding", False),
        "dropout": Key("dropout", 0.1),
        "attention_dropout": Key("attention_dropout", 0.0),
    },
    settings={"post_norm": True, "embedding_norm": True, "init": "gpt1"},
    assumes={"is_encoder_decoder": True, "tie_word_embeddings": True},
    prefix="model.",
    modules={
        "shared": Module("embedding"),
        "decoder.embed_positions": Module("position_embedding", idle_rows=2),
        "decoder.layernorm_embedding": Module("embedding_norm"),
        "encoder.embed_positions": Module("encoder/position_embedding", idle_rows=2),
        "encoder.layernorm_embedding": Module("encoder/embedding_norm"),
    },
    layers="decoder.layers.{}",
    block={**_ENCODER_BLOCK, **_attention("encoder_attn", "cross_attention")},
    encoder=("encoder.layers.{}", _ENCODER_BLOCK),
    echoes={
        "encoder_attention_heads": "num_heads",
        "encoder_ffn_dim": "mlp_dim",
        "num_hidden_layers": "encoder_layers",
    },
    absent={"encoder_attention_heads": 16, "encoder_ffn_dim": 4096},
    copies={f"model.{half}.embed_tokens.weight": "model.shared.weight" for half in ("encoder", "decoder")},
    zeros=["final_logits_bias"],
)
