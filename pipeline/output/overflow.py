"""Keeps the copied values that do not fit their column, whose type only the start of a large JSONL input decided."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import pyarrow as pa

from batchgen.pipeline.answers.completion import Completion
from batchgen.pipeline.errors import UsageError
from batchgen.pipeline.input.types import can_hold, long_integers, paths_of, values_type
from batchgen.pipeline.output.schema import generated_fields

OVERFLOW = "_overflow"


def with_overflow(schema: pa.Schema) -> pa.Schema:
    """The column goes with the copied ones, which `export` takes from the input itself."""
    if OVERFLOW in schema.names:
        raise UsageError(f"--keep cannot copy a column called `{OVERFLOW}` from large JSONL. `export` joins it.")
    return schema.insert(len(schema) - len(generated_fields(schema)), pa.field(OVERFLOW, pa.string()))


def has_overflow(schema: pa.Schema, carried: Collection[str]) -> bool:
    return OVERFLOW in schema.names and OVERFLOW not in carried


class Overflow:
    def __init__(
        self,
        carried: Sequence[str],
        types: Mapping[str, pa.DataType],
        sources: Collection[str],
        has_column: bool,
        warn: Callable[[str], None],
    ) -> None:
        """`sources` are the JSONL files whose values may not fit `types`."""
        self._carried, self._types, self._sources = carried, types, sources
        self._has_column, self._warn = has_column, warn
        self._warned: set[str] = set()

    def build(self, completions: Sequence[Completion], build: Callable[[Sequence[Completion]], pa.Table]) -> pa.Table:
        """What `build` makes of them, with each such value moved from its own column into a JSON object."""
        misfits = self._misfits(completions)
        if not misfits:
            return build(completions)
        fitting = list(completions)
        for at, cells in misfits.items():
            row = completions[at].row
            carried = tuple(None if n in cells else cell for n, cell in zip(self._carried, row.carried, strict=True))
            fitting[at] = completions[at]._replace(row=row._replace(carried=carried))
        texts = [json.dumps(misfits[at], ensure_ascii=False) if at in misfits else None for at in range(len(fitting))]
        return build(fitting).append_column(OVERFLOW, pa.array(texts, pa.string()))

    def _misfits(self, completions: Sequence[Completion]) -> dict[int, dict[str, Any]]:
        """By position, the values by column."""
        rows = {at: each.row for at, each in enumerate(completions) if each.row.source in self._sources}
        misfits: dict[int, dict[str, Any]] = {}
        for index, name in enumerate(self._carried):
            if self._fits(name, [row.carried[index] for row in rows.values()]):
                continue
            for at, row in rows.items():
                if not self._fits(name, [row.carried[index]]):
                    self._tell(name, f"{row.source} row {row.row}")
                    misfits.setdefault(at, {})[name] = row.carried[index]
        return misfits

    def _fits(self, name: str, values: list[Any]) -> bool:
        kind, held = values_type(values), self._types.get(name)
        if held is None or kind == pa.null():
            return kind == pa.null()
        floats = paths_of(held, pa.types.is_floating)
        return can_hold(held, kind) and not (floats and floats & long_integers(values, kind))

    def _tell(self, name: str, place: str) -> None:
        before = f"as {self._types[name]}" if name in self._types else "not at all"
        cause = f"The `{name}` of {place} does not fit the results, which have that column {before}."
        if not self._has_column:
            raise UsageError(f"{cause} Give the file an output of its own.")
        if name not in self._warned:
            self._warned.add(name)
            self._warn(f"{cause} Such values go to the column `{OVERFLOW}`, and `export` puts them back.")
