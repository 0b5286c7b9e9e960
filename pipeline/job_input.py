"""A job's input as a whole: its rows in order up to a limit, less those that are done, and its census."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import pyarrow as pa

from batchgen.pipeline.errors import UsageError
from batchgen.pipeline.input.block import Block, plain_name
from batchgen.pipeline.input.files import InputFile
from batchgen.pipeline.input.reading import read_blocks
from batchgen.pipeline.input.survey import Survey, merge_surveys, survey_file
from batchgen.pipeline.input.types import can_hold
from batchgen.pipeline.order import Arrival
from batchgen.pipeline.rows import Done, RowMaker, RowOptions
from batchgen.pipeline.settings import Settings

_LIKE_SETTINGS = frozenset((*Settings._fields, "choices", "json_schema", "regex", "logit_bias", "logprobs"))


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
        columns = list(dict.fromkeys([*self._options.carried, *self._options.settings_from]))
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
        seen = set(map(plain_name, (*self._options.settings_from, *self._options.prompt_columns)))
        rows_read, share_read = 0, 0.0
        for block in read_blocks(self.unread, self._options.columns):
            source = block.file.source
            room = None if self._limit is None else self._limit - skipped[source] - rows_read
            if room is not None and room <= 0:
                return
            self._check_columns(block, seen, warn)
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

    def _check_columns(self, block: Block, seen: set[str], warn: Callable[[str], None]) -> None:
        wanted = self._options.prompt_columns
        names = set(map(plain_name, block.names))
        lacks_prompts = block.first_row == 0 and names and names.isdisjoint(map(plain_name, wanted))
        if lacks_prompts and not survey_file(block.file, wanted).types:
            raise UsageError(
                f"{block.file.location.name} has no column {' or '.join(f'`{name}`' for name in wanted)}. "
                f"Its columns are {', '.join(block.names[:20])}. Name the prompt's with --prompt-column."
            )
        for name in sorted((names & _LIKE_SETTINGS) - seen):
            advice = f" To use it as a setting, add --settings-from {name}." if name in Settings._fields else ""
            warn(f"The column `{name}` is taken as data.{advice}")
        seen.update(names & _LIKE_SETTINGS)
