"""Reads the structure of a JSON schema, and holds its objects to the keys that they list."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_BRANCHES = ("allOf", "anyOf", "oneOf")
_SETTLED = frozenset(("additionalProperties", "patternProperties", "const", "enum"))  # these say which keys may come
_CONTENTS = _SETTLED | {"properties", "required", "items", "prefixItems"}


def referenced(root: Schema, reference: str) -> Any:
    """The part that a `$ref` points to, or None if it is no pointer into `root`."""
    start, *steps = unquote(reference).split("/")
    target: Any = root if start == "#" else None
    for step in steps:
        target = {str(index): item for index, item in enumerate(target)} if isinstance(target, list) else target
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def close_objects(root: Schema) -> Schema:
    """Forbids, in place, the keys that an object does not list. A small model would invent them without end.

    Where several parts describe one value, as under `allOf`, closing one would forbid the keys of the others. The part
    that joins them is closed instead, with the keys of all, and what lies below it is left as it is.
    """
    reached: dict[bool, dict[int, Schema]] = {False: {}, True: {}}  # by whether a part above joins several
    waiting = [(root, False)]
    while waiting:
        part, is_joined = waiting.pop()
        if id(part) not in reached[is_joined]:
            reached[is_joined][id(part)] = part
            is_joined = is_joined or _joins(part)
            waiting += [(child, is_joined) for child in (*_beside(root, part), *_inside(part))]
    for number, part in reached[False].items():
        if number not in reached[True] and (keys := _listed(_family(root, part) if _joins(part) else [part])):
            part["properties"] = {key: _mapping(part, "properties").get(key, True) for key in keys}
            part["additionalProperties"] = False
    return root


def _joins(part: Schema) -> bool:
    own = (not _CONTENTS.isdisjoint(part)) + ("patternProperties" in part and "properties" in part)
    return own + len(_sequence(part, "allOf")) + len(part.keys() & {"$ref", "anyOf", "oneOf"}) > 1


def _listed(family: list[Schema]) -> list[str]:
    """No keys, if the parts have no properties or say themselves which others may come."""
    keys = [key for part in family for key in _mapping(part, "properties")]
    if not keys or not all(map(_SETTLED.isdisjoint, family)):
        return []
    return keys + [key for part in family for key in _sequence(part, "required") if isinstance(key, str)]


def _family(root: Schema, part: Schema) -> list[Schema]:
    """All that describe the part's value, in the order in which they are written."""
    found, waiting = {}, [part]
    while waiting:
        if id(part := waiting.pop()) not in found:
            found[id(part)] = part
            waiting += reversed(list(_beside(root, part)))
    return list(found.values())


def _beside(root: Schema, part: Schema) -> Iterator[Schema]:
    target = referenced(root, part["$ref"]) if isinstance(part.get("$ref"), str) else None
    return _schemas(target, *(branch for name in _BRANCHES for branch in _sequence(part, name)))


def _inside(part: Schema) -> Iterator[Schema]:
    named = *_mapping(part, "properties").values(), *_mapping(part, "patternProperties").values()
    return _schemas(*named, part.get("additionalProperties"), part.get("items"), *_sequence(part, "prefixItems"))


def _schemas(*parts: Any) -> Iterator[Schema]:
    return (part for part in parts if isinstance(part, dict))


def _mapping(part: Schema, name: str) -> Schema:
    """A keyword of the wrong type is llguidance's to refuse."""
    return part[name] if isinstance(part.get(name), dict) else {}


def _sequence(part: Schema, name: str) -> list[Any]:
    return part[name] if isinstance(part.get(name), list) else []
