import collections
import functools

import jax
import pytest

from lmscale import cli
from lmscale.jobs.running import training, training_run
from tests.commands import arguments

CONFIG = """
from ml_collections import ConfigDict

def get_config():
    runs = [
        {"name": f"run{n}", "model": {"width": width}, "seed": n, "optimizer": {"learning_rate": 0.1**n}}
        for n, width in enumerate([8, 24, 8], 2)
    ]
    return ConfigDict({"runs": runs, "data": {"source": "builtin", "tokenizer": "bytes"}})
"""


@pytest.fixture
def compiled():
    """How often programs of each name have been compiled."""
    counts = collections.Counter()

    def count(event, seconds, fun_name=None, **_):
        if event.endswith("/backend_compile_duration"):
            counts[fun_name] += 1

    jax.monitoring.register_event_duration_secs_listener(count)
    yield counts
    jax.monitoring.unregister_event_duration_listener(count)


def test_a_sweep_compiles_each_size_once_with_room_for_only_one(tmp_path, monkeypatch, compiled):
    monkeypatch.setattr(training_run, "_trainer", functools.lru_cache(1)(training_run._trainer.__wrapped__))
    monkeypatch.setattr(training, "conclude", lambda *_: None)
    (tmp_path / "three.py").write_text(CONFIG)
    settings = {"eval__tasks": "rule_copy", "eval__shots": "0,1", "eval__limit": 2, "train__steps": 2}
    assert cli.execute(arguments(tmp_path / "out", tmp_path / "three.py", model__width=None, **settings)) == 0
    assert len(list(tmp_path.glob("out/*/summary.json"))) == 3
    assert compiled["jit(_step)"] == compiled["jit(_run_row)"] == max(compiled.values()) == 2, compiled
