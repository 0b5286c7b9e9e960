"""One run of a job: finds what is left to do, and moves results from the engine to the output until it is done."""

import contextlib
import time
from concurrent.futures import wait
from datetime import datetime
from typing import NamedTuple

import pyarrow as pa

from batchgen.jobs.engine_process import EngineProcess
from batchgen.jobs.feeder import Feeder
from batchgen.jobs.job_files import identify_files, job_files, output_url
from batchgen.jobs.plan import Plan
from batchgen.jobs.progress import Console, Progress
from batchgen.jobs.signals import Stop, in_background
from batchgen.jobs.summary import Summary
from batchgen.pipeline.answers.completion import Completion
from batchgen.pipeline.answers.in_flight import InFlight
from batchgen.pipeline.answers.tables import ResultTables
from batchgen.pipeline.census import Census, take_census
from batchgen.pipeline.errors import BatchgenError
from batchgen.pipeline.job_input import JobInput
from batchgen.pipeline.output.folder import Output, open_output, recorded_inputs
from batchgen.pipeline.output.overflow import Overflow
from batchgen.pipeline.output.schema import has_overflow
from batchgen.pipeline.output.writer import PartWriter
from batchgen.pipeline.settings.batch_lines import may_hold_lines

_POLL_SECONDS = 0.02
_TABLE_SECONDS = 0.1  # a table costs about a millisecond, however few its rows
_TABLE_ROWS = 4096
_CENSUS_SECONDS = 1.0  # how long a run that must stop waits for it


def run_job(plan: Plan, engine: EngineProcess, console: Console, stop: Stop) -> Summary:
    """Starts the engine only if there is a row to do. All results are committed when it returns or raises."""
    options = plan.options
    url = output_url(plan)
    files, left_out = job_files(plan, console)
    files, records = identify_files(files, {} if options.overwrite else recorded_inputs(url))
    flags = {"overwrite": options.overwrite, "retry_errors": options.retry_errors}
    with open_output(url, plan.manifest(), records, shard=options.shard, **flags, stopping=stop) as output:
        # Only answers bind a job to a precision, so one that the GPU could not load may still be changed.
        if options.dtype != "auto" and output.totals().results > output.totals().errors:
            output.resolve({"dtype": options.dtype})
        summary = Summary(output.name, files_left_out=left_out)
        complete = {file.source for file in files if output.is_complete(file.source)}
        rows = {file.source: count for file in files if (count := output.recorded(file.source).rows) is not None}
        job_input = JobInput(files, plan.rows, options.limit, output.finished, complete, rows, options.shard)
        if job_input.unread:
            stop.may_hold_results = True
            _Run(plan, job_input, output, engine, console, summary).drive(stop)
    summary.totals, summary.output_tokens = output.totals(), output.finished.new_output_tokens
    if not (summary.stopped or left_out or summary.totals.results or any(job_input.count().values())):
        raise BatchgenError("The input has no rows.")
    return summary


class _Writing(NamedTuple):
    tables: ResultTables
    writer: PartWriter


class _Run:
    def __init__(
        self, plan: Plan, job_input: JobInput, output: Output, engine: EngineProcess, console: Console, summary: Summary
    ) -> None:
        self._plan, self._input, self._output = plan, job_input, output
        self._engine, self._console, self._summary = engine, console, summary
        self._in_flight = InFlight(plan.model, plan.options.seed)
        self._progress = Progress(console)
        self._held: list[Completion] = []
        self._writing: _Writing | None = None
        self._written_at = 0.0
        self._engine_checked = self._rows_recorded = self._results_recorded = False

        now = datetime.fromisoformat(output.remember("date", datetime.now().isoformat(timespec="seconds")))
        arrivals = job_input.arrivals(plan.model, now, engine.start, console.warn)
        self._feeder = Feeder(arrivals, self._in_flight, engine, plan.options.sort_memory)
        # The engine need not wait for the census, but the first part does: it fixes the schema of them all.
        # Results with no place for a misfit need all of a new file surveyed, so that none of it is done if refused.
        sample = output.schema is None or has_overflow(output.schema, plan.rows.carried)
        self._census = in_background(lambda: take_census(job_input.unread, plan.rows, sample))
        self._size = in_background(job_input.size)

    def drive(self, stop: Stop) -> None:
        with contextlib.closing(self._feeder), contextlib.closing(self._progress):
            try:
                while not self._is_done() and not stop():
                    self._collect()
                    self._note_what_is_known()
                    if len(self._held) >= _TABLE_ROWS or time.monotonic() > self._written_at + _TABLE_SECONDS:
                        self._write()
                self._summary.stopped = not self._is_done()
                if self._held:
                    wait([self._census], _CENSUS_SECONDS)
                self._note_what_is_known()
            finally:
                self._write()
        self._summary.counters = self._engine.counters
        self._summary.submitted = self._feeder.first_submitted, self._feeder.last_submitted

    def _is_done(self) -> bool:
        return self._feeder.is_done(len(self._held)) and self._rows_recorded

    def _collect(self) -> None:
        completions = self._feeder.collect(_POLL_SECONDS)
        if self._engine.info and not self._engine_checked:
            info, self._engine_checked = self._engine.info, True
            self._output.resolve({"dtype": info.dtype})
            self._console.say(
                f"{'engine':<15}{info.device}, {info.dtype}, a context of {info.max_context:,} tokens, "
                f"KV memory for {info.kv_tokens:,}"
            )
        self._held += completions

    def _note_what_is_known(self) -> None:
        if not self._census.done():
            return
        if not self._writing:
            self._start_writing(self._census.result())
        if self._size.done() and not self._rows_recorded:
            self._progress.set_size(*self._size.result())
            self._output.record_rows(self._input.count())
            self._rows_recorded = True
        if self._rows_recorded and self._feeder.has_read_all and not self._results_recorded:
            # With its results counted, a finished file need never be read again.
            self._output.record_results(self._input.results_wanted())
            self._results_recorded = True

    def _start_writing(self, census: Census) -> None:
        """The first task to get here fixes the types for all."""
        plan, output = self._plan, self._output
        types = {field.name: field.type for field in output.remember_schema(pa.schema(census.types), "input_types")}
        overflow = Overflow(types, census.jsonl_sources, self._console.warn)
        schema = output.remember_schema(plan.tables(types, overflow if census.is_sample else None).schema)
        is_open = has_overflow(schema, plan.rows.carried)
        if census.is_sample and not is_open:  # a task with less to read has just fixed the schema
            census = take_census(self._input.unread, plan.rows)
        census.check(plan.rows, types, is_open)
        self._summary.has_batch_lines = plan.rows.takes_lines and may_hold_lines(types)
        tables = plan.tables(types, overflow if is_open else None)
        self._writing = _Writing(tables, output.start_writing(schema, plan.options.commit_every))

    def _write(self) -> None:
        self._written_at = time.monotonic()
        if not self._writing:
            return
        (tables, writer), completions, self._held = self._writing, self._held, []
        writer.check()
        if completions:
            writer.add(tables.build(completions))
            self._feeder.release(completions)
            self._summary.add(completions)
        if self._engine.info and self._rows_recorded:
            self._progress.show(self._summary.rows, self._engine.counters)
