"""Who may work on an output, and what may be resumed in it."""

import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

from batchgen.pipeline.output.claim import EXPIRY_SECONDS
from tests.jobs.launch import SLOW, Job, ended


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def edit_claim(job, **fields):
    (path,) = job.output.glob("_batchgen/claim-*")
    record = json.loads(path.read_text())
    path.write_text(json.dumps({"holder": record["holder"] | fields}))


def test_a_second_run_does_nothing_until_the_first_has_died(job):
    with job.started(batch=4, step_seconds=1) as first:
        job.wait_for_a_part()
        committed = job.results()
        for more in [(), ("--overwrite",)]:
            assert f"process {first.pid}" in job.run(*more, code=75)
            assert not job.engine_started
        assert committed.keys() <= job.results().keys()
        first.kill()
        if sys.platform == "linux":
            os.waitid(os.P_PID, first.pid, os.WEXITED | os.WNOWAIT)  # dead, and still in the process table
        else:
            first.wait()
        job.resume()


def test_a_claim_from_another_host_clears_after_a_missed_heartbeat(job):
    job.run("--limit", 10)
    edit_claim(job, host="elsewhere", released=False, heartbeat=time.time())
    assert "on elsewhere" in job.run(code=75)
    edit_claim(job, heartbeat=time.time() - EXPIRY_SECONDS - 1)
    job.resume()


def test_a_suspended_run_that_was_taken_over_commits_nothing_more(job):
    with job.started(**SLOW) as first:
        job.wait_for_a_part()
        first.send_signal(signal.SIGSTOP)
        edit_claim(job, heartbeat=0)
        job.run()
        first.send_signal(signal.SIGCONT)
        assert "took it over" in ended(first, 75)
    job.complete_results()


def test_a_first_run_that_committed_nothing_binds_nobody(job):
    assert "mistyped" in job.run("--keep", "mistyped", code=2)
    job.resume()


@pytest.mark.parametrize("name", ["part-0of1-000000.parquet", "_batchgen/manifest.json"])
def test_a_file_that_cannot_be_read_is_named_and_never_a_fresh_start(job, name):
    job.run("--limit", 10)
    (job.output / name).write_bytes((job.output / name).read_bytes()[:-9])
    assert name in job.run(code=1)
    assert not job.engine_started
    assert name in job.command("status", job.output, code=1).stderr

    (job.output / "_notes.txt").write_text("mine")
    job.run("--overwrite", "--seed", 1)
    job.complete_results()
    assert (job.output / "_notes.txt").read_text() == "mine"


def test_an_unwritable_output_fails_before_the_model_loads(job):
    job.output = job.input / "a.jsonl" / "out"
    assert str(job.output) in job.run(code=1)
    assert not job.engine_started


def test_pandas_reads_the_output_all_through_a_run(job):
    sizes = set()
    with job.started(batch=24, step_seconds=0.05, fail_every=5) as process:
        while process.poll() is None:
            sizes.add(len(job.results()))
        ended(process, 0)
    assert len(sizes) > 2
    job.complete_results()


def test_a_folder_of_format_1_still_opens(tmp_path):
    """Users have such folders, so a failure here is never fixed by changing the folder."""
    job = Job(tmp_path, rows=3)
    shutil.copytree(Path(__file__).parent / "format_1", tmp_path, dirs_exist_ok=True, copy_function=shutil.copy)
    for path in job.input.iterdir():
        os.utime(path, (time.time() - 3600,) * 2)
    assert json.loads(job.command("status", job.output, "--json").stdout)["results"] == len(job.results()) == 8
    job.resume("--retry-errors")
    job.command("export", job.output, "all.jsonl")
