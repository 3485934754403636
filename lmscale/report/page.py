"""report.html: one file, which fetches nothing."""

import base64
import hashlib
import importlib.resources
from collections.abc import Sequence
from typing import Any

import jinja2

from lmscale.report import examples, notation, scores
from lmscale.report.fits import Fits
from lmscale.report.scores import Task
from lmscale.report.style import Plot
from lmscale.report.sweep import Sweep, describe_variant, final_loss, group_by, is_finite
from lmscale.results import Score
from lmscale.scaling.analysis import APPROACHES, TITLES


def render(sweep: Sweep, fits: Fits, measured: Sequence[Plot], fitted: Sequence[Plot]) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lmscale.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        si=notation.count,
        scientific=notation.scientific,
        number=notation.number,
        percent=notation.percent,
        signed_percent=notation.signed_percent,
        shots=notation.shots,
        base64=lambda content: base64.b64encode(content).decode(),
        variant=describe_variant,
        final_loss=final_loss,
        cell=_cell,
    )
    environment.tests.update(finite=is_finite, truncated=scores.is_truncated)
    script = importlib.resources.files("lmscale.report").joinpath("page.js").read_text("utf-8")
    started = {run.name for run in sweep.runs}
    page = environment.get_template("page.html").render(
        sweep=sweep,
        title=sweep.workdir.name or "Report",
        fits=fits,
        measured=measured,
        fitted=fitted,
        waiting=[name for name in sweep.experiment.runs if name not in started],
        synthetic=sorted({score.task for run in sweep.runs for score in run.scores if score.synthetic}),
        score_tables=_score_tables(sweep),
        held_out=_held_out(sweep),
        examples=examples.examples(sweep.pretraining),
        script=script,
        script_hash=hashlib.sha256(script.encode()).digest(),
        TITLES=TITLES,
        APPROACHES=APPROACHES,
    )
    return page.encode(errors="replace")  # a model's text can hold half a surrogate pair


def _cell(value: Any) -> str:
    return (
        notation.number(value)
        if isinstance(value, float) and is_finite(value)
        else examples.shown(str(value))
    )


def _held_out(sweep: Sweep) -> list[tuple[str, Score]]:
    """Validation metrics, unless the table of runs already has them all."""
    found = [(run.name, s) for run in sweep.finished for s in run.scores if s.task == "validation"]
    return found if {s.metric for _, s in found} - {"val_loss", "val_bits_per_byte"} else []


def _score_tables(sweep: Sweep) -> dict[Task, dict[str, Any]]:
    """For the mean and each task: its shot counts, and each run's headline score at each of them."""
    tasks, shots = scores.common_ground(sweep.pretraining.finished)
    found: list[tuple[str, Score]] = [
        (run.name, Score(scores.MEAN, mean.shots, "accuracy", mean.value, mean.stderr, mean.baseline))
        for run in sweep.pretraining.finished
        for mean in scores.mean_over_tasks(run, tasks, shots)
        if len(tasks) > 1
    ]
    found += [
        (run.name, s) for run in sweep.finished for s in run.scores if s.primary and s.task != "validation"
    ]
    return {
        task: {
            "shots": sorted({score.shots for _, score in own}, key=lambda shots: shots or 0),
            "first": own[0][1],
            "runs": {
                name: {score.shots: score for _, score in same}
                for name, same in group_by(own, lambda pair: pair[0]).items()
            },
        }
        for task, own in group_by(found, lambda pair: Task.of(pair[1])).items()
    }
