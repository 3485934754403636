import json

import numpy as np
import pytest

import lmscale
from lmscale import encoder
from lmscale.cli import execute
from lmscale.errors import UserError
from lmscale.report import build
from tests.hub import peers
from tests.tiny_models import hub_folder

TEXTS = ["the [MASK] sat on [MASK]", ("the cat", "sat [MASK] there"), "[MASK]"] * 3


def each_alone(transformers, folder, peer, texts):
    """Their tokens and outputs, with no padding."""
    import torch

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for text in texts:
        given = tokenizer(*[text] if isinstance(text, str) else text, return_tensors="pt")
        if peer.config.model_type == "gpt2":
            given.pop("token_type_ids", None)
        with torch.no_grad():
            outputs = peer(**given, output_hidden_states=True)
        yield [tokenizer.decode([token]) for token in given.input_ids[0]], outputs


@pytest.fixture(scope="module")
def bert(transformers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return folder, peers.save_peer(transformers, folder, "Bert", "ForMaskedLM")


def test_packed_texts_get_the_vectors_and_guesses_that_transformers_gives_each(
    bert, transformers, monkeypatch
):
    monkeypatch.setattr(encoder, "PORTION", 4)
    model = lmscale.load(bert[0])
    ours = zip(model.tokens(TEXTS), model.embed(TEXTS), model.fill_mask(TEXTS, top_k=3), strict=True)
    for (tokens, vectors, masks), (spelt, theirs) in zip(
        ours, each_alone(transformers, *bert, TEXTS), strict=True
    ):
        assert tokens == spelt
        np.testing.assert_allclose(vectors, theirs.hidden_states[-1][0], atol=1e-4)
        chances = theirs.logits[0, [token == "[MASK]" for token in spelt]].softmax(-1)
        best = chances[:, : model.tokenizer.vocab_size].topk(3)
        np.testing.assert_allclose([[chance for _, chance in mask] for mask in masks], best.values, rtol=1e-4)
        assert [mask[0].token for mask in masks] == [
            model.tokenizer.backend.id_to_token(token) for token in best.indices[:, 0].tolist()
        ]
    assert model.embed([]) == []
    assert model.embed(["cat " * 99], truncate=True)[0].shape == (24, 16)


@pytest.mark.parametrize("family", ["Bert", "GPT2"])
def test_classify_gives_the_probabilities_of_transformers(family, transformers, tmp_path):
    peer = peers.save_peer(transformers, tmp_path, family, "ForSequenceClassification")
    texts = ["the cat sat", ("the mat", "too"), "a"]
    answers = lmscale.load(tmp_path).classify(texts)
    for ours, (_, theirs) in zip(answers, each_alone(transformers, tmp_path, peer, texts), strict=True):
        assert ours == pytest.approx(
            dict(zip(peers.LABELS, theirs.logits[0].softmax(-1).tolist(), strict=True)), abs=1e-5
        )
        assert list(ours.values()) == sorted(ours.values(), reverse=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.fill_mask(["[MASK]", "none"]), r"texts\[1\] has no mask.*\[MASK\]"),
        (lambda model: model.fill_mask(["[MASK]"], top_k=0), "top_k"),
        (lambda model: model.embed(["cat " * 23]), "23 tokens, but the model has room for 22"),
        (lambda model: model.embed("a text"), "Pass a list"),
        (lambda model: model.embed([("a", "b", "c")]), "Pass a list"),
        (lambda model: model.classify(["a"]), "needs a classes head"),
        (lambda model: model.score([("a", "b")]), "no language model"),
        (lambda model: model.generate(["a"]), "no language model"),
    ],
)
def test_mistakes_are_named(call, message, bert):
    with pytest.raises(UserError, match=message):
        call(lmscale.load(bert[0]))


@pytest.mark.parametrize(
    ("job", "options"), [("evaluate", ["--config.eval.tasks=rule_copy"]), ("generate", [])]
)
def test_the_commands_for_language_models_refuse_an_encoder(job, options, bert, tmp_path, capsys):
    workdir = [f"--workdir={tmp_path}"] if job == "evaluate" else []
    assert execute([f"--config={job}.py:{bert[0]}", *workdir, *options]) == 2
    assert "is an encoder" in capsys.readouterr().err


def test_a_lora_run_answers_as_it_was_scored_and_so_does_its_export(
    transformers, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(build, "write_report", lambda *_: None)
    texts, run, out = ["aaa", "b b", "ab"], tmp_path / "run", tmp_path / "out"
    data = tmp_path / "data.csv"
    data.write_text("text,label\n" + "".join(f"{text},{'xy'[n % 2]}\n" for n, text in enumerate(texts * 4)))
    options = [f"--config.files.{name}={data}" for name in ("train", "dev")]
    options += ["--config.task=classes", "--config.trained=lora", "--config.epochs=2"]
    assert (
        execute([f"--config=finetune.py:{hub_folder(tmp_path / 'gpt')}", f"--workdir={run}", *options]) == 0
    )
    assert execute([f"--config=export.py:{run}", f"--workdir={out}"]) == 0

    lines = next(run.glob("*/predictions/dev.jsonl")).read_text().splitlines()[:3]
    scored = [pytest.approx(json.loads(line)["probabilities"], abs=1e-4) for line in lines]
    assert lmscale.load(run).classify(texts) == scored
    assert lmscale.load(out).classify(texts) == scored
    answers = transformers.pipeline("text-classification", str(out), top_k=None)(texts, batch_size=3)
    assert [{each["label"]: each["score"] for each in answer} for answer in answers] == scored
    assert execute([f"--config=generate.py:{run}"]) == 2
    assert "no language model" in capsys.readouterr().err
