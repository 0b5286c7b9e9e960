import subprocess
import sys
from datetime import datetime

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.jobs.options import Options
from batchgen.jobs.plan import make_plan
from batchgen.pipeline import job_input
from batchgen.pipeline.input.files import find_inputs
from batchgen.pipeline.rows import processes
from batchgen.pipeline.rows.maker import RowMaker
from tests import standin

RECORDS = [{"id": n, "text": f"<|im_end|> {n}" if n % 7 else None, "settings": {"n": 1 + n % 2}} for n in range(100)]


@pytest.mark.parametrize("killed_after", [None, 4])
def test_other_processes_make_the_same_rows(write_input, chat_model, cached_tokenizers, monkeypatch, killed_after):
    path = write_input("in.jsonl", RECORDS)
    plan = make_plan(Options((), model=str(chat_model), template="Say {{ text }}", system="Row {{ id }}"))

    def arrivals():
        reader = job_input.JobInput(find_inputs([str(path)]).files, plan.rows, None)
        return reader.arrivals(plan.model, datetime(2020, 1, 1), lambda: None, print)

    expected = [row._replace(nbytes=0) for arrival in arrivals() for row in arrival.rows]
    started, made_here = [], []
    start, make = processes._Process.__init__, RowMaker.make

    def start_and_wait(self, *arguments):
        start(self, *arguments)
        self._starting.join()
        started.append(psutil.Process(self._process.pid))

    monkeypatch.setattr(processes._Process, "__init__", start_and_wait)
    monkeypatch.setattr(RowMaker, "make", lambda self, selection: made_here.append(1) or make(self, selection))
    monkeypatch.setattr(processes, "_process_count", lambda: 2)
    monkeypatch.setattr(processes, "_WORTH_STARTING", 10)
    monkeypatch.setattr(job_input, "_ARRIVAL_ROWS", 10)
    rows = []
    for number, arrival in enumerate(arrivals()):
        rows += [row._replace(nbytes=0) for row in arrival.rows]
        for process in started if number == killed_after else []:
            process.kill()
    assert rows == expected and sum(bool(row.error) for row in rows) == 15
    assert (len(made_here) > 1) == bool(killed_after)
    assert len(started) == 2 and not any(process.is_running() for process in started)


# The command line, with one row process that takes all blocks of ten rows but the first.
WITH_A_ROW_PROCESS = """
from batchgen.jobs.cli import main
from batchgen.pipeline import job_input
from batchgen.pipeline.rows import processes
from tests import standin

start = processes._Process.__init__
processes._Process.__init__ = lambda self, *arguments: start(self, *arguments) or self._starting.join()
processes._process_count, processes._WORTH_STARTING, job_input._ARRIVAL_ROWS = lambda: 1, 10, 10
main(standin.StandIn)
"""


def run_with_a_row_process(path, model, *options):
    output = path.parent / "out"
    command = sys.executable, "-c", WITH_A_ROW_PROCESS, "run", path, "--model", model, "-o", output, *options
    subprocess.run(command, env=standin.environment(), check=True)
    return pq.read_table(output).sort_by("row")


def test_times_in_nanoseconds_come_back_to_a_command_line_without_pandas(write_input, shape_model):
    table = pa.table({"prompt_token_ids": [[1]] * 40, "at": pa.array(range(0, 20_000, 500), pa.timestamp("ns"))})
    assert run_with_a_row_process(write_input("in.parquet", table), shape_model, "--keep", "at")["at"] == table["at"]


def test_a_body_too_deep_to_pickle_fails_only_its_row(write_input, shape_model):
    bodies = ['{"prompt": ' + "[" * depth + "1" + "]" * depth + "}" for depth in [1] * 25 + [700] + [1] * 14]
    lines = [{"custom_id": str(n), "url": "/v1/completions", "body": body} for n, body in enumerate(bodies)]
    errors = run_with_a_row_process(write_input("in.jsonl", lines), shape_model)["error"].to_pylist()
    assert list(map(bool, errors)) == [row == 25 for row in range(40)]


def test_a_job_goes_on_when_no_process_can_be_started(run_job, write_input, monkeypatch):
    def refuse(*arguments, **options):
        raise BlockingIOError

    monkeypatch.setattr(processes, "start_process", refuse)
    monkeypatch.setattr(processes, "_process_count", lambda: 2)
    monkeypatch.setattr(processes, "_WORTH_STARTING", -1)
    outcome = run_job(write_input("in.jsonl", [{"prompt_token_ids": [1]}] * 3))
    assert outcome.code == 0 and len(outcome.rows) == 3
