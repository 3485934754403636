"""Small tasks, written to files and read as users' are."""

import functools
import json

from lmscale.data.subwords import train_bpe, train_wordpiece
from lmscale.data.tokenizer import ByteTokenizer
from lmscale.finetuning.material import load_material
from lmscale.finetuning.settings import ColumnSettings, FileSettings, TaskSettings
from lmscale.finetuning.template import Template
from lmscale.models.settings import ModelSettings

BODIES = {
    "encoder": {"causal": False, "segment_types": 2, "pooler": "tanh"},
    "decoder": {},
    "encoder_decoder": {"encoder_layers": 1},
}


@functools.cache
def tokenizer(kind):
    texts = ["The old ferry left Oslo at noon, and Anna Berg stood on the deck."] * 20
    return (
        ByteTokenizer()
        if kind == "bytes"
        else {"wordpiece": train_wordpiece, "bpe": train_bpe}[kind](texts, 300)
    )


def template(body="encoder", kind="bytes", length=64, predicts=False):
    model = ModelSettings(layers=1, width=16, heads=2, context=64, vocab_size=300, **BODIES[body])
    return Template(model, tokenizer(kind), length, predicts)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = content if isinstance(content, str) else "".join(json.dumps(row) + "\n" for row in content)
    path.write_text(text, encoding="utf-8", newline="")
    return str(path)


def material(path, content, task, form=None, columns=None, **settings):
    """The one file serves for training and as the dev set."""
    name = write(path, content)
    files = FileSettings(train=name, dev=name)
    return load_material(
        TaskSettings(task, files, ColumnSettings(**columns or {}), **settings), form or template()
    )


def pairs(found, split="train"):
    return [(item.texts, item.answer) for item in found.items[split]]
