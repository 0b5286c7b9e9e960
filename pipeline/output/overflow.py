"""Keeps the copied values that do not fit their column, whose type only the start of a large JSONL input decided."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import pyarrow as pa

from batchgen.pipeline.input.types import can_hold, long_integers, paths_of, values_type
from batchgen.pipeline.output.schema import OVERFLOW
from batchgen.pipeline.rows.row import Row


class Overflow:
    def __init__(self, types: Mapping[str, pa.DataType], sources: Collection[str], warn: Callable[[str], None]) -> None:
        """`sources` are the JSONL files, whose values may not fit `types`."""
        self._types, self._sources, self._warn = types, sources, warn
        self._warned: set[str] = set()

    def take_misfits(self, rows: Sequence[Row], columns: dict[str, list[Any]]) -> pa.Array:
        """Moves each such value out of the rows' `columns`, into a JSON object for its row."""
        places = [at for at, row in enumerate(rows) if row.source in self._sources]
        misfits: dict[int, dict[str, Any]] = {}
        for name, cells in columns.items():
            if self._fits(name, [cells[at] for at in places]):
                continue
            for at in places:
                if not self._fits(name, [cells[at]]):
                    self._tell(name, rows[at])
                    misfits.setdefault(at, {})[name], cells[at] = cells[at], None
        texts = [json.dumps(misfits[at], ensure_ascii=False) if at in misfits else None for at in range(len(rows))]
        return pa.array(texts, pa.string())

    def _fits(self, name: str, values: list[Any]) -> bool:
        kind, held = values_type(values), self._types.get(name)
        if held is None or kind == pa.null():
            return kind == pa.null()
        floats = paths_of(held, pa.types.is_floating)
        return can_hold(held, kind) and not (floats and floats & long_integers(values, kind))

    def _tell(self, name: str, row: Row) -> None:
        if name not in self._warned:
            self._warned.add(name)
            before = f"as {self._types[name]}" if name in self._types else "not at all"
            self._warn(
                f"The `{name}` of {row.source} row {row.row} does not fit the results, which have that column "
                f"{before}. Such values go to the column `{OVERFLOW}`, and `export` puts them back."
            )
