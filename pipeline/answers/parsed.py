"""A JSON schema as an Arrow type, and outputs that follow it as values of that type."""

import json
import math
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from batchgen.pipeline.input.types import JSON_TEXT, values_type
from batchgen.pipeline.settings.schemas import close_objects, referenced

_SCALARS = {"string": pa.string(), "integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}
_MAX_DEPTH = 24  # Parquet readers refuse a schema that is much deeper
_MAX_PARTS = 10_000  # references can make a short schema stand for a vast one


class Parsed:
    def __init__(self, schema: str) -> None:
        self._root, self._parts = close_objects(json.loads(schema)), 0
        self._kind = self._kind_of(self._root, ("#",), 0)
        self.type = _stored(self._kind)

    def array(self, outputs: Sequence[str | None]) -> pa.Array:
        return pa.array([None if output is None else self._value(output) for output in outputs], self.type)

    def _value(self, output: str) -> Any:
        try:
            return _typed(json.loads(output), self._kind)
        except (ValueError, RecursionError, OverflowError):  # a number or a nesting too large to hold
            return None

    def _kind_of(self, schema: Any, within: tuple[str, ...], depth: int) -> pa.DataType:
        """A type for every valid value, with JSON_TEXT for the parts that have none. Any of them may be null."""
        self._parts += 1
        if not isinstance(schema, dict) or depth > _MAX_DEPTH or self._parts > _MAX_PARTS:
            return JSON_TEXT
        if "enum" in schema or "const" in schema:
            kind = values_type(schema.get("enum") or [schema.get("const")])
            return kind if kind in _SCALARS.values() else JSON_TEXT
        if "type" in schema:
            names = {schema["type"]} if isinstance(schema["type"], str) else set(schema["type"])
            return self._named(names - {"null"}, schema, within, depth + 1)
        if (reference := schema.get("$ref")) and reference not in within:
            return self._kind_of(referenced(self._root, reference), (*within, reference), depth)
        branches = schema.get("anyOf") or schema.get("oneOf") or []
        branches = schema["allOf"] if len(schema.get("allOf", [])) == 1 else branches
        kinds = {self._kind_of(branch, within, depth) for branch in branches if branch != {"type": "null"}}
        if kinds == {pa.int64(), pa.float64()}:
            return pa.float64()
        return kinds.pop() if len(kinds) == 1 else JSON_TEXT

    def _named(self, names: set[str], schema: dict[str, Any], within: tuple[str, ...], depth: int) -> pa.DataType:
        if names == {"array"} and "prefixItems" not in schema:
            return pa.list_(self._kind_of(schema.get("items"), within, depth))
        is_open = schema.get("additionalProperties", False) is not False or "patternProperties" in schema
        if names == {"object"} and schema.get("properties") and not is_open:
            return pa.struct({name: self._kind_of(part, within, depth) for name, part in schema["properties"].items()})
        names = names - {"integer"} if "number" in names else names
        return _SCALARS.get(names.pop(), JSON_TEXT) if len(names) == 1 else JSON_TEXT


def _stored(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.StructType):
        return pa.struct({field.name: _stored(field.type) for field in kind})
    if isinstance(kind, pa.ListType):
        return pa.list_(_stored(kind.value_type))
    return pa.string() if kind == JSON_TEXT else kind


def _typed(value: Any, kind: pa.DataType) -> Any:
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    if isinstance(kind, pa.StructType):
        return {field.name: _typed(value.get(field.name), field.type) for field in kind}
    if isinstance(kind, pa.ListType):
        return [_typed(item, kind.value_type) for item in value]
    if pa.types.is_floating(kind):
        if math.isinf(value):  # as JSON's 1e999 is read
            raise OverflowError
        return float(value)
    if pa.types.is_integer(kind) and not -(2**63) <= value < 2**63:
        raise OverflowError
    return value
