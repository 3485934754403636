"""Fits scaling laws to a table of runs: `python run.py --config=configs/fit.py:runs.csv`."""

import pathlib

from ml_collections import ConfigDict


def get_config(argument: str = "") -> ConfigDict:
    config = ConfigDict()
    config.job = "fit"
    config.name = "fit-" + (pathlib.PurePath(argument.removesuffix(".gz")).stem or "table")
    config.table = argument
    return config
