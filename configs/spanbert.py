"""SpanBERT (Joshi et al., 2020): spanbert.py:base or spanbert.py:large."""

from ml_collections import ConfigDict

from lmscale.bert_recipe import BASE, LARGE, bert_like

STEPS = 2_400_000


def get_config(argument: str = "") -> ConfigDict:
    changes = {
        "objective": {"masking": {"units": ("span",), "span_boundary": True}},
        "data": {"cased": True},
        "train": {"steps": STEPS, "isolate_documents": True},
        "paper": {
            "optimizer": {"epsilon": 1e-8, "weight_decay": 0.1},
            "train": {"warmup_fraction": 10_000 / STEPS},
        },
    }
    return bert_like("spanbert", argument, {"base": BASE, "large": LARGE}, 28996, changes)
