"""Which runs share a law."""

import itertools

import pytest

from lmscale import results
from lmscale.report import fit_file
from lmscale.report.fits import fit_sweep
from lmscale.report.sweep import read_sweep

SIZES = (10**7, 10**8, 10**9)


def add_ladder(workdir, prefix="", exponent=0.1, **fields):
    for n in SIZES:
        workdir.add(f"{prefix}{n}", n, loss=(1e13 / n) ** exponent, size=str(n), **fields)


def fits_of(workdir):
    return fit_sweep(read_sweep(workdir.path))


def exponents(fits):
    return {f.name: f.analysis.laws["kaplan_params"].coefficients["alpha_N"].value for f in fits.families}


def test_runs_that_differ_in_a_swept_setting_share_no_law(workdir):
    add_ladder(workdir, "a", 0.1, variant={"optimizer.learning_rate": 0.01})
    add_ladder(workdir, "b", 0.2, variant={"optimizer.learning_rate": 0.010000001})
    fits = fits_of(workdir)
    assert list(exponents(fits).values()) == pytest.approx([0.1, 0.2])
    assert "alpha" not in fit_file.content(fits)


def test_runs_on_other_data_share_no_law_although_no_sweep_says_so(workdir):
    for source, exponent in {"web": 0.1, "code": 0.2}.items():
        add_ladder(workdir, source, exponent)
        for n in SIZES:
            results.write_versioned(workdir.path / f"{source}{n}" / "config.json", {"corpus": source})
    assert exponents(fits_of(workdir)) == pytest.approx({"corpus = web": 0.1, "corpus = code": 0.2})


def test_lengths_seeds_and_widths_are_pooled(workdir):
    for n, d, seed in itertools.product(SIZES, (10**9, 10**10, 10**11), (0, 1)):
        variant = {"train.tokens": d, "seed": seed, "model.width": n}
        workdir.add(f"{n}-{d}-{seed}", n, d, size="base", seed=seed, variant=variant)
    content = fit_file.content(fits_of(workdir))
    assert (content["alpha"], content["beta"]) == pytest.approx((0.34, 0.28), abs=1e-4)
    assert len(content["groups"][0]["laws"]["chinchilla"]["points"]) == 9


def test_diverged_failed_unfinished_and_imported_runs_are_left_out_by_name(workdir):
    add_ladder(workdir)
    for status in ("diverged", "failed", "running"):
        workdir.add(status, 3 * 10**8, loss=9.0, status=status)
    workdir.add("imported", 3 * 10**8, tokens=None)
    fits = fits_of(workdir)
    assert exponents(fits) == pytest.approx({"": 0.1})
    assert {name for name, _ in fits.left_out} == {"diverged", "failed", "running", "imported"}


def test_a_held_out_run_and_its_other_seeds_are_only_forecast(workdir):
    add_ladder(workdir)
    for seed in (0, 1):
        workdir.add(f"big-{seed}", 10**10, loss=1.1 * 1e3**0.1, size="big", seed=seed, variant={"seed": seed})
    workdir.describe(holdout=("big-0", "misspelt"))
    fits = fits_of(workdir)
    (forecast,) = fit_file.content(fits)["groups"][0]["laws"]["kaplan_compute"]["held_out"]
    assert forecast["relative_error"] == pytest.approx(1 / 1.1 - 1)
    assert forecast["times_the_compute_fitted"] == pytest.approx(10)
    assert fits.unknown_holdouts == ["misspelt"]


@pytest.mark.parametrize(
    ("count", "scale", "words"), [("total", 1e13, "with "), ("no_embedding", 5e12, "without ")]
)
def test_a_fit_uses_and_names_the_chosen_parameter_count(workdir, count, scale, words):
    add_ladder(workdir)
    workdir.describe(params=count)
    content = fit_file.content(fits_of(workdir))
    assert content["groups"][0]["laws"]["kaplan_params"]["coefficients"]["N_c"] == pytest.approx(scale)
    assert words + "embeddings" in content["parameter_count"]
    assert "causal" in content["flop_count"]
