"""`batchgen.run` on the stand-in engine."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import psutil
import pytest

import batchgen
from batchgen.jobs.api.keywords import ENGINE_KEYWORDS, from_surroundings, with_keywords
from batchgen.jobs.plan import make_plan
from batchgen.pipeline.processes import STOP_SIGNALS


@pytest.fixture
def rows(write_input):
    return write_input("in.jsonl", [{"prompt_token_ids": [5, 3 + row]} for row in range(400)])


def test_it_is_the_commands_job_also_off_the_main_thread(stand_in, run_job, shape_model, rows, tmp_path, monkeypatch):
    expected = run_job(rows, "-n", 2, "--temperature", 1, "--max-tokens", 3, "--seed", 4, output="expected").table
    (tmp_path / "job.toml").write_text("n = 2\nseed = 1\nmax-tokens = 9")
    monkeypatch.setenv("BATCHGEN_SEED", "4")
    monkeypatch.setenv("BATCHGEN_MAX_TOKENS", "8")
    options = {"model": shape_model, "config": "job.toml", "temperature": 1, "max_tokens": 3}
    with ThreadPoolExecutor() as pool:
        summary = pool.submit(batchgen.run, [rows], limit=150, **options).result()
    assert (summary.output, summary.results, summary.totals.rows) == (str(tmp_path / "in.out"), 300, 150)
    assert run_job(rows, "-n", 2, "--temperature", 1, "--max-tokens", 3, output="in.out").table.equals(expected)
    with pytest.raises(batchgen.UsageError, match="top-k"):
        batchgen.run(rows, top_k=5, **options)


def test_an_interrupt_commits_and_the_same_call_resumes(stand_in, shape_model, rows, tmp_path):
    def interrupt_soon():
        while not (tmp_path / "log").exists():
            time.sleep(0.01)
        time.sleep(0.5)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    stand_in(batch=1, step_seconds=0.02, log=tmp_path / "log")
    before = list(map(signal.getsignal, STOP_SIGNALS)), psutil.Process().children()
    threading.Thread(target=interrupt_soon, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        batchgen.run(rows, "out", model=shape_model, commit_every="1h")
    assert (list(map(signal.getsignal, STOP_SIGNALS)), psutil.Process().children()) == before
    done = len(pd.read_parquet("out"))
    assert 0 < done < 400

    with pytest.raises(batchgen.RunAgainLater):
        batchgen.run(rows, "out", model=shape_model, max_runtime=0)
    stand_in(batch=512, step_seconds=0)
    assert batchgen.run(rows, "out", model=shape_model).results == 400 - done
    assert sorted(pd.read_parquet("out")["row"]) == list(range(400))


def test_a_dry_run_and_wrong_arguments_write_nothing(stand_in, shape_model, rows, tmp_path, capsys):
    batchgen.run(rows, "out", model=shape_model, dry_run=True)
    assert "400, giving 400 results" in capsys.readouterr().out
    for inputs, options, kind, message in [
        (pd.DataFrame({"prompt": ["a"]}), {}, TypeError, "batchgen.Engine"),
        ("absent.jsonl", {}, batchgen.UsageError, "does not exist"),
        (rows, {"temprature": 1}, TypeError, "Did you mean `temperature`"),
        (rows, {"task": "judge"}, batchgen.UsageError, "score"),
        (rows, {"task": "score", "dry_run": True}, batchgen.UsageError, "no column `continuation`"),
        (rows, {"max_runtime": "soon"}, batchgen.UsageError, "not a time"),
        (rows, {"config": "absent.toml"}, batchgen.UsageError, "Cannot read absent.toml"),
    ]:
        with pytest.raises(kind, match=message):
            batchgen.run(inputs, "out", model=shape_model, **options)
    assert not (tmp_path / "out").exists()


def test_engine_options_come_from_keywords_and_a_config_file(shape_model, tmp_path):
    config = tmp_path / "job.toml"
    config.write_text('kv-dtype = "fp8"\ntrust-remote-code = true\n')
    options = from_surroundings((), "generate", config)
    engine = make_plan(with_keywords(options, {"model": shape_model, "quantize": "fp8"}, ENGINE_KEYWORDS)).engine
    assert (engine.quantize, engine.kv_dtype, engine.trust_remote_code) == ("fp8", "fp8", True)
