"""A run of consecutive records of one file, whatever its format."""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import pyarrow as pa

from batchgen.pipeline.cells import without_nulls

# Python values are for JSON that has no single Arrow type, or that Arrow would not keep as it is.
Column: TypeAlias = pa.Array | list[Any]


def plain_name(name: str) -> str:
    """Columns are looked up by this, so that `Prompt` is `prompt`. A CSV's first name often keeps its BOM."""
    return name.removeprefix("\ufeff").strip().lower()


def among(names: list[str], wanted: Collection[str] | None) -> list[str]:
    """The names that spell a wanted column. None wants them all."""
    plain = None if wanted is None else set(map(plain_name, wanted))
    return [name for name in names if plain is None or plain_name(name) in plain]


@dataclass
class Block:
    source: str
    size: int  # records
    columns: dict[str, Column]
    names: list[str]  # also of the columns that were not asked for
    errors: dict[int, str] = field(default_factory=dict)  # by index, the records that could not be read
    first_row: int = 0
    file_bytes: float = 0  # how much of the stored file these records stand for

    def slices(self, size: int) -> Iterator["Block"]:
        """Consecutive blocks of at most so many records."""
        for start in range(0, self.size, size):
            count = min(size, self.size - start)
            yield replace(
                self,
                size=count,
                columns={name: _slice(column, start, count) for name, column in self.columns.items()},
                errors={at - start: error for at, error in self.errors.items() if 0 <= at - start < count},
                first_row=self.first_row + start,
                file_bytes=self.file_bytes * count / self.size,
            )

    def column(self, name: str) -> Column | None:
        """The column of this name, in any case of letters. Where records spell it differently, the exact name wins."""
        spellings = sorted(among(list(self.columns), [name]), key=name.__ne__)
        if len(spellings) < 2:
            return self.columns[spellings[0]] if spellings else None
        cells = zip(*(self.to_python(self.columns[key]) for key in spellings), strict=True)
        return [next((value for value in values if value is not None), None) for values in cells]

    def values(self, name: str) -> list[Any]:
        """The cells of a column as Python values, which are None if there is no such column."""
        column = self.column(name)
        return [None] * self.size if column is None else self.to_python(column)

    def objects(self, name: str) -> list[Any]:
        """Like `values`, but an object has only the keys that its own record gave it."""
        column, cells = self.column(name), self.values(name)
        is_nested = isinstance(column, pa.Array) and pa.types.is_nested(column.type)
        return list(map(without_nulls, cells)) if is_nested else cells

    def to_python(self, column: Column) -> list[Any]:
        """A cell that has no Python value, such as text that is not UTF-8, becomes None and an entry in `errors`."""
        if isinstance(column, list):
            return column
        with contextlib.suppress(ValueError, OverflowError):
            return column.to_pylist()
        # Python has no nanoseconds and no year 10000, but Arrow takes a time back as a plain number.
        column = column.view(_times_as_numbers(column.type))
        return [self._cell(column, index) for index in range(self.size)]

    def _cell(self, column: pa.Array, index: int) -> Any:
        try:
            return column[index].as_py()
        except (ValueError, OverflowError) as error:
            self.errors[index] = f"row {self.first_row + index} of {self.source} cannot be read: {error}"
            return None


def _slice(column: Column, start: int, count: int) -> Column:
    cells = column[start : start + count]
    return cells if isinstance(cells, list) else pa.concat_arrays([cells])  # a view would pickle all of its array


def _times_as_numbers(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([child.with_type(_times_as_numbers(child.type)) for child in kind])
    if pa.types.is_list(kind):
        return pa.list_(_times_as_numbers(kind.value_type))
    return pa.int64() if pa.types.is_temporal(kind) and kind.bit_width == 64 else kind
