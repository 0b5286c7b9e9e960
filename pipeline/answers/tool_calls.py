"""Finds tool calls in an answer. One that is cut off or malformed is left as text."""

import json
import re
from typing import Any

_TAGGED = re.compile(r"<tool_call>\s*")  # Hermes and Qwen
_CLOSING = re.compile(r"\s*(</tool_call>|\Z)")
_BARE = re.compile(r"\s*(<\|python_tag\|>)?\s*")  # Llama, whose whole answer is calls
_BETWEEN = re.compile(r"\s*;?\s*")

Call = tuple[str, str]


def find_tool_calls(text: str) -> tuple[str, list[Call]]:
    """The rest of the text, and each call's name and JSON arguments."""
    return _tagged(text) if _TAGGED.search(text) else ("", calls) if (calls := _bare(text)) else (text, [])


def _tagged(text: str) -> tuple[str, list[Call]]:
    rest, calls, position = [], [], 0
    while opening := _TAGGED.search(text, position):
        call, end = _call_at(text, opening.end())
        if call and (closing := _CLOSING.match(text, end)):
            rest.append(text[position : opening.start()])
            calls.append(call)
            position = closing.end()
        else:
            rest.append(text[position : opening.end()])
            position = opening.end()
    return "".join([*rest, text[position:]]).strip(), calls


def _bare(text: str) -> list[Call]:
    calls, position = [], _skip(_BARE, text, 0)
    while position < len(text):
        call, end = _call_at(text, position)
        if not call:
            return []
        calls.append(call)
        position = _skip(_BETWEEN, text, end)
    return calls


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def _call_at(text: str, position: int) -> tuple[Call | None, int]:
    """A JSON parser finds the end, since an argument may hold a brace or a closing tag."""
    value: Any
    try:
        value, end = json.JSONDecoder().raw_decode(text, position)
        match value:
            case {"name": str(name), "arguments": dict(given)} | {"name": str(name), "parameters": dict(given)}:
                arguments = json.dumps(given, ensure_ascii=False, allow_nan=False)
                (name + arguments).encode()  # half a surrogate pair is no text
                return (name, arguments), end
    except (ValueError, RecursionError):
        pass
    return None, position
