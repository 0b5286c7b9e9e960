import contextlib
import functools
import json
import os
import shutil
import time
from dataclasses import dataclass

import pyarrow.parquet as pq
import pytest

from batchgen.jobs.cli import exit_code
from batchgen.pipeline.model import files
from tests import standin

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_load_tokenizer_once = functools.cache(files.load_tokenizer)


@dataclass
class Outcome:
    code: int
    text: str  # standard output, then standard error
    output: object

    @property
    def table(self):
        return pq.read_table(self.output).sort_by([(key, "ascending") for key in ("source", "row", "sample")])

    @property
    def rows(self):
        return self.table.to_pylist()

    def column(self, name):
        return self.table[name].to_pylist()


@pytest.fixture(scope="session", autouse=True)
def bytecode_for_children(tmp_path_factory):
    """Containers often forbid writing it, and then each of hundreds of processes would compile torch or Arrow anew."""
    with pytest.MonkeyPatch.context() as patch:
        if os.environ.get("PYTHONDONTWRITEBYTECODE"):
            patch.delenv("PYTHONDONTWRITEBYTECODE")
            patch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.mktemp("bytecode")))
        yield


@pytest.fixture
def write_input(tmp_path):
    """Writes records as JSONL, a table as Parquet, or bytes. The file is an hour old, so no run waits for it."""

    def write(name, contents):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(contents, list):
            contents = "".join(f"{json.dumps(record)}\n" for record in contents).encode()
        path.write_bytes(contents) if isinstance(contents, bytes) else pq.write_table(contents, path)
        os.utime(path, (time.time() - 3600,) * 2)
        return path

    return write


@pytest.fixture(scope="session")
def shape_model(tmp_path_factory):
    return standin.save_shape(tmp_path_factory.mktemp("shape"))


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """SmolLM2's config, tokenizer and chat template, without its weights."""
    folder = tmp_path_factory.mktemp("chat")
    ignore = shutil.ignore_patterns("*.safetensors")
    return shutil.copytree(files.Model(SMOLLM).folder, folder, ignore=ignore, dirs_exist_ok=True)


@pytest.fixture(scope="module")
def server():
    """An S3 server on loopback."""
    from tests.s3_server import S3Server  # the other tests run without moto

    with contextlib.closing(S3Server()) as started:
        yield started


@pytest.fixture
def cached_tokenizers(monkeypatch):
    """Loading one takes seconds, so tests share it by folder."""
    monkeypatch.setattr(files, "load_tokenizer", _load_tokenizer_once)


@pytest.fixture
def command_line(tmp_path, monkeypatch, capsys, cached_tokenizers):
    """Runs a command in this process and in `tmp_path`, by default with the stand-in engine."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(standin.ROOT))
    for name in [name for name in os.environ if name.startswith("BATCHGEN_")]:
        monkeypatch.delenv(name)

    def invoke(*arguments, engine=standin.StandIn, output=None):
        capsys.readouterr()
        code = exit_code(list(map(str, arguments)), engine)
        text = "".join(capsys.readouterr())
        assert "Traceback" not in text, text
        return Outcome(code, text, output and tmp_path / output)

    return invoke


@pytest.fixture
def run_job(command_line, shape_model):
    def run(*arguments, model=shape_model, output="out", **how):
        return command_line("run", "--model", model, "-o", output, *arguments, output=output, **how)

    return run
