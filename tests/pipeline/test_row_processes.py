from datetime import datetime

import psutil
import pytest

from batchgen.jobs.options import Options
from batchgen.jobs.plan import make_plan
from batchgen.pipeline import job_input
from batchgen.pipeline.input.files import find_inputs
from batchgen.pipeline.rows import processes
from batchgen.pipeline.rows.maker import RowMaker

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
