"""BERT (Devlin et al., 2019): bert_family.py:base or bert_family.py:large."""

from ml_collections import ConfigDict

from lmscale.bert_recipe import BASE, LARGE, bert_like


def get_config(argument: str = "") -> ConfigDict:
    changes = {
        "objective": {"masking": {"pairs": "next"}},
        "train": {"short_length": 128, "short_fraction": 0.9},
    }
    return bert_like("bert_family", argument, {"base": BASE, "large": LARGE}, 30522, changes)
