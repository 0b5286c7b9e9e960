"""One Arrow type for a column whose values come from many records and files."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from batchgen.pipeline.input.block import Column

Path = tuple[str, ...]  # the keys that lead to a value inside a cell

JSON_TEXT = pa.json_()  # for values whose type varies; it is stored as a plain string
_EXACT_IN_FLOATS = 1 << 53  # integers from here on may be rounded
_MAX_FIELDS = 256  # an object with more keys is a dictionary, and no record
_SCALARS = {type(None): pa.null(), bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}


def column_type(column: Column) -> pa.DataType:
    return values_type(column) if isinstance(column, list) else arrow_type(column.type)


def arrow_type(kind: pa.DataType) -> pa.DataType:
    """A file's own JSON column is text already, and must not be encoded a second time."""
    return pa.string() if isinstance(kind, pa.JsonType) else normal_type(kind)


def normal_type(kind: pa.DataType) -> pa.DataType:
    """The type without what only says how its values are laid out."""
    if pa.types.is_dictionary(kind):
        return normal_type(kind.value_type)
    return pa.string() if kind in (pa.large_string(), pa.string_view()) else kind


def values_type(values: list[Any]) -> pa.DataType:
    """The type of JSON values. Unlike Arrow's inference, it never takes text for a date."""
    classes = set(map(type, values)) - {type(None)}
    if classes == {list}:
        return _list_of(values_type([item for value in values if value for item in value]))
    if classes == {dict}:
        objects = [value for value in values if value]
        keys = dict.fromkeys(key for value in objects for key in value)
        if len(keys) > _MAX_FIELDS:
            return JSON_TEXT
        return _struct_of({key: values_type([value.get(key) for value in objects]) for key in keys})
    if int in classes:
        whole = values if classes == {int} and None not in values else [v for v in values if type(v) is int]
        if max(max(whole), -min(whole) - 1) >= (1 << 63 if classes == {int} else _EXACT_IN_FLOATS):
            return JSON_TEXT
    return merge_types(_SCALARS.get(kind, JSON_TEXT) for kind in classes)


def is_beyond_floats(numbers: Column) -> bool:
    ends = pc.min_max(numbers).as_py().values()
    return any(abs(end or 0) >= _EXACT_IN_FLOATS for end in ends)


def leaves(array: pa.Array, path: Path = ()) -> Iterator[tuple[Path, pa.Array]]:
    """The plain values inside an array's lists and objects."""
    if pa.types.is_struct(array.type):
        for field, child in zip(array.type, array.flatten(), strict=True):
            yield from leaves(child, (*path, field.name))
    elif pa.types.is_list(array.type) or pa.types.is_large_list(array.type):
        yield from leaves(array.flatten(), path)
    else:
        yield path, array


def paths_of(kind: pa.DataType, is_wanted: Callable[[pa.DataType], bool]) -> set[Path]:
    return {path for path, leaf in leaves(pa.nulls(0, kind)) if is_wanted(leaf.type)}


def long_integers(column: Column, kind: pa.DataType) -> set[Path]:
    """Where a column of that type has integers that floats would round."""
    if not paths_of(kind, pa.types.is_int64):
        return set()
    array = to_array(column, kind) if isinstance(column, list) else column
    return {path for path, leaf in leaves(array) if leaf.type == pa.int64() and is_beyond_floats(leaf)}


def merge_types(kinds: Iterable[pa.DataType]) -> pa.DataType:
    """The narrowest type that holds the values of them all."""
    return reduce(_merge, kinds, pa.null())


def stored_type(kind: pa.DataType) -> pa.DataType:
    """The type that `to_array` gives, which Parquet can hold."""
    return pa.string() if _is_text(kind) else kind


def can_hold(kind: pa.DataType, other: pa.DataType) -> bool:
    return _is_text(kind) or _merge(kind, other) == kind


def to_array(values: list[Any], kind: pa.DataType) -> pa.Array:
    """Python values as an array of `stored_type(kind)`."""
    if _is_text(kind):
        as_it_is = (type(None), str) if kind in (pa.string(), pa.null()) else (type(None),)
        values = [v if isinstance(v, as_it_is) else json.dumps(v, ensure_ascii=False, default=str) for v in values]
    elif kind == pa.float64():
        values = [float(value) if type(value) is int else value for value in values]
    return pa.array(values, stored_type(kind))


def _is_text(kind: pa.DataType) -> bool:
    return kind in (JSON_TEXT, pa.string(), pa.null()) or _has_empty_struct(kind)


def _has_empty_struct(kind: pa.DataType) -> bool:
    children = [kind.field(index).type for index in range(kind.num_fields)]
    return any(map(_has_empty_struct, children)) if children else pa.types.is_struct(kind)


def _merge(a: pa.DataType, b: pa.DataType) -> pa.DataType:
    if a == b or pa.types.is_null(b):
        return a
    if pa.types.is_null(a):
        return b
    a, b = normal_type(a), normal_type(b)
    if a == b:
        return a
    if all(pa.types.is_floating(kind) or (pa.types.is_integer(kind) and kind != pa.uint64()) for kind in (a, b)):
        return pa.int64() if pa.types.is_integer(a) and pa.types.is_integer(b) else pa.float64()
    if pa.types.is_timestamp(a) and pa.types.is_timestamp(b) and a.tz == b.tz:
        return max(a, b, key=lambda kind: ("s", "ms", "us", "ns").index(kind.unit))
    if all(pa.types.is_list(kind) or pa.types.is_large_list(kind) for kind in (a, b)):
        return _list_of(_merge(a.value_type, b.value_type))
    if pa.types.is_struct(a) and pa.types.is_struct(b):
        fields = {field.name: field.type for field in a}
        return _struct_of(fields | {field.name: _merge(fields.get(field.name, pa.null()), field.type) for field in b})
    return JSON_TEXT


def _list_of(item: pa.DataType) -> pa.DataType:
    return JSON_TEXT if item == JSON_TEXT else pa.list_(item)


def _struct_of(fields: dict[str, pa.DataType]) -> pa.DataType:
    return JSON_TEXT if JSON_TEXT in fields.values() or len(fields) > _MAX_FIELDS else pa.struct(fields)
