"""Writes a stream of batches as one Parquet or JSONL file, which appears only once it is complete."""

import base64
import contextlib
import datetime
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.pipeline.errors import BatchgenError, UsageError
from batchgen.pipeline.locations import Location, describe

ROW_GROUP_BYTES = 64 << 20


def check_format(target: Location) -> None:
    if not target.name.endswith((".parquet", ".jsonl")):
        raise UsageError(f"{target.name} must end in .parquet or .jsonl, which says what to write.")


def write_file(
    target: Location, schema: pa.Schema, batches: Iterator[pa.RecordBatch], json_columns: Sequence[str]
) -> None:
    """`json_columns` hold JSON as text, which JSONL can give back as the values that they were."""
    with _appearing_whole(target) as path:
        if target.name.endswith(".parquet"):
            _write_parquet(path, schema, batches)
        else:
            _write_jsonl(path, _records(batches, json_columns))


def write_lines(target: Location, records: Iterable[dict[str, Any]]) -> None:
    with _appearing_whole(target) as path:
        _write_jsonl(path, records)


@contextlib.contextmanager
def _appearing_whole(target: Location) -> Iterator[str]:
    beside = os.path.dirname(target.path) if target.is_local else None  # so that a rename can finish the job
    with _failing_as(target), tempfile.TemporaryDirectory(prefix=".batchgen-export-", dir=beside) as folder:
        path = os.path.join(folder, "export")
        yield path
        if target.is_local:
            os.replace(path, target.path)
        else:
            target.fs.put_file(path, target.path)


@contextlib.contextmanager
def _failing_as(target: Location) -> Iterator[None]:
    try:
        yield
    except BatchgenError:
        raise
    except Exception as error:  # each store's client has errors of its own
        raise BatchgenError(f"Cannot write {target.name}: {describe(error)}") from None


def _write_parquet(path: str, schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> None:
    with pq.ParquetWriter(path, schema, compression="zstd") as writer:
        group, size = [], 0
        for batch in batches:
            group.append(batch)
            size += batch.nbytes
            if size >= ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.Table.from_batches(group))


def _records(batches: Iterator[pa.RecordBatch], json_columns: Sequence[str]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        columns = {name: _cells(batch[name]) for name in batch.schema.names}
        for name in json_columns:
            columns[name] = [None if text is None else json.loads(text) for text in columns[name]]
        yield from (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))


def _cells(column: pa.Array) -> list[Any]:
    """Maps become objects. Asking for that slows Arrow down for any column."""
    if column.null_count == len(column):
        return [None] * len(column)
    return column.to_pylist(maps_as_pydicts="strict" if "map<" in str(column.type) else None)


def _write_jsonl(path: str, records: Iterable[dict[str, Any]]) -> None:
    encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_as_text)
    with open(path, "w", encoding="utf-8") as file:
        for record in records:
            try:
                line = encoder.encode(record)
            except ValueError:  # JSON has no NaN or infinity
                line = encoder.encode(json.loads(json.dumps(record, default=_as_text), parse_constant=lambda _: None))
            file.write(f"{line}\n")


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)
