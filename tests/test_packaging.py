import pathlib
import tomllib

from tests.commands import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]


def test_the_wheel_lists_every_package():
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in (ROOT / "lmscale").rglob("*.py")}
    assert set(PROJECT["packages"]) == found | {"lmscale.configs"}


def test_the_wheel_takes_every_data_file():
    others = [path for path in (ROOT / "lmscale").rglob("*.*") if path.suffix not in (".py", ".pyc")]
    patterns = PROJECT["package-data"]["*"]
    assert others and all(
        any(pathlib.PurePath(path).match(pattern) for pattern in patterns) for path in others
    )
