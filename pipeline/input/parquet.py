"""Reads a Parquet file in blocks of bounded size, however large its row groups are."""

import contextlib
from collections.abc import Collection, Iterator
from itertools import accumulate
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.pipeline.errors import BatchgenError
from batchgen.pipeline.input.block import Block, among
from batchgen.pipeline.input.files import InputFile
from batchgen.pipeline.input.types import is_beyond_floats


def is_parquet(file: InputFile, raw: IO[bytes]) -> bool:
    magic = raw.read(4)
    raw.seek(0)
    return magic == b"PAR1" or (not magic and file.source.endswith(".parquet"))


def open_parquet(file: InputFile, raw: IO[bytes]) -> pq.ParquetFile:
    try:
        return pq.ParquetFile(raw, buffer_size=4 << 20, pre_buffer=False, page_checksum_verification=True)
    except pa.ArrowInvalid:
        raise BatchgenError(
            f"{file.location.name} is a Parquet file without its footer: it is truncated, or still being written."
        ) from None


def read_parquet(
    file: InputFile, raw: IO[bytes], sizes: Iterator[int], columns: Collection[str] | None, span: range | None
) -> Iterator[Block]:
    parquet = open_parquet(file, raw)
    index = pandas_index(parquet)
    names = [*parquet.schema_arrow.names, *index]
    wanted = among(names, columns)
    if len(set(wanted)) < len(wanted):
        raise BatchgenError(f"{file.location.name} has two columns called {max(wanted, key=wanted.count)}.")
    span = range(parquet.metadata.num_rows) if span is None else span
    stored, first = [name for name in wanted if name not in index], span.start
    for group in _groups(_batches(parquet, stored, span), sizes):
        rows = sum(map(len, group))
        arrays = {name: pa.concat_arrays([batch[name] for batch in group]) for name in stored}
        arrays |= {name: pa.array(index[name][first : first + rows], pa.int64()) for name in wanted if name in index}
        first += rows
        yield Block(file.source, rows, arrays, names, file_bytes=file.size * rows / parquet.metadata.num_rows)


def pandas_index(parquet: pq.ParquetFile) -> dict[str, range]:
    """pandas stores a named index as a column, but one of evenly spaced integers only as a note in the footer."""
    schema = parquet.schema_arrow
    with contextlib.suppress(ValueError, LookupError, TypeError):  # no such note
        (note,) = schema.pandas_metadata["index_columns"]
        name, values = note["name"], range(note["start"], note["stop"], note["step"])
        # Arrow keeps the note when rows are filtered out, and pandas then ignores it too.
        if isinstance(name, str) and not among(schema.names, [name]) and len(values) == parquet.metadata.num_rows:
            return {name: values}
    return {}


def has_long_integers(parquet: pq.ParquetFile, name: str) -> bool:
    """Whether floats would round an int64 in a column, at any depth, as far as the footer tells."""
    footer = parquet.metadata
    stored = ((index, footer.schema.column(index)) for index in range(footer.num_columns))
    inside = [i for i, each in stored if each.physical_type == "INT64" and f"{each.path}.".startswith(f"{name}.")]
    groups = (footer.row_group(group).column(i).statistics for group in range(footer.num_row_groups) for i in inside)
    return any(not each or (each.has_min_max and is_beyond_floats([each.min_raw, each.max_raw])) for each in groups)


def _batches(parquet: pq.ParquetFile, columns: list[str], span: range) -> Iterator[pa.RecordBatch]:
    """Reads only the row groups that hold rows of the span. Arrow cannot start in the middle of one."""
    footer = parquet.metadata
    starts = [0, *accumulate(footer.row_group(group).num_rows for group in range(footer.num_row_groups))]
    groups = [group for group in range(len(starts) - 1) if starts[group] < span.stop and starts[group + 1] > span.start]
    if not groups:
        return
    first = starts[groups[0]]
    for batch in parquet.iter_batches(_rows_at_a_time(footer), groups, columns, use_threads=False):
        start, stop = max(span.start - first, 0), min(span.stop - first, len(batch))
        if start < stop:
            yield batch.slice(start, stop - start)
        first += len(batch)
        if first >= span.stop:
            return


def _rows_at_a_time(footer: pq.FileMetaData) -> int:
    """Never many, because the footer's sizes are those after dictionary encoding, and can be far too small."""
    groups = map(footer.row_group, range(footer.num_row_groups))
    row_bytes = max((group.total_byte_size // group.num_rows for group in groups if group.num_rows), default=0)
    return min(128, 1 + (8 << 20) // (1 + row_bytes))


def _groups(batches: Iterator[pa.RecordBatch], sizes: Iterator[int]) -> Iterator[list[pa.RecordBatch]]:
    group, room = [], next(sizes)
    for batch in batches:
        group.append(batch)
        room -= batch.get_total_buffer_size() + 64 * len(batch)  # a row costs something, however short
        if room <= 0:
            yield group
            group, room = [], next(sizes)
    if group:
        yield group
