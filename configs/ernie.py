"""ERNIE (Sun et al., 2019): BERT that masks tokens, then phrases, then entities. Its one size is `base`."""

from ml_collections import ConfigDict

from lmscale.bert_recipe import BASE, bert_like


def get_config(argument: str = "") -> ConfigDict:
    changes = {
        "objective": {"masking": {"units": ("token", "phrase", "entity"), "pairs": "next"}},
        # The paper's units come from taggers. To use yours, give each of these a file or field:NAME.
        "data": {"phrases": "mined", "entities": "capitals"},
    }
    return bert_like("ernie", argument, {"base": BASE}, 17964, changes)
