"""Joins the results with the input's columns, in input order, holding only a few batches at a time."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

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


def export_results(output: str, file: str, moved_inputs: Sequence[str] = ()) -> Exported:
    """Exports what is committed now, so it also works while a run is live."""
    store, target = open_store(output), locate(file)
    check_format(target)
    parts = list_parts(store)
    records = list(read_existing_manifest(store).inputs.values())
    if not parts:
        raise BatchgenError(f"{store.name} has no results yet.")
    finished = Finished(store, parts, retry_errors=False)
    files = _find_files([record for record in records if finished.has_any(record.source)], moved_inputs, output)
    _check_target(target, locate(output), files)

    types = merge_surveys(map(survey_file, files)).types
    generated = generated_fields(read_schema(store, parts[0]))
    names = input_names(list(types), ours=[*KEY.names, *(field.name for field in generated)])
    schema = pa.schema([*KEY, *zip(names, map(stored_type, types.values()), strict=True), *generated])
    json_columns = [name for name, kind in zip(names, types.values(), strict=True) if _holds_json(kind)]
    with _sorted_results(store, parts, files, pa.schema([*KEY, *generated])) as results:
        write_file(target, schema, _join(results, files, types, schema), json_columns)

    totals = finished.totals()
    return Exported(target.name, totals.results, max(0, sum(record.rows or 0 for record in records) - totals.rows))


def _holds_json(kind: pa.DataType) -> bool:
    return stored_type(kind) != kind and kind != pa.null()


def _find_files(records: list[InputRecord], moved_inputs: Sequence[str], output: str) -> list[InputFile]:
    moved = {file.source: file for file in find_inputs(moved_inputs, output).files}
    hint = "Say where the run's input is with --input."
    try:
        files = [moved.get(record.source) or look_at(locate(record.location), record.source) for record in records]
    except BatchgenError as error:
        raise type(error)(f"{error} {hint}") from None
    identities = identify(files, {record.source: record.identity for record in records})
    for record, file, identity in zip(records, files, identities, strict=True):
        if identity != record.identity:
            raise UsageError(f"{file.location.name} has changed since the run, so its rows would not match. {hint}")
    return files


def _check_target(target: Location, output: Location, files: list[InputFile]) -> None:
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


def _join(
    results: Iterator[pa.RecordBatch], files: list[InputFile], types: dict[str, pa.DataType], schema: pa.Schema
) -> Iterator[pa.RecordBatch]:
    numbers = {file.source: number for number, file in enumerate(files)}
    batch = next(results, None)
    for block in read_blocks(files):
        start = _places(numbers[block.file.source], block.first_row)
        columns = None
        while batch is not None and (end := np.searchsorted(batch["place"].to_numpy(), start + block.size)):
            if columns is None:
                columns = [_input_column(block, name, kind) for name, kind in types.items()]
            ours, rows = batch.slice(0, end).columns, pa.array(batch["place"].to_numpy()[:end] - start)
            joined = [*ours[: len(KEY)], *(column.take(rows) for column in columns), *ours[len(KEY) : -1]]
            yield pa.RecordBatch.from_arrays(joined, schema=schema)
            batch = batch.slice(end) if end < len(batch) else next(results, None)
        if batch is None:
            return
    raise BatchgenError("The results name rows that the input does not have.")


def _input_column(block: Block, name: str, kind: pa.DataType) -> pa.Array:
    column = block.columns.get(name)
    if column is None:
        return pa.nulls(block.size, stored_type(kind))
    if isinstance(column, pa.Array) and normal_type(column.type) == kind:
        with contextlib.suppress(pa.ArrowException):  # as with text that is not UTF-8, which then becomes null
            column.validate(full=True)
            return column.cast(stored_type(kind))
    return to_array(block.to_python(column), kind)
