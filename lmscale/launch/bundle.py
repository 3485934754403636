"""What travels to the cluster: the code that is running, the config and, for a TPU, small inputs."""

import ast
import dataclasses
import glob
import hashlib
import importlib.metadata
import os
import pathlib
import re
import tomllib
from collections.abc import Iterator, Sequence

from lmscale.errors import UserError
from lmscale.files import fingerprint
from lmscale.launch.job import LaunchJob

Files = dict[str, pathlib.Path]  # path in the bundle -> file on this machine

PACKAGE = pathlib.Path(__file__).resolve().parent.parent
CODE_SUFFIXES = (".py", ".typed", ".html", ".css", ".js", ".sh", ".csv")  # what a wheel would hold
MAX_INPUT_BYTES = 200_000_000
TPU_EXTRAS = ("tpu", "gcs")


def code_files(config_file: pathlib.Path) -> Files:
    """A folder to put on PYTHONPATH. The config lies in it at `config_path(config_file)`."""
    files = _sources(PACKAGE, "lmscale")
    if _checkout_project():
        for name in ("lmscale/configs", "configs"):  # a checkout's configs are importable by both names
            files |= _sources(PACKAGE.parent / "configs", name)
    files[config_path(config_file)] = config_file
    _add_imports(config_file, (config_file.parent, pathlib.Path.cwd()), files)
    return files


def code_names(config_file: pathlib.Path) -> list[str]:
    """`code_files` in a few words, for the user to agree to."""
    imported = (name for name in code_files(config_file) if not name.startswith(("lmscale/", "configs/")))
    return ["lmscale", config_file.name, *imported]


def config_path(config_file: pathlib.Path) -> str:
    return f"configs/{config_file.name}"


def digest(files: Files) -> str:
    return fingerprint({name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in files.items()})


def require_inputs(job: LaunchJob) -> None:
    """A cluster would say so only after the queue and the installation, and be paid for both."""
    for value in job.local_inputs:
        if next(_input_files(os.path.expanduser(value)), None) is None:
            raise UserError(
                f"{value} matches no file on this machine, so the cluster would not find it either."
            )


def with_inputs(job: LaunchJob) -> tuple[LaunchJob, Files]:
    """The files for the remote working folder, and the job with its paths pointing at them."""
    files: Files = {}
    size = 0
    advice = "copy it to your bucket with `gcloud storage cp --recursive` and give its gs:// path"
    for value in dict.fromkeys(job.local_inputs):
        local = os.path.expanduser(value)
        moves = os.path.isabs(local) or ".." in pathlib.PurePath(local).parts
        if moves:
            moved = _renamed(job, value, _below_root(local))
            if moved == job:
                raise UserError(f"a TPU VM cannot see {value}: give it as a flag, or {advice}")
            job = moved
        for path in _input_files(local):
            size += path.stat().st_size
            if size > MAX_INPUT_BYTES:
                raise UserError(f"{value} takes local inputs past {MAX_INPUT_BYTES // 10**6} MB: {advice}")
            files[_below_root(path) if moves else path.as_posix()] = path
    return job, files


def tpu_requirements(packages: Sequence[str]) -> list[str]:
    """Pinned, so that a slice made next week computes with the libraries that were tried here."""
    declared = _declared_requirements()
    pins = []
    for name in sorted({*map(_package_name, declared)} - {*map(_package_name, packages)}):
        installed = next(iter(importlib.metadata.distributions(name=name)), None)
        if installed and re.fullmatch(r"[\d.]+", installed.version):  # a nightly build is not on PyPI
            pins.append(f"{name}=={installed.version}")
    return [*declared, *pins, *packages]


def _package_name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0].lower().replace("_", "-")


def _declared_requirements() -> list[str]:
    if project := _checkout_project():
        lines = (PACKAGE.parent / "requirements.txt").read_text().splitlines()
        extras = [line for extra in TPU_EXTRAS for line in project["optional-dependencies"][extra]]
        return [line for line in lines if line.strip() and not line.startswith("#")] + extras
    requirements = []
    for line in importlib.metadata.requires("lmscale") or ():
        extra = re.search(r"""\s*;\s*extra == ["'](\w+)["']$""", line)
        if extra and extra[1] in TPU_EXTRAS:
            requirements.append(line[: extra.start()])
        elif "extra ==" not in line:
            requirements.append(line)
    return requirements


def _checkout_project() -> dict | None:
    pyproject = PACKAGE.parent / "pyproject.toml"
    project = tomllib.loads(pyproject.read_text()).get("project", {}) if pyproject.exists() else {}
    return project if project.get("name") == "lmscale" else None


def _visible_files(folder: pathlib.Path) -> Iterator[pathlib.Path]:
    """Leaves out hidden files and folders: .git, .venv and .env among them."""
    for name in glob.iglob("**", root_dir=folder, recursive=True):
        if (folder / name).is_file():
            yield folder / name


def _sources(folder: pathlib.Path, name: str) -> Files:
    paths = (path for path in _visible_files(folder) if path.suffix in CODE_SUFFIXES)
    return {f"{name}/{path.relative_to(folder).as_posix()}": path for path in paths}


def _add_imports(source: pathlib.Path, roots: tuple[pathlib.Path, ...], files: Files) -> None:
    """Adds the user's own modules that `source` imports, and none of their neighbours."""
    modules: list[str] = []
    for node in ast.walk(ast.parse(source.read_bytes())):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = ""
            if node.level:
                name = next(name for name, path in files.items() if path == source)
                package = ".".join(name.split("/")[: -node.level])
            modules += [".".join(filter(None, (package, node.module, alias.name))) for alias in node.names]
    for parts in (module.split(".") for module in modules):
        stems = ["/".join(parts[:length]) for length in range(1, len(parts) + 1)]
        for name in (stem + ending for stem in stems for ending in (".py", "/__init__.py")):
            for root in roots:
                if name not in files and (root / name).is_file():
                    files[name] = root / name
                    _add_imports(root / name, roots, files)


def _input_files(pattern: str) -> Iterator[pathlib.Path]:
    matches = [pattern] if os.path.exists(pattern) else glob.iglob(pattern, recursive=True)
    for path in map(pathlib.Path, matches):
        yield from _visible_files(path) if path.is_dir() else [path]


def _below_root(path: str | pathlib.Path) -> str:
    return "root" + os.path.abspath(path)


def _renamed(job: LaunchJob, old: str, new: str) -> LaunchJob:
    """Replaces a path where it is a flag's whole value, one item of a list or a mixture, or a function's file."""

    def rename(text: str) -> str:
        return re.sub(rf"(?<![^=,: ]){re.escape(old)}(?= *,| *\Z|:\w+(,|\Z))", lambda _: new, text)

    argument = job.config_argument and rename(job.config_argument)
    return dataclasses.replace(job, arguments=tuple(map(rename, job.arguments)), config_argument=argument)
