"""What each figure draws, read back from its axes."""

import math

import numpy as np
import pytest

from lmscale.report import law_plots, loss_plots, optimum_plots, progress_plots, score_plots, style
from lmscale.report.fits import fit_sweep
from lmscale.report.sweep import read_sweep
from lmscale.results import Score


@pytest.fixture
def draw(workdir, monkeypatch):
    """Each plot's axes by its name, without the cost of rendering."""
    monkeypatch.setattr(style, "finish", lambda figure, legend, name, title, caption: (name, figure.axes))

    def draw(plots, with_fits=False):
        sweep = read_sweep(workdir.path)
        with style.house_style():
            return dict(plots(sweep, fit_sweep(sweep)) if with_fits else plots(sweep))

    return draw


def series(ax):
    """The points of each line that has error bars."""
    return [container.lines[0].get_xydata().tolist() for container in ax.containers]


def marked(ax, marker):
    return [x for line in ax.lines if line.get_marker() == marker for x in line.get_xdata()]


def accuracy(task, shots, value, stderr=0.03):
    return Score(task, shots, "acc", value, stderr, 0.25, "gpt3", primary=True)


def test_mean_accuracy_is_over_the_tasks_that_every_run_has(workdir, draw):
    workdir.add(
        "s", 1000, scores=[accuracy(t, k, v + k / 8) for t, v in (("a", 0.25), ("b", 0.5)) for k in (0, 1)]
    )
    scores = [accuracy(t, k, v + k / 8) for t, v in (("a", 0.5), ("b", 0.75), ("extra", 0)) for k in (0, 1)]
    workdir.add("l", 9000, scores=[*scores, Score("text", None, "bits_per_byte", 3.0, primary=True)])
    plots = draw(score_plots.score_plots)
    (ax,) = plots["accuracy_vs_parameters"]
    assert series(ax) == [[[1000, 37.5], [9000, 62.5]], [[1000, 50], [9000, 75]]]
    assert series(plots["accuracy_vs_demonstrations"][0]) == [[[0, 37.5], [1, 50]], [[0, 62.5], [1, 75]]]
    assert [ax.get_title() for ax in plots["tasks_vs_parameters"]] == ["a", "b", "extra", "text"]
    bar = ax.containers[0].lines[2][0].get_segments()[0]
    assert np.ptp(bar[:, 1]) / 2 == pytest.approx(3 / math.sqrt(2))
    assert list(ax.lines[-1].get_ydata()) == [25, 25]


@pytest.mark.parametrize("overlay", [False, True])
def test_gpt3s_curves_are_drawn_on_request(workdir, draw, overlay):
    workdir.add("gpt2", 124_000_000, tokens=None, scores=[accuracy("lambada", 0, 0.33)])
    workdir.describe(gpt3_overlay=overlay)
    (ax,) = draw(score_plots.score_plots)["accuracy_vs_parameters"]
    assert any([175e9, 86.4] in line.get_xydata().tolist() for line in ax.lines) == overlay


def test_loss_against_the_learning_rate_marks_each_sizes_best_and_the_diverged(workdir, draw):
    for size, params, best in (("narrow", 1000, 0.02), ("wide", 9000, 0.01)):
        for rate in (0.005, 0.01, 0.02, 0.04):
            status = "diverged" if rate > 3 * best else "finished"
            loss, variant = 3 + abs(math.log2(rate / best)), {"optimizer.learning_rate": rate}
            workdir.add(f"{size}{rate}", params, loss=loss, size=size, status=status, variant=variant)
    (ax,) = draw(loss_plots.against_settings)["loss_vs_optimizer_learning_rate"]
    assert series(ax) == [[[0.005, 5], [0.01, 4], [0.02, 3], [0.04, 4]], [[0.005, 4], [0.01, 3], [0.02, 4]]]
    assert [line.get_xdata()[0] for line in ax.lines if line.get_mfc() == "none"] == [0.02, 0.01]
    assert marked(ax, "x") == [0.04]
    assert ax.get_xscale() == "log"


def test_a_setting_that_is_no_number_is_drawn_by_name(workdir, draw):
    for clip, loss in ((None, 4.0), (1.0, 3.0)):
        workdir.add(f"run{clip}", 1000, loss=loss, size="s", variant={"optimizer.clip_norm": clip})
    (ax,) = draw(loss_plots.against_settings)["loss_vs_optimizer_clip_norm"]
    assert [label.get_text() for label in ax.get_xticklabels()] == ["1.0", "None"]
    assert series(ax) == [[[0, 3], [1, 4]]]


def test_tokenizers_are_compared_in_bits_per_byte(workdir, draw):
    for pieces, loss, bits in ((1000, 3.0, 2.0), (8000, 4.0, 1.5)):
        scores = [Score("validation", None, "val_bits_per_byte", bits)]
        workdir.add(
            str(pieces), 1000, scores=scores, loss=loss, size="s", variant={"data.vocab_size": pieces}
        )
    (ax,) = draw(loss_plots.against_settings)["loss_vs_data_vocab_size"]
    assert series(ax) == [[[1000, 2], [8000, 1.5]]]


def test_scores_during_training_end_with_the_final_score(workdir, draw):
    workdir.add("s", 1000, 4000, scores=[accuracy("a", 0, 0.75)])
    assert not draw(progress_plots.scores_during_training)
    workdir.log("s", [{"step": 1, "tokens": 1000, "scores": [vars(accuracy("a", 0, 0.5))]}])
    (ax,) = draw(progress_plots.scores_during_training)["accuracy_during_training"]
    assert series(ax) == [[[1000, 50], [4000, 75]]]


def test_isoflop_minima_and_the_frontier_lie_where_the_law_puts_them(workdir, draw):
    for flops in (1e18, 1e19, 1e20):
        for params in (20_000_000, 80_000_000, 320_000_000, 1_280_000_000, 5_120_000_000):
            variant = {"train.flops": flops}
            workdir.add(
                f"{params}-{flops}", params, round(flops / 6 / params), size=str(params), variant=variant
            )

    def best(flops):
        return (0.34 * 400 / (0.28 * 410)) ** (1 / 0.62) * (flops / 6) ** (0.28 / 0.62)

    (ax,) = draw(optimum_plots.optimum_plots, with_fits=True)["isoflop"]
    assert marked(ax, "D") == pytest.approx([best(flops) for flops in (1e18, 1e19, 1e20)], rel=0.15)
    flops, losses = draw(law_plots.law_plots, with_fits=True)["frontier"][0].lines[0].get_data()
    assert losses == pytest.approx(workdir.law(best(flops), flops / 6 / best(flops)), rel=1e-4)
