"""Joins the results with the input's columns, in input order, holding only a few batches at a time."""

import contextlib
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchgen.pipeline.errors import BatchgenError, UsageError
from batchgen.pipeline.input.block import Block
from batchgen.pipeline.input.files import InputFile, find_inputs, look_at, real_name
from batchgen.pipeline.input.identity import identify
from batchgen.pipeline.input.reading import read_blocks
from batchgen.pipeline.input.survey import merge_surveys, survey_file
from batchgen.pipeline.input.types import normal_type, stored_type, to_array
from batchgen.pipeline.locations import Location, locate
from batchgen.pipeline.output.export_file import check_format, write_file
from batchgen.pipeline.output.finished import Finished
from batchgen.pipeline.output.manifest import InputRecord, read_existing_manifest
from batchgen.pipeline.output.parts import list_parts, read_part, read_schema
from batchgen.pipeline.output.schema import KEY, generated_fields, input_names
from batchgen.pipeline.output.store import Store, open_store

SORT_MEMORY = "1GB"
BATCH_ROWS = 4096
_ROW_BITS = 40  # a file's number and a row pack into one sort key


@dataclass(frozen=True)
class Exported:
    file: str
    results: int
    unfinished_rows: int  # input rows that have no result yet, in the files that a run has counted


class Match(NamedTuple):
    """Results, by row and sample, that belong to one block of the input."""

    block: Block
    indices: np.ndarray  # [results] of their records in the block
    results: pa.RecordBatch  # the key and the generated columns


class Committed:
    """What an output holds now, so that an export also works while a run is live."""

    def __init__(self, output: str, target: Location, moved_inputs: Sequence[str]) -> None:
        self._store = open_store(output)
        self._parts = list_parts(self._store)
        self.name, self.manifest = self._store.name, read_existing_manifest(self._store)
        if not self._parts:
            raise BatchgenError(f"{self.name} has no results yet.")
        records = list(self.manifest.inputs.values())
        finished = Finished(self._store, self.manifest, self._parts, retry_errors=False)
        self.files = find_run_inputs([r for r in records if finished.has_any(r.source)], moved_inputs, output)
        check_target(target, locate(output), self.files)
        self.generated = generated_fields(read_schema(self._store, self._parts[0]))
        self.totals = finished.totals()
        self.input_rows = sum(record.rows or 0 for record in records)  # of the files that a run has counted

    @contextlib.contextmanager
    def matches(self, columns: Collection[str] | None = None) -> Iterator[Iterator[Match]]:
        """In input order. The blocks hold at least the `columns`."""
        with _sorted_results(self._store, self._parts, self.files, pa.schema([*KEY, *self.generated])) as results:
            yield _match(results, self.files, columns)


def export_results(output: str, file: str, moved_inputs: Sequence[str] = ()) -> Exported:
    target = locate(file)
    check_format(target)
    committed = Committed(output, target, moved_inputs)
    types, generated = merge_surveys(map(survey_file, committed.files)).types, committed.generated
    names = input_names(list(types), ours=[*KEY.names, *(field.name for field in generated)])
    schema = pa.schema([*KEY, *zip(names, map(stored_type, types.values()), strict=True), *generated])
    json_columns = [name for name, kind in zip(names, types.values(), strict=True) if _holds_json(kind)]
    with committed.matches() as matches:
        write_file(target, schema, _join(matches, types, schema), json_columns)
    return Exported(target.name, committed.totals.results, max(0, committed.input_rows - committed.totals.rows))


def _holds_json(kind: pa.DataType) -> bool:
    return stored_type(kind) != kind and kind != pa.null()


def find_run_inputs(records: list[InputRecord], moved_inputs: Sequence[str], output: str) -> list[InputFile]:
    """The files that a run read, where it found them or among `moved_inputs`. One that has changed is refused."""
    moved = {file.source: file for file in find_inputs(moved_inputs, output).files}
    hint = "Say with --input where the run's files are, under the names that they had."
    try:
        files = [moved.get(record.source) or look_at(locate(record.location), record.source) for record in records]
    except BatchgenError as error:
        raise type(error)(f"{error} {hint}") from None
    identities = identify(files, {record.source: record.identity for record in records})
    for record, file, identity in zip(records, files, identities, strict=True):
        if identity != record.identity:
            raise UsageError(f"{file.location.name} has changed since the run, so its rows would not match. {hint}")
    return files


def check_target(target: Location, output: Location, files: list[InputFile]) -> None:
    """For anything that is made from a run's results."""
    if real_name(target).startswith(f"{real_name(output).rstrip('/')}/"):
        raise UsageError(f"{target.name} is inside the output folder, where it would be read as results.")
    if real_name(target) in {real_name(file.location) for file in files}:
        raise UsageError(f"{target.name} is an input of the run. Choose another name.")


@contextlib.contextmanager
def _sorted_results(
    store: Store, parts: list[str], files: list[InputFile], schema: pa.Schema
) -> Iterator[Iterator[pa.RecordBatch]]:
    """The results by file, row and sample, with a column `place` for the first two."""
    sources = pa.array([file.source for file in files])
    placed = schema.append(pa.field("place", pa.int64()))
    failures: list[BatchgenError] = []

    def batches() -> Iterator[pa.RecordBatch]:
        for name in parts:
            try:
                table = read_part(store, name, schema.names)[1]
            except BatchgenError as error:
                failures.append(error)  # DuckDB would pass it on as the text of a traceback
                raise
            places = _places(pc.index_in(table["source"], sources).to_numpy(), table["row"].to_numpy())
            yield from table.append_column("place", pa.array(places)).cast(placed).to_batches()

    with tempfile.TemporaryDirectory(prefix="batchgen-export-") as spill:
        try:
            with duckdb.connect(
                config={"memory_limit": SORT_MEMORY, "temp_directory": spill, "threads": 2}
            ) as database:
                unsorted = database.from_arrow(pa.RecordBatchReader.from_batches(placed, batches()))
                yield (batch.cast(placed) for batch in unsorted.order('place, "sample"').to_arrow_reader(BATCH_ROWS))
        except (duckdb.Error, OSError) as error:
            raise failures[0] if failures else BatchgenError(f"Cannot sort the results in {spill}: {error}") from None


def _places(file_numbers: np.ndarray | int, rows: np.ndarray | int) -> np.ndarray:
    return (np.asarray(file_numbers, np.int64) << _ROW_BITS) | rows


def _match(
    results: Iterator[pa.RecordBatch], files: list[InputFile], columns: Collection[str] | None
) -> Iterator[Match]:
    numbers = {file.source: number for number, file in enumerate(files)}
    batch = next(results, None)
    for block in read_blocks(files, columns):
        start = _places(numbers[block.source], block.first_row)
        while batch is not None and (end := np.searchsorted(batch["place"].to_numpy(), start + block.size)):
            yield Match(block, batch["place"].to_numpy()[:end] - start, batch.slice(0, end).drop_columns("place"))
            batch = batch.slice(end) if end < len(batch) else next(results, None)
        if batch is None:
            return
    raise BatchgenError("The results name rows that the input does not have.")


def _join(matches: Iterator[Match], types: dict[str, pa.DataType], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    converted = None
    for block, indices, results in matches:
        if block is not converted:
            converted, columns = block, [_input_column(block, name, kind) for name, kind in types.items()]
        ours = results.columns
        joined = [*ours[: len(KEY)], *(column.take(indices) for column in columns), *ours[len(KEY) :]]
        yield pa.RecordBatch.from_arrays(joined, schema=schema)


def _input_column(block: Block, name: str, kind: pa.DataType) -> pa.Array:
    column = block.columns.get(name)
    if column is None:
        return pa.nulls(block.size, stored_type(kind))
    if isinstance(column, pa.Array) and normal_type(column.type) == kind:
        with contextlib.suppress(pa.ArrowException):  # as with text that is not UTF-8, which then becomes null
            column.validate(full=True)
            return column.cast(stored_type(kind))
    return to_array(block.to_python(column), kind)
