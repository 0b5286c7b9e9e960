"""Keeps the engine supplied from a thread of its own, with no more unfinished work than the window allows."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence

from batchgen.jobs.engine_process import EngineProcess
from batchgen.jobs.signals import in_background
from batchgen.pipeline.answers.completion import Completion
from batchgen.pipeline.answers.in_flight import InFlight, failures
from batchgen.pipeline.order.prefix_order import WINDOW_BYTES, WINDOW_SAMPLES, Arrival, in_prefix_order
from batchgen.pipeline.rows.row import Row

_HUNGRY_SHARE = 0.75  # of the window; it must outlast a pause of the sorter, and counts rows not yet written


class _Cancelled(Exception):
    """The job has ended, so the feeder's thread unwinds."""


class Feeder:
    def __init__(
        self, arrivals: Generator[Arrival, None, None], in_flight: InFlight, engine: EngineProcess, memory: int
    ) -> None:
        self._in_flight, self._engine = in_flight, engine
        self._room = threading.Condition()
        self._samples = 0  # handed on, and not yet released
        self._bytes = 0.0
        self._cancelled = self._held_back = False
        self._failed: deque[Row] = deque()
        self.has_read_all = False
        self.first_submitted: float | None = None  # on the monotonic clock
        self.last_submitted: float | None = None
        self._outcome = in_background(lambda: self._feed(arrivals, memory))

    def is_done(self, held: int) -> bool:
        """Whether the `held` completions, not yet released, are the last. Raises what ended the thread."""
        if not self._outcome.done():
            return False
        self._outcome.result()
        return self._samples == held

    def collect(self, timeout: float) -> list[Completion]:
        """The samples that have ended, waiting up to `timeout` for the engine's first word."""
        completions, to_stop, to_submit = self._in_flight.collect(self._engine.receive(timeout))
        self._engine.stop(to_stop)
        if to_submit:
            self._engine.submit(to_submit)
        return completions + self.take_failures()

    def take_failures(self) -> list[Completion]:
        """Of the rows that were wrong before they reached the engine."""
        rows = [self._failed.popleft() for _ in range(len(self._failed))]
        return [completion for row in rows for completion in failures(row)]

    def release(self, completions: Sequence[Completion]) -> None:
        nbytes = sum(completion.row.nbytes / len(completion.row.samples) for completion in completions)
        with self._room:
            self._samples -= len(completions)
            self._bytes -= nbytes
            self._room.notify()

    def close(self) -> None:
        with self._room:
            self._cancelled = True
            self._room.notify()

    def join(self) -> None:
        """After `close`: waits until nothing more can be submitted."""
        self._outcome.exception()

    def _feed(self, arrivals: Generator[Arrival, None, None], memory: int) -> None:
        always_sort = self._engine.needs_prefix_order
        batches = in_prefix_order(self._without_failures(arrivals), memory, self._is_hungry, always_sort)
        with contextlib.closing(arrivals), contextlib.closing(batches):
            for rows in batches:
                self._reserve(rows)
                self._engine.submit(self._in_flight.begin(rows))
                self.last_submitted = time.monotonic()
                self.first_submitted = self.first_submitted or self.last_submitted
        if self._held_back:
            self._engine.expect_more(False)

    def _without_failures(self, arrivals: Iterator[Arrival]) -> Iterator[Arrival]:
        for arrival in arrivals:
            failed = [row for row in arrival.rows if row.error]
            for row in failed:
                self._reserve([row])
                self._failed.append(row)
            self._check_cancelled()
            yield arrival._replace(rows=[row for row in arrival.rows if not row.error]) if failed else arrival
        self.has_read_all = True

    def _reserve(self, rows: list[Row]) -> None:
        if not self._has_room():
            self._hold_back()
        with self._room:
            self._room.wait_for(lambda: self._cancelled or self._has_room())
            self._check_cancelled()
            self._samples += sum(len(row.samples) for row in rows)
            self._bytes += sum(row.nbytes for row in rows)

    def _hold_back(self) -> None:
        if not self._held_back:
            self._held_back = True
            self._engine.expect_more(True)

    def _has_room(self) -> bool:
        engines = self._engine.engines
        return self._samples < WINDOW_SAMPLES * engines and self._bytes < WINDOW_BYTES * engines

    def _is_hungry(self) -> bool:
        """Asked only while rows go to the sort."""
        self._hold_back()
        # Unsorted rows lose their prefixes among several engines, which is only worth it while those stand idle.
        can_start = bool(self._engine.info) or not self._engine.needs_prefix_order
        return can_start and self._samples < WINDOW_SAMPLES * self._engine.engines * _HUNGRY_SHARE

    def _check_cancelled(self) -> None:
        if self._cancelled:
            raise _Cancelled
