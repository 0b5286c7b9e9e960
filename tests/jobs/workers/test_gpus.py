"""`--gpus` through the command line and the Python API, against a single process."""

import json
import random
import signal

import psutil
import pytest

import batchgen
from batchgen.jobs import engines as jobs_engines
from batchgen.jobs import feeder, worker
from batchgen.pipeline.order import prefix_order
from tests import standin
from tests.jobs.launch import SLOW, Job, ended
from tests.jobs.workers import engines

CPU = "--device", "cpu"
SAMPLED = "-n", 3, "--temperature", 1


@pytest.fixture(autouse=True)
def shared_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("STANDIN_FOLDER", str(tmp_path))


def prompts(count):
    rng = random.Random(0)
    return [{"prompt_token_ids": rng.choices(range(3, 900), k=rng.randint(1, 30))} for _ in range(count)]


@pytest.fixture
def rows(write_input):
    return write_input("in.jsonl", prompts(600))


def test_a_job_larger_than_the_window_gives_the_same_rows(run_job, write_input, monkeypatch):
    path = write_input("in.jsonl", [*prompts(4000), {"prompt_token_ids": []}])
    expected = run_job(path, *SAMPLED, output="single").rows
    monkeypatch.setattr(feeder, "WINDOW_SAMPLES", 500)
    monkeypatch.setattr(prefix_order, "_BATCH_SAMPLES", 100)
    outcome = run_job(path, *SAMPLED, *CPU, "--gpus", 3)
    assert outcome.rows == expected and "3 x stand-in" in outcome.text


def test_a_dead_engine_costs_only_its_unfinished_samples(run_job, rows, monkeypatch, tmp_path):
    expected = run_job(rows, *SAMPLED, output="single").rows
    monkeypatch.setenv("STANDIN_BATCH", "7")
    monkeypatch.setenv("STANDIN_LOG", str(tmp_path / "log"))
    outcome = run_job(rows, *SAMPLED, *CPU, "--gpus", 3, engine=engines.OneDies)
    assert (outcome.code, outcome.rows) == (0, expected)
    submitted = sum(int(line.split()[2]) for line in (tmp_path / "log").read_text().splitlines() if line != "start")
    assert 0 < submitted - len(expected) < len(expected) / 3


def test_stop_strings_survive_a_death(run_job, write_input, chat_model, monkeypatch, tmp_path):
    path = write_input("in.jsonl", [{"prompt": f"Say {n}.", "settings": {"ignore_eos": True}} for n in range(40)])
    options = path, "--stop", "ing", "--max-tokens", 400, "--token-ids"
    expected = run_job(*options, model=chat_model, output="single").rows
    monkeypatch.setenv("STANDIN_STEP_SECONDS", "0.01")
    outcome = run_job(*options, *CPU, "--gpus", 2, model=chat_model, engine=engines.OneDies)
    assert outcome.rows == expected and (tmp_path / "died").exists()
    assert outcome.column("finish_reason").count("stop") > 30


def test_a_row_that_kills_every_engine_ends_the_job(run_job, write_input):
    path = write_input("in.jsonl", [*prompts(300), {"prompt_token_ids": engines.POISON}])
    outcome = run_job(path, *CPU, "--gpus", 3, engine=engines.Poisoned)
    assert outcome.code == 1
    assert "no engine is left of 3" in outcome.text and "A row may be the cause" in outcome.text
    assert "illegal memory access" in outcome.text
    assert run_job(path).column("row") == list(range(301))  # the number of engines does not bind a resume


@pytest.mark.parametrize(
    ("engine", "code", "message"),
    [
        (engines.OneCannotStart, 0, "1 x stand-in"),
        (engines.NoneCanStart, 1, "batchgen: the model leaves no memory"),
        (engines.OneInHalfPrecision, 1, "float16 and float32; pick one with --dtype"),
    ],
)
def test_trouble_at_the_start(run_job, rows, engine, code, message):
    outcome = run_job(rows, *CPU, "--gpus", 2, engine=engine)
    assert outcome.code == code and message in outcome.text


def test_each_engine_sees_its_own_gpu(command_line, shape_model, rows, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-8932f937, 5,GPU-1b2c,-1,7")
    outcome = command_line("bench", rows, rows, "--model", shape_model, "--gpus", "all", "--json", engine=engines.Named)
    figures = json.loads(outcome.text)
    assert figures["device"] == "1 x cuda=GPU-8932f937, 1 x cuda=5, 1 x cuda=GPU-1b2c"
    tokens = sum(len(row["prompt_token_ids"]) for row in prompts(600))
    assert [(file["rows"], file["prompt_tokens"]) for file in figures["files"]] == [(600, tokens)] * 2


def test_without_the_variable_nvidia_smi_names_the_gpus_of_each_engines_ranks(monkeypatch, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nprintf 'GPU-%s\\n' a b c d e\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    shares = [variables["CUDA_VISIBLE_DEVICES"] for variables in jobs_engines._sharing_gpus(None, 2)]
    assert shares == ["GPU-a,GPU-b", "GPU-c,GPU-d"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--gpus", 3), "needs 3 and finds 2"),
        (("--gpus", "0,1"), "Choose GPUs with CUDA_VISIBLE_DEVICES"),
        (("--gpus", 2, "--device", "cuda:1"), "does not go with --gpus"),
        (("--gpus", 3, "--tensor-parallel", 2), "multiple of --tensor-parallel 2"),
        (("--ray", "local"), "HOST:PORT"),
    ],
)
def test_mistakes_are_refused(run_job, rows, monkeypatch, options, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    outcome = run_job(rows, *options)
    assert outcome.code == 2 and message in outcome.text and not outcome.output.exists()


def test_a_signal_ends_every_engine_and_the_job_resumes(tmp_path):
    job = Job(tmp_path)
    with job.started(*CPU, "--gpus", 2, **SLOW) as process:
        job.wait_for_a_part()
        process.send_signal(signal.SIGTERM)
        ended(process, 75)
    assert 0 < len(job.results()) < job.size
    job.resume()


def test_an_engine_object_leaves_no_process(shape_model, monkeypatch):
    monkeypatch.setattr(worker, "start_engine", standin.StandIn)
    monkeypatch.setenv("PYTHONPATH", str(standin.ROOT))
    with batchgen.Engine(shape_model) as engine:
        expected = engine.generate(prompts(50))
    before = set(psutil.Process().children(recursive=True))
    with batchgen.Engine(shape_model, gpus=2, device="cpu") as engine:
        assert engine.generate(prompts(50)) == engine.generate(prompts(50)) == expected
        started = set(psutil.Process().children(recursive=True)) - before
    assert len(started) == 3
    assert not [process for process in started if process.is_running() and process.status() != psutil.STATUS_ZOMBIE]
