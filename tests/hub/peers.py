"""Tiny random models that transformers saves, and our outputs beside theirs."""

import functools

import jax
import numpy as np

from lmscale.data.subwords import train_bpe, train_wordpiece
from lmscale.finetuning.template import Template
from lmscale.hub.vocabularies import tokenizer_files
from lmscale.models import transformer
from lmscale.models.heads import POOLED, apply_head, masked_output
from lmscale.models.settings import Execution, ModelSettings

TEXTS = ["The cat sat on the mat, and the other cat sat there too."] * 9
LABELS = ("no", "maybe", "yes")
COMMON = {"vocab_size": 290, "max_position_embeddings": 24, "hidden_size": 16, "num_attention_heads": 2}
BERT = {"num_hidden_layers": 2, "intermediate_size": 24}
TINY = {
    "Bert": BERT,
    "Roberta": BERT | {"type_vocab_size": 1, "layer_norm_eps": 0.01},
    "DistilBert": {"n_layers": 2, "hidden_dim": 24},
    "Albert": BERT | {"embedding_size": 8},
    "Electra": BERT | {"embedding_size": 8},
    "GPT2": {"n_layer": 2, "bos_token_id": 2, "eos_token_id": 2},
    "GPTNeoX": BERT,
    "Bart": {"encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 24, "decoder_ffn_dim": 24}
    | {"decoder_attention_heads": 2, "scale_embedding": True},
}


@functools.cache
def tokenizer_of(family):
    return train_wordpiece(TEXTS, 280) if family in ("Bert", "DistilBert", "Albert", "Electra") else _bpe()


@functools.cache
def _bpe():
    return train_bpe(TEXTS, 280)


def forms_of(model, tokenizer):
    template = Template(model, tokenizer, model.context)
    return [template.joined([np.array([-1])] * count) for count in (1, 2)]


def save_peer(transformers, folder, family, kind, **options):
    import torch

    labelled = {"id2label": dict(enumerate(LABELS))} if kind.endswith("Classification") else {}
    config = getattr(transformers, f"{family}Config")(**COMMON | TINY[family] | labelled | options)
    torch.manual_seed(0)
    peer = getattr(transformers, family + kind)(config).eval().requires_grad_(False)
    for parameter in peer.parameters():
        parameter += 0.3 * torch.randn_like(parameter)
    peer.save_pretrained(folder)
    tokenizer = tokenizer_of(family)
    forms = () if family.startswith("GPT") else forms_of(ModelSettings(causal=False), tokenizer)
    for name, text in tokenizer_files(tokenizer, 24, False, forms, typed=True).items():
        (folder / name).write_text(text)
    return peer


def inputs(model):
    tokens = np.random.default_rng(0).integers(5, 250, size=(2, 12))
    types = {"types": np.tile(np.arange(12) // 6, (2, 1))} if model.segment_rows > 1 else {}
    return {"tokens": tokens, **types}


def our_outputs(weights, heads, rows):
    """The logits of each head, or the states if there is none."""
    states = _states(weights.model, weights.params, rows)
    tree = {**weights.params, "heads": weights.heads}
    return [_logits(weights.model, name, weights.live_vocab, tree, states) for name in heads] or [states]


@functools.partial(jax.jit, static_argnums=0)
def _states(model, params, rows):
    return transformer.encode(model, Execution(), params, rows)[0]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _logits(model, name, vocab, params, states):
    if name == "masked":
        hidden, table = masked_output(model, params, params["heads"][name], states)
        return hidden @ table[:vocab].T
    read = states[:, -1 if model.causal else 0] if name in POOLED else states
    return apply_head(model, params["heads"], name, read)


def their_outputs(peer, rows):
    import torch

    names, kind = {"tokens": "input_ids", "types": "token_type_ids"}, type(peer).__name__
    given = {names[name]: torch.tensor(x[None] if "Choice" in kind else x) for name, x in rows.items()}
    with torch.no_grad():
        outputs = peer.eval()(**given)
    if "Answering" in kind:
        return [torch.stack([outputs.start_logits, outputs.end_logits], -1).numpy()]
    return [x.numpy() for x in outputs.to_tuple()[: 2 if "PreTraining" in kind else 1]]


def largest_error(ours, theirs):
    """Over the largest output."""
    pairs = zip(ours, theirs, strict=True)
    return max(np.abs(np.reshape(a, b.shape) - b).max() / np.abs(b).max() for a, b in pairs)


def load_export(transformers, folder, name):
    peer, problems = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert peer.config.architectures == [name]
    assert not any(problems.values())
    return peer
