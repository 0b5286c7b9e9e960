"""Tasks with --shard, alone or at once, must leave the rows of a single process."""

import contextlib
import json
import os
import random
import shutil
import signal

import pandas as pd
import pyarrow.parquet as pq
import pytest

from tests import standin
from tests.jobs.launch import SLOW, Job, ended


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("single")).resume()


@contextlib.contextmanager
def array(job, count, *more, only=None, **knobs):
    with contextlib.ExitStack() as tasks:
        shards = [f"{index}/{count}" for index in only or range(count)]
        yield [tasks.enter_context(job.started("--shard", shard, *more, **knobs)) for shard in shards]


def run_array(job, count, *more, code=0, **how):
    with array(job, count, *more, **how) as tasks:
        return [ended(task, code) for task in tasks]


def status(command_line, *more):
    return command_line("status", "out", *more).text


def silence(job, share):
    (claim,) = job.output.glob(f"_batchgen/claim-{share}-*")
    claim.write_text(json.dumps({"holder": json.loads(claim.read_text())["holder"] | {"heartbeat": 0}}))


def prompts(count, **columns):
    return [{"prompt_token_ids": [1, number % 1000]} | columns for number in range(count)]


def test_kills_and_other_counts_lose_and_repeat_nothing(job, single):
    for count in (3, 2):
        with array(job, count, fail_every=3, **SLOW) as tasks:
            job.wait_until(lambda n=count: all(list(job.output.glob(f"part-{i}of{n}-*")) for i in range(n)))
            for task in tasks:
                os.killpg(task.pid, signal.SIGKILL)
    assert 0 < len(job.results()) < job.size
    errors = sum(tokens is None for _, tokens in job.resume("--commit-every", 60, fail_every=3).values())

    # The last run left one part with most of the errors, which all the tasks now replace in many steps.
    run_array(job, 3, "--retry-errors", batch=8, step_seconds=0.02)
    assert errors > 100 and job.complete_results() == single
    assert not list(job.output.glob(".*"))


def test_tasks_that_start_together_agree_after_a_mistaken_array(job, single):
    assert all("mistyped" in printed for printed in run_array(job, 2, "--keep", "mistyped", code=2))
    run_array(job, 4)
    assert job.complete_results() == single
    assert len({pq.read_schema(part).to_string() for part in job.output.glob("*.parquet")}) == 1
    job.run()
    assert not job.engine_started


def test_a_live_task_turns_away_other_counts_and_other_jobs(job, command_line):
    def beside(*more):
        return command_line(*job.arguments(*more))

    with job.started("--shard", "1/3", batch=4, load_seconds=60) as task:
        job.wait_until(lambda: list(job.output.glob("_batchgen/manifest-*")))
        for more in [("--shard", "0/2"), ("--shard", "1/3"), (), ("--overwrite",)]:
            refused = beside(*more)
            assert refused.code == 75 and f"process {task.pid}" in refused.text
        # No part binds the job yet, but the live task does.
        assert beside("--shard", "0/3", "--seed", 1).code == 2
        job.add_file("a.jsonl", 200)
        changed = beside("--shard", "0/3")
        assert changed.code == 75 and "a.jsonl changed" in changed.text
        assert "running (shards 1)" in status(command_line)
    assert not job.results()


def test_a_suspended_task_commits_nothing_once_another_count_has_run(job, single):
    with job.started("--shard", "1/2", **SLOW) as task:
        job.wait_for_a_part()
        task.send_signal(signal.SIGSTOP)
        silence(job, "1of2")
        job.run()
        task.send_signal(signal.SIGCONT)
        ended(task, 75)
    assert job.complete_results() == single
    job.command("export", "out", "all.parquet")
    assert len(pd.read_parquet(job.folder / "all.parquet")) == job.size


def test_a_shard_without_rows_succeeds(run_job, write_input):
    path = write_input("in.jsonl", prompts(1))
    for index in range(2):
        assert run_job(path, "--shard", f"{index}/2", output=f"out{index}").code == 0
    shown = [run_job(path, "--shard", f"{index}/2", "--dry-run") for index in range(2)]
    assert sorted((each.code, "1, giving 1 results" in each.text) for each in shown) == [(0, False), (0, True)]
    assert run_job(write_input("empty.jsonl", b"\n"), "--shard", "0/2").code == 1


def test_status_names_the_unfinished_shards(run_job, write_input, command_line, tmp_path):
    write_input("data/a.jsonl", prompts(60))
    run_job("data", "--limit", 3)
    for index in (1, 5):
        run_job("data", "--shard", f"{index}/6")
    assert "6, unfinished: --array=0,2-4\n" in status(command_line)
    for index in (0, 2, 3, 4):
        outcome = run_job("data", "--shard", f"{index}/6")
    found = json.loads(status(command_line, "--json"))
    assert (found["state"], found["unfinished_shards"], outcome.column("row")) == ("finished", "", list(range(60)))

    min((tmp_path / "out").glob("part-5of6-*")).unlink()
    assert "--array=5\n" in status(command_line)
    write_input("data/0.jsonl", prompts(60))
    run_job("data", "--shard", "5/6")
    assert "--array=0-4\n" in status(command_line)
    assert run_job("data").column("row") == [*range(60), *range(60)]


def test_the_limit_is_of_the_whole_job(run_job, write_input):
    for name in "abc":
        write_input(f"data/{name}.jsonl", prompts(10))
    for index in range(3):
        outcome = run_job("data", "--shard", f"{index}/3", "--limit", 14)
    assert outcome.rows == run_job("data", "--limit", 14, output="single").rows and len(outcome.rows) == 14


def test_tasks_that_see_different_types_write_one_schema(run_job, write_input):
    path = write_input("in.jsonl", [*prompts(5, id=1), *prompts(5, id="a", custom_id=2)])
    for index in range(2):
        outcome = run_job(path, "--shard", f"{index}/2")
    assert outcome.table.equals(run_job(path, output="single").table)


@pytest.mark.parametrize("more", [("2/2",), ("0/0",), ("/4",), ("1",), ("0/2", "--overwrite")])
def test_mistakes_are_refused(run_job, write_input, tmp_path, more):
    refused = run_job(write_input("in.jsonl", prompts(2)), "--shard", *more)
    assert refused.code == 2 and "--shard" in refused.text and not (tmp_path / "out").exists()


def test_the_real_engine_gives_the_same_rows(run_job, write_input, tmp_path):
    from tests.engine.tiny import save_tiny_model

    save_tiny_model(tmp_path / "model")
    chance = random.Random(0)
    path = write_input("in.jsonl", [{"prompt_token_ids": [5] * 9 + chance.sample(range(3, 96), 6)} for _ in range(12)])
    options = "--device", "cpu", "--dtype", "float32", "--max-tokens", 12, "--temperature", 1, "-n", 2
    how = {"model": tmp_path / "model", "engine": None}
    share = run_job(path, *options, "--kv-tokens", 2000, "--shard", "1/2", **how).rows
    whole = run_job(path, *options, "--kv-tokens", 2000, output="single", **how).rows
    assert share in (whole[:12], whole[12:]) and len({tuple(row["output_token_ids"]) for row in share}) > 6


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(("sent", "requeued"), [(signal.SIGUSR1, "requeue 40_1\n"), (signal.SIGTERM, "")])
def test_the_array_script_requeues_its_own_task_unless_cancelled(job, sent, requeued):
    commands = {"batchgen": f'exec {" ".join(standin.command())} "$@"', "scontrol": 'echo "$@" >> requeued'}
    for name, text in commands.items():
        (job.folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (job.folder / name).chmod(0o755)
    (job.folder / "requeued").touch()
    slurm = f"PATH={job.folder}:{os.environ['PATH']}", "SLURM_ARRAY_JOB_ID=40", "SLURM_ARRAY_TASK_ID=1"
    script = "env", *slurm, "bash", standin.ROOT / "examples/array.sbatch", "2"
    with job.started(launcher=lambda *arguments: [*script, *map(str, arguments)], **SLOW) as shell:
        job.wait_until(lambda: list(job.output.glob("part-1of2-*")))
        shell.send_signal(sent)
        ended(shell, 75)
    assert (job.folder / "requeued").read_text() == requeued
