"""Fine-tunes models on a task: configs/finetune.py:MODEL,MODEL,... --config.task=mrpc"""

import os
import re

from ml_collections import ConfigDict


def get_config(argument: str = "") -> ConfigDict:
    config = ConfigDict({"job": "finetune"})
    models = [model.strip() for model in argument.split(",") if model.strip()]
    names = [_name(model, 1) for model in models]
    config.runs = [
        # A run is named with its workdir, so that it can be used in the workdir that holds it.
        {"name": _name(model, 2) if names.count(name) > 1 or _is_run(model) else name, "base": model}
        for model, name in zip(models, names, strict=True)
    ]
    return config


def _name(model: str, parts: int) -> str:
    name = "-".join(model.rstrip("/").split("/")[-parts:])
    return re.sub(r"[^\w.=+-]", "_", name)[-100:].lstrip(".=+-") or "model"


def _is_run(model: str) -> bool:
    return os.path.exists(os.path.join(os.path.expanduser(model), "summary.json"))
