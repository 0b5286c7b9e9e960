"""Installs the package as users do. The dependencies are borrowed from this environment, which keeps it quick."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pyarrow.parquet as pq
import pytest

ROOT = Path(__file__).parents[2]
FOLDERS = ["batchgen", "engine", "jobs", "pipeline"]


def call(*command, cwd):
    hidden = ("PYTHONPATH", "BATCHGEN_", "GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(source):
    call(sys.executable, "-m", "build", "--no-isolation", cwd=source)  # by way of the sdist
    return next(source.glob("dist/*.whl"))


def git_url(source):
    call("git", "init", cwd=source)
    call("git", "add", ".", cwd=source)
    settings = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    call("git", *settings, "commit", "-m", "Add everything", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize(
    ("package", "command"),
    [(wheel, ["python", "-m", "batchgen"]), (git_url, ["batchgen"])],
    ids=["wheel", "git URL"],
)
def test_an_installed_copy_runs_the_sample_beside_a_users_own_modules(tmp_path, package, command):
    source, environment, work = tmp_path / "source", tmp_path / "environment", tmp_path / "work"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ["pyproject.toml", "README.md"]:
        shutil.copy(ROOT / name, source)
    venv.create(environment, symlinks=True)
    (installed,) = environment.glob("lib/python*/site-packages")
    (installed / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed"]
    call(environment / "bin" / "python", "-m", "pip", "install", *options, package(source), cwd=tmp_path)
    shutil.rmtree(source)

    modules = {path.relative_to(ROOT) for folder in FOLDERS[1:] for path in (ROOT / folder).rglob("*.py")}
    assert [path for path in modules if not (installed / "batchgen" / path).exists()] == []
    assert not any((installed / folder).exists() for folder in FOLDERS[1:])

    (work / "jobs").mkdir(parents=True)
    for name in ["engine.py", "pipeline.py", "jobs/__init__.py"]:
        (work / name).write_text("raise SystemExit('a module of the user was imported')")
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert call(environment / "bin" / command[0], *command[1:], "--version", cwd=work).split()[-1] == version
    sample = ROOT / "sample_data" / "tickets.parquet"
    options = ["--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--device", "cpu", "--limit", 3, "--max-tokens", 4]
    call(environment / "bin" / command[0], *command[1:], "run", sample, *options, cwd=work)
    outputs = pq.read_table(work / "tickets.out")["output"].to_pylist()
    assert len(outputs) == 3 and all(outputs)
