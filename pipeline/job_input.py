"""A job's input as a whole: a shard's rows in order up to a limit, less those that are done, and its census."""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np
import pyarrow as pa

from batchgen.pipeline.batch_lines import may_hold_lines
from batchgen.pipeline.errors import UsageError
from batchgen.pipeline.input.block import Block, plain_name
from batchgen.pipeline.input.files import InputFile
from batchgen.pipeline.input.reading import read_blocks
from batchgen.pipeline.input.survey import Survey, count_rows, merge_surveys, sample_files, survey_file
from batchgen.pipeline.order import Arrival
from batchgen.pipeline.rows import Done, RowMaker, RowOptions
from batchgen.pipeline.settings import SETTING_NAMES
from batchgen.pipeline.shard import WHOLE_JOB, Shard

_OF_A_RESULT = frozenset(("source", "row", "sample", "finish_reason"))


@dataclass(frozen=True)
class Census:
    surveys: dict[str, Survey]  # by source, of the files that are not complete
    rows: int  # that were surveyed, up to the job's limit

    @property
    def types(self) -> dict[str, pa.DataType]:
        return merge_surveys(self.surveys.values()).types

    @property
    def sampled(self) -> set[str]:
        """The files of which only the start was surveyed."""
        return {source for source, survey in self.surveys.items() if not survey.is_whole}

    def check(self, options: RowOptions, types: Mapping[str, pa.DataType], has_overflow: bool = False) -> None:
        """Refuses a misspelt column, and values that the results' column, of the given type, would lose."""
        known = set(map(plain_name, types))
        for option, names in (("--keep", options.keep), ("--settings-from", options.settings_from)):
            for name in names:
                if self.rows and plain_name(name) not in known:
                    raise UsageError(f"{option} names the column `{name}`, which the input does not have.")
        for source, survey in self.surveys.items():
            if options.takes_lines and may_hold_lines(survey.types):
                check_lines_fit(source, types)
            if has_overflow and survey.is_jsonl:
                continue
            for name, kind in survey.types.items():
                if (
                    name in options.carried
                    and kind != pa.null()
                    and not (name in types and survey.fits(name, types[name]))
                ):
                    before = f"as {types[name]}" if name in types else "not at all"
                    raise UsageError(
                        f"{source} has the column `{name}` as {kind}, and the results so far have it {before}. "
                        "Change the file, or give it an output of its own."
                    )


def check_lines_fit(source: str, types: Mapping[str, pa.DataType]) -> None:
    """For a file with OpenAI Batch lines, whose results need columns of their own."""
    if not may_hold_lines(types):
        raise UsageError(f"{source} has OpenAI Batch lines, unlike the job so far. Give them their own output.")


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
        self.file_with_lines: str | None = None  # one in which `arrivals` has met OpenAI Batch lines

    def census(self, sample: bool = False) -> Census:
        """A JSONL column's type can change on the last line. A `sample` is quick, and may miss that."""
        options, files = self._options, self.unread
        columns = list(dict.fromkeys([*options.carried, *options.settings_from, *["url"] * options.takes_lines]))
        found = sample_files(files, columns) if sample else (survey_file(file, columns) for file in files)
        surveys = {file.source: survey for file, survey in zip(files, found, strict=True)}
        # Only all of the input can tell a rare column from a misspelt one.
        unseen = {*options.keep, *options.settings_from} - merge_surveys(surveys.values()).types.keys()
        for file in files:
            if unseen and not (survey := surveys[file.source]).is_whole:
                types = survey_file(file, sorted(unseen)).types
                surveys[file.source] = replace(survey, types=survey.types | types)
                unseen -= types.keys()
        rows = sum(survey.rows for survey in surveys.values())
        return Census(surveys, min(rows, self._limit or rows))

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

    def arrivals(self, maker: RowMaker, on_work: Callable[[], None], warn: Callable[[str], None]) -> Iterator[Arrival]:
        """Calls `on_work` when it finds rows to do, before it spends time on them."""
        total_bytes = max(1, sum(file.size for file in self.unread)) / self._shard.count
        seen = set(map(plain_name, self._options.columns))
        starts = self._starts()
        source, before, share_read = None, 0, 0.0
        for block in read_blocks(self.unread, self._options.columns, self._span):
            is_first, source = block.file.source != source, block.file.source
            if is_first:
                before = next(start for file, start in starts if file is block.file)
            room = None if self._limit is None else self._limit - before - block.first_row
            if room is not None and room <= 0:
                return
            if is_first and block.names:
                self._check_columns(block)
            if self._options.takes_lines and may_hold_lines(set(map(plain_name, block.names))):
                self.file_with_lines = source
            self._point_out_settings(block, seen, warn)
            selection = maker.select(block, self._done, room)
            self._rows_read[source] += len(selection.settings)
            self._results_wanted[source] += selection.results
            share = max(block.file_bytes / total_bytes, len(selection.settings) / (self._limit or np.inf))
            share_read += share
            if selection.indices:
                on_work()
                yield Arrival(maker.make(selection), share, max(0.0, 1 - share_read))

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
