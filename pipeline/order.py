"""Decides the order in which rows reach the engine, so that prefixes are shared across the whole job."""

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from batchgen.pipeline.distinct import DistinctTokens
from batchgen.pipeline.rows import Row
from batchgen.pipeline.sorter import Sorter, in_batches

# How much unfinished work the engine holds. Within that, it finds shared prefixes by itself.
WINDOW_SAMPLES = 32_768
WINDOW_BYTES = 256 << 20
_BATCH_SAMPLES = 2048
_BATCH_BYTES = 4 << 20
# A row that starts before the sort has ended may have to be computed again for its siblings. Whether it has any is
# unknown then, so such rows get this share of the job's distinct tokens, which bounds the loss.
_HEAD_START = 0.03


class Arrival(NamedTuple):
    """The rows of one block."""

    rows: list[Row]
    share: float  # of the job's input that the block is
    share_left: float  # that is still to be read


def in_prefix_order(
    arrivals: Iterable[Arrival], memory: int, hungry: Callable[[], bool]
) -> Generator[list[Row], None, None]:
    """Batches to submit. `hungry` says whether the engine is short of work."""
    arrivals = iter(arrivals)
    samples = nbytes = 0
    share = 0.0
    for arrival in arrivals:
        samples += sum(len(row.samples) for row in arrival.rows)
        nbytes += sum(row.nbytes for row in arrival.rows)
        share += arrival.share
        growth = 1 + arrival.share_left / share if share else 1
        if samples * growth > WINDOW_SAMPLES or nbytes * growth > min(WINDOW_BYTES, memory):
            yield from _sort(chain([arrival], arrivals), memory, hungry)
            return
        # It looks as if the engine will hold the whole job at once, so sorting would only keep it waiting.
        yield from in_batches(arrival.rows, _BATCH_BYTES, _BATCH_SAMPLES)


def _sort(arrivals: Iterator[Arrival], memory: int, hungry: Callable[[], bool]) -> Iterator[list[Row]]:
    seen, started = DistinctTokens(), DistinctTokens()
    with contextlib.closing(Sorter(memory)) as sorter:
        for rows, _, _ in arrivals:
            seen.add([row.tokens for row in rows])
            early = _first(rows, _HEAD_START * seen.count - started.count) if hungry() else []
            if early:
                started.add([row.tokens for row in early])
                yield early
            sorter.add(rows[len(early) :])
        yield from in_batches(sorter.sorted(), _BATCH_BYTES, _BATCH_SAMPLES)


def _first(rows: list[Row], tokens: float) -> list[Row]:
    """As many as make one batch and have at most that many tokens."""
    batch = next(in_batches(rows, _BATCH_BYTES, _BATCH_SAMPLES), [])
    for count, row in enumerate(batch):
        tokens -= row.prompt_tokens
        if tokens < 0:
            return batch[:count]
    return batch
