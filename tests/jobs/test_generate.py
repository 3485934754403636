import sys

import pytest

import lmscale
from lmscale import cli
from lmscale.evaluation.model import Model
from tests.tiny_models import hub_folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return hub_folder(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def generate(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(**settings):
        flags = [f"--config.{name}={value}" for name, value in settings.items()]
        code = cli.execute([f"--config=generate.py:{model}", *flags])
        return code, *capsys.readouterr()

    return run


def test_it_prints_the_prompt_as_typed_and_the_greedy_continuation(generate, model, tmp_path):
    prompt = r"[b]1,\n"
    (continuation,) = lmscale.load(model).generate([prompt], 24)
    assert continuation
    assert generate(prompt=prompt)[:2] == (0, f"{prompt}{continuation}\n")
    assert not list(tmp_path.iterdir())


def test_asking_for_samples_samples(generate):
    _, printed, _ = generate(prompt="Once", samples=3)
    assert len(set(printed.split("\n---\n"))) == 3
    assert generate(prompt="Once", samples=3)[1] == printed
    assert generate(prompt="Once", samples=3, seed=1)[1] != printed


def test_stop_strings_take_escapes_and_a_terminal_gets_no_control_codes(generate, monkeypatch):
    stops = []
    monkeypatch.setattr(Model, "generate", lambda *args, **_: stops.extend(args[3]) or ["\x1b[2J\n"])
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert generate(stop=r"\nQ:,\c ,\\n")[1] == "\\x1b[2J\n\n"
    assert stops == ["\nQ:", ", ", "\\n"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": ""}, "Name a model"),
        ({"max_tokens": 48}, "context of 48"),
        ({"samples": 2, "temperature": 0}, "all samples are the same"),
        ({"samples": "1e9"}, "samples must be from 1"),
        ({"stop": ","}, r"write \c"),
    ],
)
def test_mistakes_are_one_line(generate, settings, message):
    code, printed, error = generate(**settings)
    assert (code, printed, error.count("\n")) == (2, "", 1)
    assert message in error
