"""A run of consecutive records of one file, whatever its format."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from batchgen.pipeline.input.files import InputFile

# Python values are for JSON that has no single Arrow type, or that Arrow would not keep as it is.
Column = pa.Array | list[Any]


def plain_name(name: str) -> str:
    """Columns are looked up by this, so that `Prompt` is `prompt`."""
    return name.strip().lower()


def among(names: list[str], wanted: Collection[str] | None) -> list[str]:
    """The names that spell a wanted column. None wants them all."""
    plain = None if wanted is None else set(map(plain_name, wanted))
    return [name for name in names if plain is None or plain_name(name) in plain]


@dataclass
class Block:
    file: InputFile
    size: int  # records
    columns: dict[str, Column]
    names: list[str]  # also of the columns that were not asked for
    errors: dict[int, str] = field(default_factory=dict)  # by index, the records that could not be read
    first_row: int = 0
    file_bytes: float = 0  # how much of the stored file these records stand for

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

    def to_python(self, column: Column) -> list[Any]:
        """A cell that has no Python value, such as text that is not UTF-8, becomes None and an entry in `errors`."""
        if isinstance(column, list):
            return column
        if pa.types.is_timestamp(column.type) and column.type.unit == "ns":
            return list(column.to_numpy(zero_copy_only=False))  # a datetime would drop the nanoseconds
        try:
            return column.to_pylist()
        except (ValueError, OverflowError):
            return [self._cell(column, index) for index in range(self.size)]

    def _cell(self, column: pa.Array, index: int) -> Any:
        try:
            return column[index].as_py()
        except (ValueError, OverflowError) as error:
            self.errors[index] = f"row {self.first_row + index} of {self.file.source} cannot be read: {error}"
            return None
