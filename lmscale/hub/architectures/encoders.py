"""BERT and its descendants."""

from collections.abc import Mapping
from typing import Any

from lmscale.errors import UserError
from lmscale.hub.architectures.table import (
    ACTIVATIONS,
    Architecture,
    Key,
    ModelClass,
    Module,
    Modules,
    linear,
)


def _classes(
    family: str, masked: Modules, pooler: Modules, classes: Modules | None = None
) -> list[ModelClass]:
    """Those that every family has."""
    return [
        ModelClass(f"{family}Model"),
        ModelClass(f"{family}ForMaskedLM", masked),
        ModelClass(
            f"{family}ForSequenceClassification", classes or {**pooler, "classifier": linear("heads/classes")}
        ),
        ModelClass(f"{family}ForMultipleChoice", {**pooler, "classifier": linear("heads/choice")}),
        ModelClass(f"{family}ForTokenClassification", {"classifier": linear("heads/tokens")}),
        ModelClass(f"{family}ForQuestionAnswering", {"qa_outputs": linear("heads/span")}),
    ]


def _masked(dense: str, norm: str, bias: str) -> Modules:
    return {
        dense: linear("heads/masked/dense"),
        norm: Module("heads/masked/norm"),
        bias: Module("heads/masked"),
    }


def _copies(prefix: str, head: str) -> dict[str, str]:
    return {
        f"{head}.decoder.weight": f"{prefix}.embeddings.word_embeddings.weight",
        f"{head}.decoder.bias": f"{head}.bias",
    }


_KEYS = {
    "num_hidden_layers": Key("layers", 12),
    "hidden_size": Key("width", 768),
    "num_attention_heads": Key("heads", 12),
    "intermediate_size": Key("mlp_width", 3072),
    "max_position_embeddings": Key("context", 512),
    "vocab_size": Key("vocab_size", 30522),
    "type_vocab_size": Key("segment_types", 2),
    "layer_norm_eps": Key("norm_epsilon", 1e-12),
    "hidden_act": Key("activation", "gelu", ACTIVATIONS),
    "hidden_dropout_prob": Key("dropout", 0.1),
    "attention_probs_dropout_prob": Key("attention_dropout", 0.1),
}
_TWO_LAYER_CLASSIFIER = {
    "classifier.dense": linear("heads/pooler"),
    "classifier.out_proj": linear("heads/classes"),
}

_BERT_MASKED = _masked(
    "cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm", "cls.predictions"
)
_BERT_POOLER = {"bert.pooler.dense": linear("heads/pooler")}
_BERT_PAIR = {"cls.seq_relationship": linear("heads/pair")}

BERT = Architecture(
    model_type="bert",
    classes=[
        *_classes("Bert", _BERT_MASKED, _BERT_POOLER),
        ModelClass("BertForPreTraining", {**_BERT_MASKED, **_BERT_POOLER, **_BERT_PAIR}),
        ModelClass("BertForNextSentencePrediction", _BERT_POOLER | _BERT_PAIR),
    ],
    keys=_KEYS,
    settings={"causal": False, "post_norm": True, "embedding_norm": True, "pooler": "tanh", "init": "gpt1"},
    assumes={
        "is_decoder": False,
        "add_cross_attention": False,
        "position_embedding_type": "absolute",
        "tie_word_embeddings": True,
    },
    prefix="bert.",
    modules={
        "embeddings.word_embeddings": Module("embedding"),
        "embeddings.position_embeddings": Module("position_embedding"),
        "embeddings.token_type_embeddings": Module("segment_embedding"),
        "embeddings.LayerNorm": Module("embedding_norm"),
    },
    layers="encoder.layer.{}",
    block={
        "attention.self.query": linear("attention/query"),
        "attention.self.key": linear("attention/key"),
        "attention.self.value": linear("attention/value"),
        "attention.output.dense": linear("attention/out"),
        "attention.output.LayerNorm": Module("attention_norm"),
        "intermediate.dense": linear("mlp/up"),
        "output.dense": linear("mlp/down"),
        "output.LayerNorm": Module("mlp_norm"),
    },
    spare_heads=[_BERT_POOLER, _BERT_MASKED, _BERT_PAIR],
    copies=_copies("bert", "cls.predictions"),
)

_ROBERTA_MASKED = _masked("lm_head.dense", "lm_head.layer_norm", "lm_head")
_ROBERTA_POOLER = {"roberta.pooler.dense": linear("heads/pooler")}

ROBERTA = Architecture(
    model_type="roberta",
    classes=_classes("Roberta", _ROBERTA_MASKED, _ROBERTA_POOLER, _TWO_LAYER_CLASSIFIER),
    keys={
        **_KEYS,
        "vocab_size": Key("vocab_size", 50265),
        "max_position_embeddings": Key("context", 512, surplus=2),
    },
    settings=BERT.settings,
    # It counts positions from the padding token's id plus one.
    assumes={**BERT.assumes, "pad_token_id": 1},
    prefix="roberta.",
    modules={**BERT.modules, "embeddings.position_embeddings": Module("position_embedding", idle_rows=2)},
    layers=BERT.layers,
    block=BERT.block,
    spare_heads=[_ROBERTA_POOLER, _ROBERTA_MASKED],
    copies=_copies("roberta", "lm_head"),
    masked_activation="gelu",
    special_ids={"cls": 0, "pad": 1, "sep": 2},
)

_DISTILBERT_MASKED = _masked("vocab_transform", "vocab_layer_norm", "vocab_projector")

DISTILBERT = Architecture(
    model_type="distilbert",
    classes=_classes("DistilBert", _DISTILBERT_MASKED, {"pre_classifier": linear("heads/pooler")}),
    keys={
        "n_layers": Key("layers", 6),
        "dim": Key("width", 768),
        "n_heads": Key("heads", 12),
        "hidden_dim": Key("mlp_width", 3072),
        "max_position_embeddings": Key("context", 512),
        "vocab_size": Key("vocab_size", 30522),
        "activation": Key("activation", "gelu", ACTIVATIONS),
        "dropout": Key("dropout", 0.1),
        "attention_dropout": Key("attention_dropout", 0.1),
    },
    settings={**BERT.settings, "pooler": "relu", "norm_epsilon": 1e-12},
    assumes={"tie_word_embeddings": True},
    prefix="distilbert.",
    modules=BERT.modules,
    layers="transformer.layer.{}",
    block={
        "attention.q_lin": linear("attention/query"),
        "attention.k_lin": linear("attention/key"),
        "attention.v_lin": linear("attention/value"),
        "attention.out_lin": linear("attention/out"),
        "sa_layer_norm": Module("attention_norm"),
        "ffn.lin1": linear("mlp/up"),
        "ffn.lin2": linear("mlp/down"),
        "output_layer_norm": Module("mlp_norm"),
    },
    spare_heads=[_DISTILBERT_MASKED],
    copies={"vocab_projector.weight": "distilbert.embeddings.word_embeddings.weight"},
)


def _read_groups(config: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    groups = config.get("num_hidden_groups", 1)
    if groups not in (1, values["layers"]):
        raise UserError(f"num_hidden_groups={groups!r} is not supported: all layers must share, or none.")
    return {"shared": "all" if groups == 1 else "none"}


_ALBERT_MASKED = _masked("predictions.dense", "predictions.LayerNorm", "predictions")
_ALBERT_POOLER = {"albert.pooler": linear("heads/pooler")}
_ALBERT_PAIR = {"sop_classifier.classifier": linear("heads/pair")}

ALBERT = Architecture(
    model_type="albert",
    classes=[
        *_classes("Albert", _ALBERT_MASKED, _ALBERT_POOLER),
        ModelClass("AlbertForPreTraining", {**_ALBERT_MASKED, **_ALBERT_POOLER, **_ALBERT_PAIR}),
    ],
    keys={
        **_KEYS,
        "embedding_size": Key("embedding_width", 128),
        "hidden_size": Key("width", 4096),
        "num_attention_heads": Key("heads", 64),
        "intermediate_size": Key("mlp_width", 16384),
        "vocab_size": Key("vocab_size", 30000),
        "hidden_act": Key("activation", "gelu_new", ACTIVATIONS),
        "hidden_dropout_prob": Key("dropout", 0.0),
        "attention_probs_dropout_prob": Key("attention_dropout", 0.0),
    },
    settings=BERT.settings,
    assumes={"inner_group_num": 1, "position_embedding_type": "absolute", "tie_word_embeddings": True},
    prefix="albert.",
    modules={**BERT.modules, "encoder.embedding_hidden_mapping_in": linear("embedding_projection")},
    layers="encoder.albert_layer_groups.{}.albert_layers.0",
    block={
        "attention.query": linear("attention/query"),
        "attention.key": linear("attention/key"),
        "attention.value": linear("attention/value"),
        "attention.dense": linear("attention/out"),
        "attention.LayerNorm": Module("attention_norm"),
        "ffn": linear("mlp/up"),
        "ffn_output": linear("mlp/down"),
        "full_layer_layer_norm": Module("mlp_norm"),
    },
    read=_read_groups,
    write=lambda model: {"num_hidden_groups": 1 if model.shared == "all" else model.layers},
    spare_heads=[_ALBERT_POOLER, _ALBERT_MASKED, _ALBERT_PAIR],
    copies=_copies("albert", "predictions"),
)

_ELECTRA_MASKED = _masked(
    "generator_predictions.dense", "generator_predictions.LayerNorm", "generator_lm_head"
)
_ELECTRA_POOLER = {"sequence_summary.summary": linear("heads/pooler")}
_ELECTRA_REPLACED = {
    "discriminator_predictions.dense": linear("heads/replaced/dense"),
    "discriminator_predictions.dense_prediction": linear("heads/replaced/out"),
}

ELECTRA = Architecture(
    model_type="electra",
    classes=[
        *_classes("Electra", _ELECTRA_MASKED, _ELECTRA_POOLER, _TWO_LAYER_CLASSIFIER),
        ModelClass("ElectraForPreTraining", _ELECTRA_REPLACED),
    ],
    keys={
        **_KEYS,
        "embedding_size": Key("embedding_width", 128),
        "hidden_size": Key("width", 256),
        "num_attention_heads": Key("heads", 4),
        "intermediate_size": Key("mlp_width", 1024),
    },
    settings={**BERT.settings, "pooler": "gelu"},
    assumes={**BERT.assumes, "summary_type": "first", "summary_use_proj": True, "summary_activation": "gelu"},
    prefix="electra.",
    modules={**BERT.modules, "embeddings_project": linear("embedding_projection")},
    layers=BERT.layers,
    block=BERT.block,
    # It projects only embeddings that are not of the width already.
    read=lambda _, values: {"embedding_width": None} if values["embedding_width"] == values["width"] else {},
    write=lambda model: {"embedding_size": model.embedding_dim},
    spare_heads=[_ELECTRA_MASKED, _ELECTRA_REPLACED],
    copies={"generator_lm_head.weight": "electra.embeddings.word_embeddings.weight"},
    unused=["electra.embeddings_project"],
    masked_activation="gelu",
)
