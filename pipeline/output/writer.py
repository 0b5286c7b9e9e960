"""Turns a stream of result tables into committed parts, on a thread of its own."""

import contextlib
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from batchgen.pipeline.errors import BatchgenError, RunAgainLater
from batchgen.pipeline.output.claim import Claim, in_turn, taken_over
from batchgen.pipeline.output.finished import Finished, replace_rows
from batchgen.pipeline.output.manifest import read_job_id
from batchgen.pipeline.output.parts import Footer, PartEncoder, next_part_number, part_name, read_footer, read_part
from batchgen.pipeline.output.schema import conform
from batchgen.pipeline.output.store import MissingFile, Store

# Sizes are before compression.
ROW_GROUP_BYTES = 4 << 20
PART_BYTES = 128 << 20
QUEUE_BYTES = 256 << 20
ERROR_PART_ROWS = 10_000  # a retry rewrites the whole part, with answers in place of the errors
OUTAGE_SECONDS = 300.0  # how long a store may fail before the run gives up
STOP_SECONDS = 3.0  # how long a run that must stop waits for its last commit


class PartWriter:
    """`add` results as they come, then `close`. A failed commit is raised by the next call of either."""

    def __init__(
        self,
        store: Store,
        claim: Claim,
        finished: Finished,
        schema: pa.Schema,
        commit_every: float | None,
        stopping: Callable[[], bool],
    ) -> None:
        self._parts = _OpenParts(store.with_patience(OUTAGE_SECONDS), claim, finished, schema)
        self._store = store
        self._schema = schema
        self._commit_every = commit_every
        self._stopping = stopping
        self._changed = threading.Condition()
        self._queue: list[pa.Table] = []
        self._queued_bytes = 0
        self._closing = False
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._work, name="batchgen-writer", daemon=True)
        self._thread.start()

    def add(self, table: pa.Table) -> None:
        """Queues results, with columns left out as null. Waits only if the store has fallen far behind."""
        if len(table) == 0:
            return self.check()
        table = conform(table, self._schema)
        with self._changed:
            while self._queued_bytes > QUEUE_BYTES and not self._failure and not self._stopping():
                self._changed.wait(0.1)
            self.check()
            self._queue.append(table)
            self._queued_bytes += table.nbytes
            if len(self._queue) == 1 or self._queued_bytes >= ROW_GROUP_BYTES:
                self._changed.notify_all()

    def check(self) -> None:
        """Raises if a commit has failed."""
        if self._failure:
            raise self._failure

    def close(self) -> None:
        """Commits all that was added."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        while self._thread.is_alive() and not self._stopping():
            self._thread.join(0.1)
        self._thread.join(STOP_SECONDS)
        if self._thread.is_alive():
            self._failure = RunAgainLater(
                f"Stopped before {self._store.name} took the last results. The same command does those rows again."
            )
        self.check()

    def _work(self) -> None:
        started = last_commit = time.monotonic()
        closing = False
        try:
            while not closing:
                due = last_commit + self._interval(last_commit - started)
                tables, closing = self._take(due)
                if tables:
                    self._parts.add(pa.concat_tables(tables))
                if closing or time.monotonic() >= due:
                    self._parts.commit()
                    last_commit = time.monotonic()
        except BatchgenError as error:
            self._failure = type(error)(f"{error}\nWhat was committed is intact, and the same command resumes.")
        except Exception as error:
            self._failure = error

    def _interval(self, elapsed: float) -> float:
        # A kill then costs a small share of the time spent so far, and a long job still gets few, large parts.
        return min(max(elapsed / 10, 10.0), 120.0) if self._commit_every is None else self._commit_every

    def _take(self, due: float) -> tuple[list[pa.Table], bool]:
        """Waits until there is a row group to encode or something to commit."""
        with self._changed:
            while not self._closing and self._queued_bytes < ROW_GROUP_BYTES:
                wait = due - time.monotonic() if self._queue or self._parts.holds_rows else math.inf
                if wait <= 0:
                    break
                self._changed.wait(min(wait, 60.0))
            tables, self._queue, self._queued_bytes = self._queue, [], 0
            self._changed.notify_all()
            return tables, self._closing


class _OpenParts:
    """The rows that are not committed yet, each in the part that it will go to."""

    def __init__(self, store: Store, claim: Claim, finished: Finished, schema: pa.Schema) -> None:
        self._store, self._claim, self._finished, self._schema = store, claim, finished, schema
        self._confirm = partial(claim.confirm, OUTAGE_SECONDS)
        self._started = time.time()
        self._number = next_part_number(finished.footers, claim.share)
        self._encoders: dict[bool, PartEncoder] = {}  # by whether they hold errors
        self._replacing: dict[str, list[pa.Table]] = defaultdict(list)  # by the part whose errors they replace
        self._replacing_bytes = 0

    @property
    def holds_rows(self) -> bool:
        return bool(self._encoders or self._replacing)

    def add(self, table: pa.Table) -> None:
        table, replacing = self._finished.split_retried(table)
        for name, rows in replacing.items():
            self._replacing[name].append(rows)
            self._replacing_bytes += rows.nbytes
        if self._replacing_bytes >= PART_BYTES:
            self._commit_replacements()
        failed = pc.equal(table["finish_reason"], "error")
        self._encode(table.filter(pc.invert(failed)), errors=False)
        self._encode(table.filter(failed), errors=True)

    def commit(self) -> None:
        for errors in list(self._encoders):
            self._commit_new(self._encoders.pop(errors))
        self._commit_replacements()

    def _encode(self, table: pa.Table, errors: bool) -> None:
        while len(table):
            if errors not in self._encoders:
                self._encoders[errors] = PartEncoder(self._schema)
            part = self._encoders[errors]
            room = ERROR_PART_ROWS - part.totals.results if errors else math.inf
            rows = int(min(room, math.ceil(2 * ROW_GROUP_BYTES * len(table) / table.nbytes)))
            part.add(table.slice(0, rows).combine_chunks())
            table = table.slice(rows)
            if part.decoded_bytes >= PART_BYTES or (errors and part.totals.results == ERROR_PART_ROWS):
                self._commit_new(self._encoders.pop(errors))

    def _commit_new(self, part: PartEncoder) -> None:
        name = part_name(self._claim.share, self._number)
        footer = Footer(part.totals, self._claim.holder.run, self._started, time.time(), self._finished.job_id)
        data = part.finish(footer)
        # A run can lose its claim between the check and the write. Its successor then cancels the write or takes the
        # name, so no row is repeated.
        if not self._store.create(name, data, self._confirm):
            raise taken_over(self._store)
        self._withdraw_if_stray(name)
        self._number += 1
        self._finished.footers[name] = footer
        self._finished.new_output_tokens += footer.totals.output_tokens

    def _commit_replacements(self) -> None:
        """Swaps each part for one with the same keys, so that a row has exactly one result at every moment."""
        while self._replacing:
            name, tables = self._replacing.popitem()
            # A part from a run with another number of shards holds errors that other tasks are replacing too.
            with in_turn(self._store, self._claim.shard):
                old_footer, old = read_part(self._store, name)
                part = PartEncoder(self._schema)
                part.add(replace_rows(old, pa.concat_tables(tables)))
                footer = replace(old_footer, totals=part.totals)
                data = part.finish(footer)
                self._store.replace(name, data, self._confirm)
            self._withdraw_if_stray(name)
            self._finished.footers[name] = footer
            self._finished.new_output_tokens += footer.totals.output_tokens - old_footer.totals.output_tokens
        self._replacing_bytes = 0

    def _withdraw_if_stray(self, name: str) -> None:
        """Our own readers refuse a part that arrived after the folder was emptied, but pandas would read it.

        A lost claim is no reason to remove a part, since a successor in the same job may have counted its rows.
        """
        job_id = self._finished.job_id
        if self._store.can_cancel_writes or read_job_id(self._store) == job_id:
            return
        with contextlib.suppress(MissingFile):
            if read_footer(self._store, name).job_id == job_id:  # or it arrived in time, and the name is in use again
                self._store.remove(name)
        raise taken_over(self._store)
