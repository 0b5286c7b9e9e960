"""A list, a table or a data frame as an input file in memory, so that its rows are read just as a run reads them."""

import json
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.pipeline.input.block import among
from batchgen.pipeline.input.files import InputFile, look_at
from batchgen.pipeline.locations import Location

SOURCE = "input"


def as_input_file(rows: Any, columns: Collection[str]) -> InputFile:
    """Only the `columns` keep their cells, so the others cost nothing and may hold any object."""
    if hasattr(type(rows), "to_list"):  # a column of pandas or Polars
        rows = rows.to_list()
    elif isinstance(rows, pa.Array | pa.ChunkedArray):
        rows = rows.to_pylist()
    elif isinstance(rows, np.ndarray):
        rows = rows.tolist()
    pandas = sys.modules.get("pandas")  # it is optional, and a caller who has one of its frames has imported it
    if isinstance(rows, Sequence) and not isinstance(rows, str | bytes):
        data = _as_jsonl(rows, columns)
    elif pandas and isinstance(rows, pandas.DataFrame):
        data = _as_parquet(list(map(str, rows.columns)), [column for _, column in rows.items()], columns)
    elif hasattr(rows, "__arrow_c_stream__"):
        table = pa.table(rows)
        data = _as_parquet(table.column_names, table.columns, columns)
    else:
        raise TypeError(
            f"The rows must be a list, an Arrow table or a data frame, not {type(rows).__name__}. "
            "Put a single prompt in a list."
        )
    return look_at(Location(_Memory(data), SOURCE, "The input"), SOURCE)


def _as_jsonl(items: Sequence[Any], columns: Collection[str]) -> bytes:
    records = list(map(_record, items))
    names = {name for record in records for name in record}
    unread = names - set(among([name for name in names if isinstance(name, str)], columns))
    encode, lines = json.JSONEncoder(default=_plain).encode, []
    for number, record in enumerate(records):
        try:
            lines.append(encode({name: None if name in unread else cell for name, cell in record.items()}))
        except (TypeError, ValueError) as error:
            raise TypeError(f"Row {number} cannot be read: {error}.") from None
    return "\n".join(lines).encode()


def _record(item: Any) -> Mapping[str, Any]:
    if isinstance(item, Mapping):
        return item
    if hasattr(item, "tolist"):
        item = item.tolist()
    if isinstance(item, list | tuple):
        return {"messages" if item and isinstance(item[0], Mapping) else "prompt_token_ids": item}
    return {"prompt": item}


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # of NumPy or torch
        return value.tolist()
    raise TypeError(f"a list takes only values that JSON has, and no {type(value).__name__}")


def _as_parquet(names: list[str], cells: list[Any], columns: Collection[str]) -> pa.Buffer:
    wanted, sink = among(names, columns), pa.BufferOutputStream()
    arrays = [_array(n, c) if n in wanted else pa.nulls(len(c)) for n, c in zip(names, cells, strict=True)]
    try:
        table = pa.table(arrays, names)
        pq.write_table(table, sink, compression="none", use_dictionary=False, write_statistics=False)
    except pa.ArrowException as error:
        raise TypeError(f"The table cannot be read: {error}. Give the rows as a list of dicts instead.") from None
    return sink.getvalue()


def _array(name: str, column: Any) -> pa.Array | pa.ChunkedArray:
    try:
        return column if isinstance(column, pa.ChunkedArray) else pa.array(column)
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise TypeError(f'The column `{name}` has no one type: {error}. Give frame.to_dict("records").') from None


class _Memory(fsspec.AbstractFileSystem):
    """Holds one file. fsspec's own memory file system is shared by the whole process."""

    cachable = False

    def __init__(self, data: bytes | pa.Buffer) -> None:
        super().__init__()
        self._data = memoryview(data)

    def info(self, path: str) -> dict[str, Any]:
        return {"name": path, "type": "file", "size": len(self._data)}

    def cat_file(self, path: str, start: int, end: int) -> bytes:
        return bytes(self._data[start:end])
