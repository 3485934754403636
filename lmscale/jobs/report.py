"""`--report`: the tables, plots and page again, from a workdir's files alone."""

import dataclasses
import logging
from collections.abc import Mapping

from etils import epath

from lmscale import results
from lmscale.errors import UserError
from lmscale.jobs.configuring.fields import build
from lmscale.report.build import ReportSettings, build_report

logger = logging.getLogger(__name__)


def rebuild(workdir: epath.Path, overrides: Mapping[str, str]) -> None:
    """Of the overrides only `report.*` count, so the flag can be added to the command that made the folder."""
    experiment = results.read_experiment(workdir)
    if experiment is None:
        raise UserError(
            f"{workdir} holds no experiment: it has no experiment.json. Give its folder as --workdir."
        )
    changes = {
        name.removeprefix("report."): value for name, value in overrides.items() if name.startswith("report.")
    }
    if changes:
        report = dataclasses.asdict(build(ReportSettings, {**experiment.report, **changes}))
        results.write_experiment(workdir, dataclasses.replace(experiment, report=report))
    build_report(workdir)
    logger.info("Report: %s", workdir / "report.html")
