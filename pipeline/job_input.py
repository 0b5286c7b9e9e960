"""A job's input as a whole: a shard's rows in order up to a limit, less those that are done."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import groupby
from typing import NoReturn

import numpy as np

from batchgen.pipeline.cells import show
from batchgen.pipeline.errors import UsageError
from batchgen.pipeline.input.block import Block, plain_name
from batchgen.pipeline.input.files import InputFile
from batchgen.pipeline.input.reading import read_blocks
from batchgen.pipeline.input.survey import count_rows, survey_file
from batchgen.pipeline.model.files import Model
from batchgen.pipeline.order.prefix_order import Arrival
from batchgen.pipeline.rows.maker import RowMaker
from batchgen.pipeline.rows.own_settings import SettingsReader
from batchgen.pipeline.rows.processes import make_rows
from batchgen.pipeline.rows.row import RowOptions
from batchgen.pipeline.rows.selection import Done, Selection, select
from batchgen.pipeline.settings.batch_lines import may_hold_lines
from batchgen.pipeline.settings.values import SETTING_NAMES
from batchgen.pipeline.shard import WHOLE_JOB, Shard

_OF_A_RESULT = frozenset(("source", "row", "sample", "finish_reason"))
_ARRIVAL_ROWS = 2048  # the engine gets nothing while so many are made


class JobInput:
    def __init__(
        self,
        files: Sequence[InputFile],
        options: RowOptions,
        limit: int | None,
        done: Done | None = None,
        complete: Collection[str] = (),
        rows: Mapping[str, int] | None = None,
        shard: Shard = WHOLE_JOB,
    ) -> None:
        """`complete` names the files that need no reading, and `rows` has the lengths that are known."""
        self._files, self._options, self._limit, self._done, self._shard = files, options, limit, done, shard
        self._rows, self._counting = dict(rows or {}), threading.Lock()
        self._rows_read: Counter[str] = Counter()  # by source
        self._results_wanted: Counter[str] = Counter()
        self.unread = [file for file in files if file.source not in complete]
        self._bytes = max(1, sum(file.size for file in self.unread)) / shard.count
        self._share_read = 0.0

    def count(self) -> dict[str, int]:
        """The length of each file. This scans all JSONL that no run has counted yet."""
        return {file.source: self._length(file) for file in self._files}

    def size(self) -> tuple[int, int]:
        """With `count`: the shard's rows up to the limit, and how many of them have no result at all."""
        rows = rows_left = before = 0
        for source, length in self.count().items():
            span = self._shard.span(source, length)
            if self._limit is not None:
                span = range(span.start, min(span.stop, self._limit - before))
            before += length
            rows += len(span)
            rows_left += len(span) - self._rows_begun(source, span)
        return rows, rows_left

    def results_wanted(self) -> dict[str, int]:
        """After `count` and `arrivals`: for each file of which all the shard's rows were read, their results."""
        spans = {file.source: self._shard.span(file.source, self._length(file)) for file in self.unread}
        return {s: self._results_wanted[s] for s, span in spans.items() if self._rows_read[s] == len(span)}

    def arrivals(
        self, model: Model, now: datetime, on_work: Callable[[], None], warn: Callable[[str], None]
    ) -> Generator[Arrival, None, None]:
        """Calls `on_work` when it finds rows to do, before it spends time on them. Chat templates see `now`."""
        selections = self._selections(SettingsReader(model, self._options), on_work, warn)
        with contextlib.closing(make_rows(RowMaker(model, self._options, now), selections, self._rows_left)) as made:
            for selection, rows in made:
                yield Arrival(rows, self._share(selection), max(0.0, 1 - self._share_read))

    def _selections(
        self, reader: SettingsReader, on_work: Callable[[], None], warn: Callable[[str], None]
    ) -> Iterator[Selection]:
        seen = set(map(plain_name, self._options.columns))
        starts = self._starts()
        blocks = read_blocks(self.unread, self._options.columns, self._span)
        for source, group in groupby(blocks, lambda block: block.source):
            file, before = next((file, start) for file, start in starts if file.source == source)
            for number, block in enumerate(piece for whole in group for piece in whole.slices(_ARRIVAL_ROWS)):
                room = None if self._limit is None else self._limit - before - block.first_row
                if room is not None and room <= 0:
                    return
                if number == 0 and block.names:
                    self._check_columns(file, block)
                self._point_out_settings(block, seen, warn)
                selection = select(block, reader, self._done, room)
                self._rows_read[source] += len(selection.settings)
                self._results_wanted[source] += selection.results
                self._share_read += self._share(selection)
                if selection.indices:
                    on_work()
                    yield selection

    def _share(self, selection: Selection) -> float:
        return max(selection.block.file_bytes / self._bytes, len(selection.settings) / (self._limit or np.inf))

    def _rows_left(self) -> float:
        """A guess from the bytes."""
        return self._rows_read.total() * (1 / self._share_read - 1) if self._share_read else 0

    def _span(self, file: InputFile) -> range | None:
        """Without shards, reading does not wait for the count."""
        return self._shard.span(file.source, self._length(file)) if self._shard.count > 1 else None

    def _length(self, file: InputFile) -> int:
        if file.source not in self._rows:
            with self._counting:  # the reader and `count` ask from two threads
                if file.source not in self._rows:
                    self._rows[file.source] = count_rows(file)
        return self._rows[file.source]

    def _starts(self) -> Iterator[tuple[InputFile, int]]:
        """Each file with the rows before it, to be asked for no earlier than reading has reached it."""
        start = 0
        for file in self._files:
            yield file, start
            start += self._rows.get(file.source, self._rows_read[file.source])  # without shards, it may be uncounted

    def _rows_begun(self, source: str, span: range) -> int:
        if not self._done:
            return 0
        pieces = (np.arange(start, min(start + (1 << 20), span.stop)) for start in span[:: 1 << 20])
        return sum(int(np.count_nonzero(self._done.counts(source, piece))) for piece in pieces)

    def _check_columns(self, file: InputFile, block: Block) -> None:
        """A JSONL file may bring a column only after its first block, so one that seems to lack it is read through."""
        options, names = self._options, set(map(plain_name, block.names))
        wanted = options.prompts.columns

        def lacks(columns: list[str]) -> bool:
            return names.isdisjoint(map(plain_name, columns)) and not survey_file(file, columns).types

        def refuse(columns: list[str], advice: str) -> NoReturn:
            raise UsageError(
                f"{file.location.name} has no column {' or '.join(f'`{name}`' for name in columns)}. "
                f"Its columns are {', '.join(map(show, block.names[:20]))}. {advice}"
            )

        if wanted and not (options.takes_lines and may_hold_lines(names) and "body" in names) and lacks(wanted):
            refuse(wanted, "Name the prompt's with --prompt-column, or make it with --template.")
        for name, user in options.required.items():
            if lacks([name]):
                refuse([name], f"{user} needs it.")

    def _point_out_settings(self, block: Block, seen: set[str], warn: Callable[[str], None]) -> None:
        names = set(map(plain_name, block.names))
        if self._options.defaults.task == "generate" and not names >= _OF_A_RESULT:
            for name in sorted(names.intersection(SETTING_NAMES) - seen):
                warn(f"The column `{name}` is taken as data. To use it as a setting, add --settings-from {name}.")
                seen.add(name)
