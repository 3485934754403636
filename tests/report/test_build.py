"""The files that build_report leaves."""

import csv
import html.parser
import io
import shutil
import subprocess

import pytest

from lmscale.errors import UserError
from lmscale.report.build import build_report
from lmscale.results import Score

MARKUP = '_</pre></script><img src=x onerror="alert(1)">$\\frac{$ {{ 7*7 }}'


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.text, self.tags = "", []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def build(workdir):
    build_report(workdir.path)
    return Page((workdir.path / "report.html").read_text())


def rows(workdir):
    return list(csv.DictReader(io.StringIO((workdir.path / "results.csv").read_text())))


def plots(workdir):
    return {path.name for path in (workdir.path / "plots").iterdir() if not path.name.startswith(".")}


def scored(workdir, run, task="copy", value=0.5, prompt="cat=", prediction="dog", shots=(0,)):
    record = {"prompt": prompt, "prediction": prediction, "answers": ["cat"], "metrics": {"acc": 0.0}}
    records = workdir.records(run, "items.jsonl.gz", [record])
    return [Score(task, k, "acc", value, 0.01, 0.1, "gpt3", True, 1, k, True, records) for k in shots]


def test_a_sweep_gets_its_table_plots_laws_and_an_offline_page(workdir):
    for name, params, value in (("s", 10**6, 0.2), ("m", 10**7, 1 / 3), ("l", 10**8, 0.5)):
        workdir.add(name, params, scores=scored(workdir, name, value=value, shots=(0, 5)), logged=20)
    workdir.describe(command="lmscale --config=mine.py", notes=("This is a trial.",))
    page = build(workdir)

    header = "run,params,tokens,flops,task,shots,metric,value,stderr,baseline,seed,protocol"
    assert (workdir.path / "results.csv").read_text().startswith(header)
    assert [float(row["value"]) for row in rows(workdir) if row["shots"] == "5"] == [0.2, 1 / 3, 0.5]
    for name in ("accuracy_vs_parameters", "accuracy_vs_demonstrations", "loss_vs_compute", "frontier"):
        assert (workdir.path / f"plots/{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (workdir.path / f"plots/{name}.pdf").read_bytes().startswith(b"%PDF")
    for words in ("tasks are synthetic: copy", "This is a trial.", "lmscale --config=mine.py", "cat=", "dog"):
        assert words in page.text
    links = [
        value for _, attributes in page.tags for key, value in attributes.items() if key in ("src", "href")
    ]
    assert links and all(link.startswith(("data:", "#")) for link in links)

    # Without its largest run the sweep has no law, and nothing of the old one may remain.
    (workdir.path / "plots/mine.png").write_text("")
    assert (workdir.path / "fit.json").exists()
    (workdir.path / "l").rmtree()
    assert "Needs at least 3" in build(workdir).text
    assert not (workdir.path / "fit.json").exists()
    assert plots(workdir) & {"frontier.png", "mine.png"} == {"mine.png"}


def test_mid_sweep_every_unfinished_run_is_named_and_has_no_score(workdir):
    workdir.describe(runs=("busy", "blown", "broken", "later"))
    assert "0 of 4 runs finished" in build(workdir).text
    workdir.add("busy", 10**6, status="running")
    workdir.log(
        "busy", [{"step": 1, "flops": 1e9, "loss": 5.0}, {"step": 2, "flops": 2e9, "loss": None}], '{"st'
    )
    workdir.add("blown", 10**7, status="diverged", reason="the loss is not finite")
    workdir.add("broken", 10**8, status="failed", reason="out of memory")
    text = build(workdir).text
    for words in (
        "Unfinished: busy",
        "Not started: later",
        "blown diverged",
        "broken failed",
        "out of memory",
    ):
        assert words in text
    assert rows(workdir) == []
    assert plots(workdir) == {"loss_vs_compute.png", "loss_vs_compute.pdf"}


def test_an_imported_checkpoint_needs_no_tokens_flops_or_records(workdir):
    scores = [Score("piqa", 0, "acc", 0.625, primary=True, records="gone.jsonl.gz")]
    workdir.add("gpt2", 124_439_808, tokens=None, scores=scores)
    text = build(workdir).text
    assert "62.5" in text
    assert "No law is fitted" in text
    assert "synthetic" not in text
    assert [(row["params"], row["tokens"], row["flops"]) for row in rows(workdir)] == [("124439808", "", "")]


def test_text_stays_text_in_the_page_the_plots_and_the_table(workdir):
    scores = scored(workdir, "=1+1", MARKUP, prompt=MARKUP, prediction=MARKUP + "\ud800\x00")
    workdir.add("=1+1", 1000, scores=scores, size=MARKUP, variant={"data.source": "@" + MARKUP})
    workdir.describe(command=MARKUP, notes=(MARKUP,))
    page = build(workdir)
    assert page.text.count(MARKUP) >= 6
    assert [tag for tag, _ in page.tags].count("script") == 1
    assert not any("onerror" in attributes for _, attributes in page.tags)
    row = rows(workdir)[-1]
    assert (row["run"], row["task"], row["data.source"]) == ("'=1+1", MARKUP, "'@" + MARKUP)


def test_prompts_can_be_kept_out_of_the_page(workdir):
    workdir.add("s", 1000, tokens=None, scores=scored(workdir, "s", prompt="private words"))
    workdir.describe(examples=0)
    assert "private words" not in build(workdir).text


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_shows_one_set_of_prompts_at_a_time(workdir, tmp_path_factory):
    workdir.add("s", 1000, tokens=None, scores=scored(workdir, "s", shots=(0, 1, 5)))
    build(workdir)
    command = ["chromium", "--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    command += [
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path_factory.mktemp('browser')}",
    ]
    command += ["--dump-dom", f"file://{workdir.path}/report.html"]
    page = Page(subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout)
    assert ["hidden" in attributes for tag, attributes in page.tags if tag == "section"] == [
        False,
        True,
        True,
    ]


def test_a_folder_without_an_experiment_is_refused(tmp_path):
    with pytest.raises(UserError, match="holds no experiment"):
        build_report(tmp_path)
