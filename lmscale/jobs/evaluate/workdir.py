"""The evaluate job's workdir: a folder for each model, and only comparable scores in its report."""

import dataclasses
import logging
from collections.abc import Sequence

from etils import epath

from lmscale import files, results
from lmscale.errors import UserError
from lmscale.loading import short_names
from lmscale.results import Experiment

logger = logging.getLogger(__name__)

ORIGIN_FILE = "model.json"
RESERVED = {"plots", "report.html", "results.csv", "experiment.json", "fit.json"}
# Without an experiment.json of ours, these are a model's, a run's or the user's.
OTHER_WORK = ("config.json", "summary.json", "*/summary.json", "*/checkpoints", "results.csv", "report.html")


def require_own(workdir: epath.Path) -> None:
    if workdir.exists() and not workdir.is_dir():
        raise UserError(f"--workdir={workdir} is a file. Give a folder.")
    experiment = results.read_experiment(workdir)
    if experiment and experiment.job != "evaluate":
        raise UserError(f"{workdir} belongs to a {experiment.job} job. Give evaluate a --workdir of its own.")
    if experiment or any(workdir.glob(f"*/{ORIGIN_FILE}")):
        return
    if found := [path for pattern in OTHER_WORK for path in workdir.glob(pattern)]:
        raise UserError(f"{workdir} holds other work ({found[0]}). Give evaluate a --workdir of its own.")


def begin(workdir: epath.Path, experiment: Experiment, origins: Sequence[str], scored_with: str) -> list[str]:
    """Records the command, and returns the name of each model's folder."""
    results.write_experiment(workdir, experiment)  # first, since it marks the workdir as ours
    names = _claim_folders(workdir, origins)
    for remnant in (path for name in names for path in (workdir / name).glob(f"evals/{files.PARTIAL}")):
        remnant.unlink()
    earlier = [name for name in _keep_comparable(workdir, scored_with) if name not in names]
    notes = (
        (f"From earlier commands, with the same tasks and settings: {', '.join(earlier)}.",)
        if earlier
        else ()
    )
    results.write_experiment(workdir, dataclasses.replace(experiment, runs=(*earlier, *names), notes=notes))
    return names


def _claim_folders(workdir: epath.Path, origins: Sequence[str]) -> list[str]:
    """Each model's folder: the one that it had before, or else its shortest name that is free."""
    owners = {
        path.parent.name: results.read_versioned(path)["origin"] for path in workdir.glob(f"*/{ORIGIN_FILE}")
    }
    names = {origin: name for name, origin in owners.items()}
    for origin in origins:
        if origin not in names:
            others = {name for other in origins if other != origin for name in short_names(other)}
            free = (name for name in short_names(origin) if _is_free(workdir / name))
            names[origin] = next(name for name in free if name not in others | RESERVED)
            results.write_versioned(workdir / names[origin] / ORIGIN_FILE, {"origin": origin})
    return [names[origin] for origin in origins]


def _is_free(folder: epath.Path) -> bool:
    """A process that was killed while it claimed the folder has left nothing in it that counts."""
    return not folder.exists() or (folder.is_dir() and all(x.match(files.PARTIAL) for x in folder.iterdir()))


def _keep_comparable(workdir: epath.Path, scored_with: str) -> list[str]:
    """Sets aside the summaries that were made another way, and names the models that remain."""
    kept = []
    for summary in results.read_summaries(workdir):
        if summary.scored_with == scored_with:
            kept.append(summary.name)
            continue
        folder = workdir / summary.name
        aside = folder / f"summary-{summary.scored_with}.json"
        (folder / "summary.json").replace(aside)
        logger.info(
            "%s was scored with other tasks or settings; those scores move to %s.", summary.name, aside
        )
    return kept
