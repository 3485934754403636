"""Reports of runs that are not a family of causal models."""

from lmscale.report.build import build_report
from lmscale.report.fits import fit_sweep
from lmscale.report.sweep import read_sweep
from lmscale.results import Curve, Score, Table


def test_only_pre_trained_runs_of_one_objective_share_a_law(workdir):
    for index in range(3):
        workdir.add(f"causal{index}", 10 ** (5 + index))
        workdir.add(f"masked{index}", 10 ** (5 + index), objective="masked")
    workdir.add("tuned", 10**5, job="finetune", objective="classes")
    families = fit_sweep(read_sweep(workdir.path).pretraining).families
    assert [sorted(point.name for point in family.analysis.points) for family in families] == [
        [f"{objective}{index}" for index in range(3)] for objective in ("causal", "masked")
    ]


def test_curves_tables_and_held_out_metrics_are_shown_as_text(workdir):
    scores = [
        Score("validation", None, "val_acc", 0.75, 0.01, 0.5),
        Score("t", None, "acc", 0.5, primary=True),
    ]
    table = Table("Samples", ["prompt", "reward"], [["<script>x</script>", 0.12345]])
    curve = Curve("kl", "reward", "KL", "Reward")
    workdir.add("ppo", 1000, scores=scores, job="ppo", objective="ppo", curves=(curve,), tables=(table,))
    workdir.log("ppo", [{"step": step, "kl": step / 2, "reward": step, "loss": -step} for step in (1, 2, 3)])
    build_report(workdir.path)
    page = (workdir.path / "report.html").read_text()
    assert "&lt;script&gt;x" in page and "val_acc" in page and "Scaling laws" not in page
    drawn = {path.stem for path in (workdir.path / "plots").glob("*.png")}
    assert drawn == {"reward_vs_kl", "loss_vs_step_by_run", "scores_by_run"}
