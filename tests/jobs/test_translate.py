import dataclasses
import json

import pytest
import sacrebleu
from etils import epath

from lmscale import cli, results
from lmscale.data import builtin_pairs
from lmscale.jobs import pretrain, translate
from lmscale.jobs.configuring.config_file import load_config
from lmscale.jobs.configuring.request import Request
from lmscale.jobs.configuring.sweep import expand
from lmscale.parallel.mesh import this_machine


def planned(config, job):
    request = Request(load_config(config).values, epath.Path(), {"data.source": "text"})
    (point,) = expand(request, job.settings, job.defaults)
    return point.settings, job.plan(point.settings, this_machine())


def test_the_rate_is_the_papers_formula():
    settings, plan = planned("transformer.py:base", translate.JOB)
    rates = {
        step: settings.optimizer.learning_rate * plan.schedule.rate(step) for step in (1, 999, 4000, 100_000)
    }
    assert rates == pytest.approx({t: 512**-0.5 * min(t**-0.5, t * 4000**-1.5) for t in rates})
    assert rates[4000] == pytest.approx(6.99e-4, abs=5e-7)


@pytest.mark.parametrize(
    ("config", "count"),
    [
        # The released checkpoints, less the two rows of each position table that no token reads.
        ("bart.py:base", 139_420_416 - 4 * 768),
        ("bart.py:large", 406_291_456 - 4 * 1024),
        # torch.nn.Transformer without its two final norms, and one table. The paper says 65M and 213M.
        ("transformer.py:base", 44_140_544 - 4 * 512 + 37_000 * 512),
        ("transformer.py:big", 176_361_472 - 4 * 1024 + 37_000 * 1024),
        # The same blocks as that, with learned positions and normalised embeddings. The paper gives no count.
        ("mass.py:base", 176_361_472 + (60_000 + 2 * 512) * 1024),
    ],
)
def test_sizes_have_their_published_parameters(config, count):
    job = translate.JOB if config.startswith("transformer") else pretrain.JOB
    assert planned(config, job)[1].workload.params.total == count


def test_a_run_on_two_files_learns_and_its_scores_are_sacrebleus_of_the_files_that_it_writes(tmp_path):
    pairs = list(
        dict.fromkeys(tuple(" ".join(text.split()[:5]) for text in pair) for pair in builtin_pairs.pairs())
    )
    for name, side in ("en", 0), ("fr", 1):
        (tmp_path / f"train.{name}").write_text("\n".join(pair[side] for pair in pairs[30:3000]))
    (tmp_path / "test.jsonl").write_text("\n".join(json.dumps({"en": en, "fr": fr}) for en, fr in pairs[:30]))
    settings = {
        "data.source": f"{tmp_path}/train.en,{tmp_path}/train.fr",
        "data.test_source": tmp_path / "test.jsonl",
        "data.columns": "en,fr",
        **{"model.layers": 1, "model.encoder_layers": 1, "model.width": 32, "model.context": 16},
        **{"train.steps": 120, "train.batch_size": 16, "optimizer.learning_rate": 0.01},
        **{"eval.beams": 2, "report.bootstrap": 100},
    }
    overrides = [f"--config.{name}={value}" for name, value in settings.items()]
    assert not cli.execute(["--config=transformer.py:tiny", f"--workdir={tmp_path / 'out'}", *overrides])

    folder = epath.Path(tmp_path / "out" / "tiny")
    scores = {score.metric: dataclasses.asdict(score) for score in results.read_summary(folder).scores}
    assert scores["val_loss"]["value"] < scores["val_loss"]["baseline"] - 1
    sources, references, translations = (
        (folder / f"{name}.txt").read_text().splitlines()
        for name in ("sources", "references", "translations")
    )
    assert list(zip(sources, references, strict=True)) == pairs[:30]
    for name, metric in ("bleu", sacrebleu.corpus_bleu), ("chrf", sacrebleu.corpus_chrf):
        assert scores[name]["value"] == pytest.approx(metric(translations, [references]).score)
        assert scores[name]["baseline"] == pytest.approx(metric(sources, [references]).score)
        assert scores[name]["value"] > scores[name]["baseline"]
