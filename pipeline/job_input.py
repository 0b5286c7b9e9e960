"""A job's input as a whole: its rows in order up to a limit, less those that are done, and its census."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NoReturn

import numpy as np
import pyarrow as pa

from batchgen.pipeline.batch_lines import may_hold_lines
from batchgen.pipeline.errors import UsageError
from batchgen.pipeline.input.block import Block, plain_name
from batchgen.pipeline.input.files import InputFile
from batchgen.pipeline.input.reading import read_blocks
from batchgen.pipeline.input.survey import Survey, merge_surveys, survey_file
from batchgen.pipeline.input.types import can_hold
from batchgen.pipeline.order import Arrival
from batchgen.pipeline.rows import Done, RowMaker, RowOptions
from batchgen.pipeline.settings import SETTING_NAMES

_OF_A_RESULT = frozenset(("source", "row", "sample", "finish_reason"))


@dataclass(frozen=True)
class Census:
    surveys: dict[str, Survey]  # by source, of the files that are not complete
    rows: int  # of the job, up to its limit
    rows_left: int  # that have no result at all

    @property
    def types(self) -> dict[str, pa.DataType]:
        return merge_surveys(self.surveys.values()).types

    def check(self, options: RowOptions, types: Mapping[str, pa.DataType]) -> None:
        """Refuses a misspelt column, and values that the results' column, of the given type, would lose."""
        known = set(map(plain_name, types))
        for option, names in (("--keep", options.keep), ("--settings-from", options.settings_from)):
            for name in names:
                if self.rows and plain_name(name) not in known:
                    raise UsageError(f"{option} names the column `{name}`, which the input does not have.")
        for source, survey in self.surveys.items():
            if options.takes_lines and may_hold_lines(survey.types) and not may_hold_lines(types):
                raise UsageError(f"{source} has OpenAI Batch lines, unlike the job so far. Give it its own output.")
            for name, kind in survey.types.items():
                if (
                    name in options.carried
                    and kind != pa.null()
                    and not (name in types and can_hold(types[name], kind))
                ):
                    before = f"as {types[name]}" if name in types else "not at all"
                    raise UsageError(
                        f"{source} has the column `{name}` as {kind}, and the results so far have it {before}. "
                        "Change the file, or give it an output of its own."
                    )


class JobInput:
    def __init__(
        self,
        files: Sequence[InputFile],
        options: RowOptions,
        limit: int | None,
        done: Done | None = None,
        complete: Mapping[str, int] | None = None,
    ) -> None:
        """`complete` has the rows of the files that need no reading."""
        self._files, self._options, self._limit, self._done = files, options, limit, done
        self._complete = complete or {}
        self.unread = [file for file in files if file.source not in self._complete]
        self.rows_read: Counter[str] = Counter()  # by source
        self.results_wanted: Counter[str] = Counter()

    def census(self) -> Census:
        """Reads all of every JSONL file, because a column's type can change on the last line."""
        options = self._options
        columns = list(dict.fromkeys([*options.carried, *options.settings_from, *["url"] * options.takes_lines]))
        surveys = {file.source: survey_file(file, columns) for file in self.unread}
        rows = rows_left = 0
        for source in (file.source for file in self._files):
            size = surveys[source].rows if source in surveys else self._complete[source]
            size = size if self._limit is None else min(size, self._limit - rows)
            rows += size
            if source in surveys:
                rows_left += size - self._rows_begun(source, size)
        return Census(surveys, rows, rows_left)

    def arrivals(self, maker: RowMaker, on_work: Callable[[], None], warn: Callable[[str], None]) -> Iterator[Arrival]:
        """Calls `on_work` when it finds rows to do, before it spends time on them."""
        sources = [file.source for file in self._files]
        skipped = dict(zip(sources, accumulate(self._complete.get(source, 0) for source in sources), strict=True))
        total_bytes = max(1, sum(file.size for file in self.unread))
        seen = set(map(plain_name, self._options.columns))
        rows_read, share_read = 0, 0.0
        for block in read_blocks(self.unread, self._options.columns):
            source = block.file.source
            room = None if self._limit is None else self._limit - skipped[source] - rows_read
            if room is not None and room <= 0:
                return
            if block.first_row == 0 and block.names:
                self._check_columns(block)
            self._point_out_settings(block, seen, warn)
            selection = maker.select(block, self._done, room)
            rows_read += len(selection.settings)
            self.rows_read[source] += len(selection.settings)
            self.results_wanted[source] += selection.results
            share = max(block.file_bytes / total_bytes, len(selection.settings) / (self._limit or np.inf))
            share_read += share
            if selection.indices:
                on_work()
                yield Arrival(maker.make(selection), share, max(0.0, 1 - share_read))

    def _rows_begun(self, source: str, rows: int) -> int:
        if not self._done:
            return 0
        pieces = (np.arange(start, min(start + (1 << 20), rows)) for start in range(0, rows, 1 << 20))
        return sum(int(np.count_nonzero(self._done.counts(source, piece))) for piece in pieces)

    def _check_columns(self, block: Block) -> None:
        """A JSONL file may bring a column only after its first block, so one that seems to lack it is read through."""
        options, names = self._options, set(map(plain_name, block.names))
        wanted = options.prompts.columns

        def lacks(columns: list[str]) -> bool:
            return names.isdisjoint(map(plain_name, columns)) and not survey_file(block.file, columns).types

        def refuse(columns: list[str], advice: str) -> NoReturn:
            raise UsageError(
                f"{block.file.location.name} has no column {' or '.join(f'`{name}`' for name in columns)}. "
                f"Its columns are {', '.join(block.names[:20])}. {advice}"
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
