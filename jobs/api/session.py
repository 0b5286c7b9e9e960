"""The work behind an `Engine`. Its threads refer to this object only, so that the `Engine` can be garbage collected."""

import contextlib
import os
import threading
from collections.abc import Callable
from dataclasses import astuple
from datetime import datetime
from typing import Any, TypeVar

import pyarrow as pa

from batchgen.engine.request import Counters, EngineInfo
from batchgen.jobs import worker
from batchgen.jobs.api.calls import shielded
from batchgen.jobs.api.rows import as_input_file
from batchgen.jobs.engines import make_engines
from batchgen.jobs.feeder import Feeder
from batchgen.jobs.options import Options
from batchgen.jobs.plan import Plan, make_plan
from batchgen.jobs.progress import Console, Progress
from batchgen.jobs.signals import Stop
from batchgen.pipeline.answers.completion import Completion
from batchgen.pipeline.answers.in_flight import InFlight
from batchgen.pipeline.census import take_census
from batchgen.pipeline.errors import UsageError
from batchgen.pipeline.job_input import JobInput
from batchgen.pipeline.output.schema import conform

T = TypeVar("T")

_POLL_SECONDS = 0.001  # what a call may lose if its last event is the feeder's and not the engine's
_SILENT_SECONDS = 2.0  # a short call shows no progress
_TABLE_ROWS = 4096


class Session:
    def __init__(self, options: Options) -> None:
        plan = make_plan(options)
        self._model, self._console = plan.model, Console(options.quiet)
        self._engine = make_engines(plan)
        self._turn = threading.Lock()
        self._owner = os.getpid()
        self._closed = False

    @property
    def counters(self) -> Counters:
        return self._engine.counters

    def start(self) -> EngineInfo:
        def work(_stop: Stop) -> EngineInfo:
            self._engine.start()
            _ = self._model.tokenizer  # it loads beside the weights
            return self._engine.wait_until_ready()

        return self._call(work)

    def complete(self, rows: Any, options: Options) -> pa.Table:
        return self._call(lambda stop: self._complete(rows, make_plan(options, self._model), stop))

    def load_weights(self, folder: str) -> None:
        def work(_stop: Stop) -> None:
            if refusal := self._engine.call(worker.load_weights, folder):
                raise UsageError(f"The weights are unchanged: {refusal}.")
            self._engine.counters = Counters()

        self._call(work)

    def close(self) -> None:
        self._closed = True
        if os.getpid() == self._owner:
            self._engine.close(exit_seconds=None)

    def _call(self, work: Callable[[Stop], T]) -> T:
        """Calls take turns, so a new one also waits until one that was interrupted has cleared up."""
        if os.getpid() != self._owner:
            raise UsageError("An Engine does not work across a fork. Make it in the process that uses it.")
        stop = Stop()

        def in_turn() -> T:
            with self._turn:
                if stop():
                    raise stop.error()
                self._check_open()
                try:
                    return work(stop)
                finally:
                    self._check_open()  # another thread's `close` would look like a crash

        return shielded(in_turn, stop)

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError("This Engine is closed.") from None

    def _complete(self, rows: Any, plan: Plan, stop: Stop) -> pa.Table:
        job_input = JobInput([as_input_file(rows, plan.rows.columns)], plan.rows, plan.options.limit)
        census = take_census(job_input.unread, plan.rows)
        census.check(plan.rows, census.types)
        tables = plan.tables(census.types)
        completions = self._drive(plan, job_input, min(census.rows, plan.options.limit or census.rows), stop)
        # Arrow cannot sort a table that has over 2 GiB of text in a column.
        completions.sort(key=lambda completion: (completion.row.row, completion.sample))
        pieces = (completions[start : start + _TABLE_ROWS] for start in range(0, len(completions), _TABLE_ROWS))
        batches = [batch for piece in pieces for batch in conform(tables.build(piece), tables.schema).to_batches()]
        return pa.Table.from_batches(batches, tables.schema)

    def _drive(self, plan: Plan, job_input: JobInput, size: int, stop: Stop) -> list[Completion]:
        engine, before = self._engine, astuple(self.counters)
        arrivals = job_input.arrivals(plan.model, datetime.now(), engine.start, self._console.warn)
        in_flight = InFlight(plan.model, plan.options.seed, cache_output=True)
        feeder = Feeder(arrivals, in_flight, engine, plan.options.sort_memory)
        completions: list[Completion] = []
        try:
            with contextlib.closing(Progress(self._console, _SILENT_SECONDS)) as progress:
                progress.set_size(size, size)
                rows = 0
                while not feeder.is_done(held=0):
                    if stop():
                        raise stop.error()
                    completions += (ended := feeder.collect(_POLL_SECONDS))
                    feeder.release(ended)
                    rows += sum(completion.sample == 0 for completion in ended)
                    progress.show(rows, Counters(*map(int.__sub__, astuple(self.counters), before)))
        except BaseException:
            feeder.close()
            feeder.join()
            if (feeder.first_submitted or stop()) and not self._closed:  # a wrong argument leaves the cache alone
                engine.reset()  # or the next call would get these rows' results
            raise
        return completions
