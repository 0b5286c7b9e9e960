"""Sorts rows by their token ids, on disk if need be.

DuckDB is no help here: with whole prompts as keys, its sort runs out of memory on prompts of a few thousand tokens.
"""

import contextlib
import heapq
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from operator import attrgetter

from batchgen.pipeline.errors import BatchgenError
from batchgen.pipeline.locations import describe
from batchgen.pipeline.rows.row import Row

_RUN_BYTES = 16 << 20  # the engine gets nothing while a run is sorted and written
_PAGE_BYTES = 64 << 10
_by_tokens = attrgetter("tokens")


class Sorter:
    """Sorted runs go to one file, which moves to disk when it outgrows `memory`. It has no name to leave behind."""

    def __init__(self, memory: int) -> None:
        self._run_bytes = min(memory // 2, _RUN_BYTES)
        self._page_bytes = min(memory // 256, _PAGE_BYTES)  # the merge holds a page of each run
        self._file = tempfile.SpooledTemporaryFile(max(1, memory - self._run_bytes), prefix="batchgen-")  # noqa: SIM115
        self._runs: list[tuple[int, int]] = []  # where each starts and ends in the file
        self._rows: list[Row] = []
        self._held = 0

    def add(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self._rows.append(row)
            self._held += row.nbytes
            if self._held >= self._run_bytes:
                self._write_run()

    def sorted(self) -> Iterator[Row]:
        self._rows.sort(key=_by_tokens)
        return heapq.merge(*(self._read_run(*run) for run in self._runs), self._rows, key=_by_tokens)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # a full disk has been reported already
            self._file.close()

    def _write_run(self) -> None:
        self._rows.sort(key=_by_tokens)
        with _temporary_space():
            start = self._file.tell()
            for page in in_batches(self._rows, self._page_bytes):
                self._file.write(pickle.dumps(page, pickle.HIGHEST_PROTOCOL))
            self._runs.append((start, self._file.tell()))
        self._rows, self._held = [], 0

    def _read_run(self, position: int, end: int) -> Iterator[Row]:
        while position < end:
            with _temporary_space():
                self._file.seek(position)
                page, position = pickle.load(self._file), self._file.tell()
            yield from page


def in_batches(rows: Iterable[Row], nbytes: int, samples: float = float("inf")) -> Iterator[list[Row]]:
    """Each batch ends with the row that takes it to either size."""
    batch, batch_bytes, batch_samples = [], 0, 0
    for row in rows:
        batch.append(row)
        batch_bytes += row.nbytes
        batch_samples += len(row.samples)
        if batch_bytes >= nbytes or batch_samples >= samples:
            yield batch
            batch, batch_bytes, batch_samples = [], 0, 0
    if batch:
        yield batch


@contextlib.contextmanager
def _temporary_space() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BatchgenError(
            f"Cannot sort the prompts in the temporary folder: {describe(error)}. "
            "Set TMPDIR to a folder with room for 4 bytes a prompt token."
        ) from None
