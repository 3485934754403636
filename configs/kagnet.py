"""KagNet (Lin et al., 2019) beside its encoder alone: kagnet.py:MODEL --config.files.graph=PATH, or kagnet.py:tiny"""

from ml_collections import ConfigDict


def get_config(argument: str = "") -> ConfigDict:
    config = ConfigDict(
        {"job": "kagnet", "sweep": {"use_graph": [True, False]}, "runs": [{"name": "kagnet"}]}
    )
    if argument.strip() != "tiny":
        config.base = argument.strip()
        return config
    config.name, config.task = "kagnet-tiny", "graph_only"
    config.graph = {"concept_width": 16, "question_concepts": 2, "answer_concepts": 1, "paths": 4}
    config.network = {"gcn_widths": (16, 16), "lstm_width": 16, "width": 32}
    config.optimizer = {"learning_rate": 1e-2}
    return config
