# ruff: noqa: F811
import contextlib
import json
import pickle

import huggingface_hub
import pytest

import lmscale
from lmscale.errors import UserError
from lmscale.hub import snapshots
from lmscale.loading import find_model
from tests.hub_server import hub  # noqa: F401
from tests.tiny_models import hub_folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    hub_folder(folder := tmp_path_factory.mktemp("model") / "tiny")
    return folder


@pytest.fixture
def content(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_name_is_downloaded_once_and_keeps_its_weights(hub, folder, content):
    hub.publish("lab/tiny", content)
    hub.cut["model.safetensors"] = 99
    with pytest.raises(UserError, match=r"no folder 'lab/tiny'.*repeat the command"):
        find_model("lab/tiny")
    hub.cut.clear()
    assert lmscale.load("lab/tiny").fingerprint == lmscale.load(folder).fingerprint
    hub.publish("lab/tiny", content | {"model.safetensors": b"newer"})
    hub.sent.clear()
    find_model("lab/tiny")
    assert hub.sent == []


def test_a_cache_from_transformers_serves_only_once_it_has_all_that_is_read(hub, content):
    def cache(*names):
        for name in names:
            with contextlib.suppress(huggingface_hub.errors.EntryNotFoundError):
                huggingface_hub.hf_hub_download("lab/tiny", name)

    hub.publish("lab/tiny", content)
    cache("config.json", "model.safetensors", "tokenizer.json")
    hub.down = True
    with pytest.raises(UserError, match=r"not known to hold all of tokenizer_config\.json"):
        find_model("lab/tiny")
    hub.down = False
    cache(*snapshots.ALWAYS_READ)
    hub.down = True
    find_model("lab/tiny")


def test_the_weights_of_an_unsupported_model_are_never_downloaded(hub, content):
    hub.publish("lab/tiny", content | {"config.json": json.dumps({"model_type": "mamba"}).encode()})
    with pytest.raises(UserError, match="Cannot import lab/tiny: model_type='mamba'"):
        find_model("lab/tiny")
    assert "model.safetensors" not in hub.sent


def test_neither_code_nor_pickles_are_downloaded(hub, content):
    runnable = {"pytorch_model.bin": pickle.dumps({}), "modeling.py": b"raise SystemExit"}
    index = json.dumps({"weight_map": {"wte.weight": "pytorch_model.bin"}}).encode()
    del content["model.safetensors"]
    hub.publish("lab/pickled", content | runnable)
    hub.publish("lab/indexed", content | runnable | {snapshots.INDEX: index})
    for name, message in {"lab/pickled": "never read", "lab/indexed": "names safetensors files"}.items():
        with pytest.raises(UserError, match=message):
            find_model(name)
    assert not runnable.keys() & set(hub.sent)
