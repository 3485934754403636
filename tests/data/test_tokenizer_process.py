import shutil

import psutil
import pytest

from lmscale.data import tokenizer_process
from lmscale.data.subwords import train_bpe
from lmscale.errors import UserError


@pytest.fixture
def held_back(monkeypatch):
    """As the command line leaves a process on a CPU."""

    def hold():
        monkeypatch.setenv("TOKENIZERS_PARALLELISM", "off")
        monkeypatch.setattr(tokenizer_process, "WORTH_CHARS", 0)
        monkeypatch.setattr(tokenizer_process, "CORES", 2)

    return hold


@pytest.mark.parametrize("units", [{}, {"entities": "field:names"}])
def test_other_processes_give_the_same_tokens(prepare, jsonl, texts, tmp_path, held_back, units):
    source = jsonl("text.jsonl", [{"text": f"{text} <s> 🦉", "names": ["doc"]} for text in texts(30)])
    here = prepare(source, tokenizer="bpe", vocab_size=280, **units).fingerprint
    shutil.rmtree(tmp_path / ".store")
    held_back()
    before = psutil.Process().children()
    assert prepare(source, tokenizer="bpe", vocab_size=280, **units).fingerprint == here
    assert psutil.Process().children() == before


def test_a_process_that_dies_is_an_error(held_back):
    held_back()
    before = set(psutil.Process().children())
    with tokenizer_process.on_all_cores(train_bpe(["a b"], 270), 1) as tokenizer:
        tokenizer.encode_documents(["a"])
        (child,) = set(psutil.Process().children()) - before
        assert "TOKENIZERS_PARALLELISM" not in child.environ()
        child.kill()
        with pytest.raises(UserError, match="process ended"):
            tokenizer.encode_documents(["a"])
