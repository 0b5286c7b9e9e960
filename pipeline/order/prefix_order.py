"""Decides the order in which rows reach the engine, so that prefixes are shared across the whole job."""

import contextlib
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import accumulate, chain
from typing import NamedTuple

from batchgen.pipeline.order.distinct import DistinctTokens
from batchgen.pipeline.order.sorter import Sorter, in_batches
from batchgen.pipeline.rows.row import Row

# How much unfinished work the engine holds. Within that, it finds shared prefixes by itself.
WINDOW_SAMPLES = 32_768
WINDOW_BYTES = 256 << 20
_BATCH_SAMPLES = 2048
_BATCH_BYTES = 4 << 20
_HEAD_START = 0.03  # of the job's distinct tokens may be computed before the sort has ended, which bounds the loss
_LONG_JOB_WINDOWS = 4
_SHORT_ROW_TOKENS = 128  # beyond what a row shares with its neighbours


class Arrival(NamedTuple):
    """The rows of one block."""

    rows: list[Row]
    share: float  # of the job's input that the block is
    share_left: float  # that is still to be read


def in_prefix_order(
    arrivals: Iterable[Arrival], memory: int, hungry: Callable[[], bool], always_sort: bool = False
) -> Generator[list[Row], None, None]:
    """Batches to submit. `hungry` says whether the engine is short of work."""
    arrivals = iter(arrivals)
    rows = samples = nbytes = 0
    share = 0.0
    for arrival in arrivals:
        rows += len(arrival.rows)
        samples += sum(len(row.samples) for row in arrival.rows)
        nbytes += sum(row.nbytes for row in arrival.rows)
        share += arrival.share
        growth = 1 + arrival.share_left / share if share else 1
        if always_sort or samples * growth > WINDOW_SAMPLES or nbytes * growth > min(WINDOW_BYTES, memory):
            yield from _sort(chain([arrival], arrivals), memory, hungry, _HeadStart(rows * growth))
            return
        # It looks as if the engine will hold the whole job at once, so sorting would only keep it waiting.
        yield from in_batches(arrival.rows, _BATCH_BYTES, _BATCH_SAMPLES)


def _sort(
    arrivals: Iterator[Arrival], memory: int, hungry: Callable[[], bool], head_start: "_HeadStart"
) -> Iterator[list[Row]]:
    with contextlib.closing(Sorter(memory)) as sorter:
        for arrival in arrivals:
            for rows in in_batches(arrival.rows, _BATCH_BYTES, _BATCH_SAMPLES):
                head_start.see(rows)
                early = head_start.take(rows) if hungry() else []
                if early:
                    yield early
                sorter.add(rows[len(early) :])
        yield from in_batches(sorter.sorted(), _BATCH_BYTES, _BATCH_SAMPLES)


class _HeadStart:
    """Picks the rows that keep the engine working until the sort has ended.

    What such a row shares with rows not yet read will be computed again, and nothing shows yet how much that is.
    """

    def __init__(self, rows: float) -> None:
        """About so many are in the job."""
        self._is_long = rows > _LONG_JOB_WINDOWS * WINDOW_SAMPLES
        self._seen, self._started = DistinctTokens(), DistinctTokens()
        self._rows = 0

    def see(self, rows: list[Row]) -> None:
        self._seen.add([row.tokens for row in rows])
        self._rows += len(rows)

    def take(self, rows: list[Row]) -> list[Row]:
        """The first of these rows that may start now."""
        if self._is_long or self._rows > WINDOW_SAMPLES:
            # Many short rows take long to read, and have little to lose: far less than an idle engine would.
            alone = DistinctTokens()
            alone.add([row.tokens for row in rows])
            if alone.count <= _SHORT_ROW_TOKENS * len(rows):
                return rows
        allowance = _HEAD_START * self._seen.count - self._started.count
        early = rows[: bisect_right(list(accumulate(row.prompt_tokens for row in rows)), allowance)]
        self._started.add([row.tokens for row in early])
        return early
