"""DistilBERT (Sanh et al., 2019) and TinyBERT (Jiao et al., 2020): distill.py:TEACHER, or distill.py:tiny."""

import re

from ml_collections import ConfigDict

from lmscale.bert_recipe import bert_like


def get_config(argument: str = "") -> ConfigDict:
    if argument.strip().lower() != "tiny":
        name = re.sub(r"[^\w.-]", "_", argument.rstrip("/").rpartition("/")[2])
        return ConfigDict({"job": "distill", "name": f"distill-{name}", "base": argument})
    teacher = bert_like("distill", "tiny", {"teacher": {}}, 1024, {})
    teacher.runs = [{"name": "pretraining"}]
    del teacher.job, teacher.name
    config = ConfigDict({"job": "distill", "name": "distill-tiny", "pretraining": teacher})
    config.data = {"source": "builtin"}
    config.train, config.optimizer = {"batch_size": 32}, {"learning_rate": 3e-3}
    general = {"steps": 200, "length": teacher.train.get("length"), "validation_tokens": 2**16}
    config.general = {"train": general}
    config.layers, config.logits = {"epochs": 1}, {"epochs": 1}
    return config
