"""The ways in which tables spell one value."""

import json
import math
from typing import Any


def is_unset(value: Any) -> bool:
    """pandas writes a missing number as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def from_json(cell: Any) -> Any:
    """Tables often hold objects and lists as JSON text. Other text is returned, to be refused by its reader."""
    if not isinstance(cell, str):
        return None if is_unset(cell) else cell
    try:
        value = json.loads(cell)
        json.dumps(value, ensure_ascii=False).encode()  # half a surrogate pair is no text
    except (ValueError, RecursionError):
        return cell
    return value


def as_object(cell: Any) -> dict[Any, Any] | None:
    """A table can hold an object as a struct, as JSON text, or as a map, which Arrow gives as pairs."""
    value = from_json(cell)
    if isinstance(value, list | tuple) and all(isinstance(pair, tuple) and len(pair) == 2 for pair in value):
        return dict(value)
    return value if isinstance(value, dict) else None


def without_nulls(value: Any) -> Any:
    """A struct has the keys of every row, and those that this row lacked are null."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def show(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
