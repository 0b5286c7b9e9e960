"""A large JSONL input, of which only the start decides the types of the copied columns."""

import json
import os
import signal
import threading
import time

import pytest

from batchgen.jobs.summary import Summary
from batchgen.pipeline import job_input
from batchgen.pipeline.input import identity, survey

ROWS = [{"prompt_token_ids": [1], "id": number, "pad": "x" * 1000} for number in range(300)]
LATE = {"prompt_token_ids": [1], "id": "last", "custom_id": 1, "rare": 0.5}


@pytest.fixture(autouse=True)
def small_sample(monkeypatch):
    monkeypatch.setattr(survey, "SAMPLE_BYTES", 1000)


def test_values_that_do_not_fit_are_kept(run_job, write_input, command_line, tmp_path):
    path = write_input("in.jsonl", [*ROWS, LATE])
    printed = "".join(run_job(path, "--keep", "rare", "--shard", f"{index}/2").text for index in range(2))
    outcome = run_job(path, "--keep", "rare")
    assert "`id` of in.jsonl row 300" in printed
    assert (outcome.column("id"), outcome.column("rare")) == ([*range(300), None], [*[None] * 300, 0.5])
    assert outcome.column("_overflow") == [*[None] * 300, '{"id": "last", "custom_id": 1}']
    assert outcome.column("finish_reason") == ["stop"] * 301
    assert outcome.table.equals(run_job(path, "--keep", "rare", output="single").table)

    command_line("export", "out", "all.jsonl")
    last = json.loads((tmp_path / "all.jsonl").read_text().splitlines()[-1])
    assert LATE.items() <= last.items() and "_overflow" not in last


def test_a_job_without_that_column_refuses_the_file_while_it_can_be_mended(run_job, write_input):
    write_input("data/a.jsonl", ROWS[:2])
    run_job("data")
    write_input("data/b.jsonl", [*ROWS, LATE])
    outcome = run_job("data", "--shard", "0/2")
    assert outcome.code == 2 and "b.jsonl has the column `id`" in outcome.text and outcome.column("id") == [0, 1]
    write_input("data/b.jsonl", ROWS)
    assert run_job("data").column("id") == [0, 1, *range(300)]


def test_a_dry_run_shows_the_columns_that_a_run_writes(run_job, write_input):
    shown = run_job(write_input("in.jsonl", [*ROWS, LATE]), "--dry-run").text
    assert "  id: int64\n  _overflow: string\n" in shown


def test_batch_lines_beyond_the_sample_are_answered(run_job, write_input):
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": [1, 2], "n": 2}}
    outcome = run_job(write_input("in.jsonl", [*ROWS, line]))
    assert (outcome.code, outcome.column("finish_reason")) == (0, ["stop"] * 302)
    assert outcome.column("_overflow")[-1] == '{"custom_id": "a"}' and "embedding" in outcome.table.column_names


def test_a_run_stopped_before_the_input_is_counted_keeps_its_work(run_job, write_input, monkeypatch):
    path, ended = write_input("in.jsonl", ROWS), threading.Event()
    with monkeypatch.context() as endless:
        endless.setattr(job_input, "count_rows", lambda file: ended.wait() and 0)
        endless.setattr(Summary, "add", lambda *_: signal.raise_signal(signal.SIGUSR1))
        stopped = run_job(path)
        ended.set()
    assert stopped.code == 75 and stopped.rows
    assert run_job(path).column("id") == list(range(300))


def test_a_copied_file_is_checksummed_only_once(run_job, write_input, monkeypatch):
    path = write_input("in.jsonl", ROWS)
    run_job(path, "--limit", 1)
    os.utime(path, (time.time() - 600,) * 2)
    run_job(path, "--limit", 2)
    monkeypatch.setattr(identity, "_checksum", None)
    assert len(run_job(path).rows) == 300


def test_a_long_id_beyond_the_sample_is_not_rounded(run_job, write_input):
    outcome = run_job(write_input("in.jsonl", [ROWS[0] | {"id": 0.5}, *ROWS, ROWS[0] | {"id": 2**60 + 1}]))
    assert outcome.column("_overflow") == [*[None] * 301, f'{{"id": {2**60 + 1}}}']
