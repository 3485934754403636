import importlib.metadata
import os
import pathlib
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from lmscale.errors import UserError
from lmscale.launch import bundle
from lmscale.launch.job import LaunchJob
from lmscale.parallel.hardware import parse_target

ROOT = pathlib.Path(__file__).parents[2]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def shipped(tpu):
    (archive,) = tpu.root.glob("buckets/bucket/sweep/.launch/code-*.tar.gz")
    with tarfile.open(archive) as tar:
        return set(tar.getnames())


def job_with(inputs, arguments=()):
    return LaunchJob(parse_target("v5e-8"), "gs://b/w", pathlib.Path("c.py"), None, arguments, (), inputs)


def test_only_the_code_its_imports_and_the_named_inputs_are_shipped(tpu):
    needed = {
        "sweep.py": "import json\nfrom lab.sizes import SMALL\n",
        "lab/__init__.py": "",
        "lab/sizes.py": "from . import widths\n",
        "lab/widths.py": "",
        "my corpus/a.txt": "relative",
        "../elsewhere/task.jsonl": "absolute",
    }
    private = [".env", ".git/config", "key.json", "notes.py", "lab/unused.py", "my corpus/.token"]
    write(tpu.home, needed | dict.fromkeys([*private, "../elsewhere/other.jsonl"], "PRIVATE"))
    tpu.environment["HF_TOKEN"] = "PRIVATE"
    task = str(tpu.root / "elsewhere/task.jsonl")
    tpu.change_job(local_inputs=("my corpus", task), arguments=(f"--config.eval.tasks=lambada,{task}",))
    code, output = tpu.run(dry_run=True)
    assert "PRIVATE" not in output
    assert "lab/widths.py" in output.partition("gcloud")[0]
    assert (code, tpu.run()[0]) == (0, 0)
    assert {name for name in shipped(tpu) if not name.startswith(("code/lmscale/", "code/configs/"))} == {
        "code/lab/__init__.py",
        "code/lab/sizes.py",
        "code/lab/widths.py",
        "inputs/my corpus/a.txt",
        f"inputs/root{task}",
    }
    start = tpu.starts[0]
    assert (start["folder"] / "my corpus/a.txt").read_text() == "relative"
    assert (start["folder"] / start["arguments"][5].rpartition(",")[2]).read_text() == "absolute"


def test_a_checkout_ships_every_file_of_the_package():
    if not (ROOT / ".git").exists():
        pytest.skip("needs git's list of files")
    names = subprocess.check_output(["git", "ls-files", "lmscale", "configs"], cwd=ROOT, text=True).split()
    assert set(names) <= set(bundle.code_files(ROOT / "lmscale/errors.py"))


def test_an_installed_wheel_ships_itself_and_asks_for_the_same_libraries(tpu):
    pytest.importorskip("setuptools", minversion="77", reason="needs setuptools to build the wheel")
    source, site = tpu.root / "source", tpu.root / "site-packages"
    for name in ("lmscale", "configs"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "requirements.txt", "README.md"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('.')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(*source.glob("*.whl")) as wheel:
        wheel.extractall(site)
        package = {f"code/{name}" for name in wheel.namelist() if name.startswith("lmscale/")}
    write(site, {"neighbour/__init__.py": "", "configs/private.py": ""})
    tpu.environment["PYTHONPATH"] = str(site)
    assert tpu.run()[0] == 0
    assert shipped(tpu) == package | {"code/configs/sweep.py"}
    requirement = pytest.importorskip("packaging.requirements").Requirement
    installed = (tpu.root / "installed").read_text().splitlines()
    assert set(map(requirement, installed)) == set(map(requirement, bundle.tpu_requirements(())))


def test_libraries_are_pinned_to_this_machines_unless_the_user_names_a_version():
    jax, flax = (f"{name}=={importlib.metadata.version(name)}" for name in ("jax", "flax"))
    assert {jax, flax, "jax[tpu]", "gcsfs"} <= set(bundle.tpu_requirements(()))
    chosen = bundle.tpu_requirements(("JAX==0.12.1",))
    assert (jax in chosen, flax in chosen, "JAX==0.12.1" in chosen) == (False, True, True)


def test_a_glob_keeps_matching_the_same_files(tmp_path):
    write(tmp_path, {"a/1.txt": "", "a/b/2.txt": "", "a/3.csv": ""})
    pattern = f"{tmp_path}/a/**/*.txt"
    job, files = bundle.with_inputs(job_with((pattern,), (f"--config.data.source={pattern}",)))
    assert job.arguments == (f"--config.data.source=root{pattern}",)
    assert set(files) == {f"root{tmp_path}/a/1.txt", f"root{tmp_path}/a/b/2.txt"}


def test_each_part_of_a_mixture_is_found_again():
    flag = "--config.data.source=3:/data/web, 1: /data/web2,1:gs://b/data/web"
    job, _ = bundle.with_inputs(job_with(("/data/web", "/data/web2"), (flag,)))
    assert job.arguments == ("--config.data.source=3:root/data/web, 1: root/data/web2,1:gs://b/data/web",)


def test_the_file_of_a_function_is_found_again():
    job, _ = bundle.with_inputs(
        job_with(("/lab/reward.py",), ("--config.files.reward=/lab/reward.py:score",))
    )
    assert job.arguments == ("--config.files.reward=root/lab/reward.py:score",)


def test_an_absolute_path_inside_a_config_is_refused(tmp_path):
    with pytest.raises(UserError, match="cannot see"):
        bundle.with_inputs(job_with((str(tmp_path),)))


def test_a_large_input_is_sent_to_the_bucket_instead(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {"corpus.txt": ""})
    os.truncate("corpus.txt", bundle.MAX_INPUT_BYTES + 1)
    with pytest.raises(UserError, match="gcloud storage cp"):
        bundle.with_inputs(job_with(("corpus.txt",)))
