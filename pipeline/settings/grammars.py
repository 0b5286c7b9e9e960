"""JSON schemas and regular expressions as llguidance's grammars. What it would not enforce is refused."""

import json
import re
from functools import lru_cache

from batchgen.pipeline.errors import RowError
from batchgen.pipeline.model.tokenizer import Tokenizer
from batchgen.pipeline.settings.schemas import Schema, close_objects

MAX_CHARACTERS = 200_000  # of a regex, or of a schema as compact JSON

# These replace any that the schema has, which could tell llguidance to pass over keywords.
_JSON_OPTIONS = {
    "whitespace_pattern": r" |\n[ \t]{0,24}",  # at most once between two parts, so it cannot run on
    "json_allowed_escapes": 'nrbtf\\"',  # with \u, "\u0061" could be an extra key that overwrites "a"
}
_ESCAPED = re.compile(r"\\+(\W)|\[(\W)\]")  # the two ways to write a sign in a regex
_SHAPING = frozenset(("type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf", "properties", "items", "prefixItems"))


def checked_schema(schema: Schema) -> str:
    """The schema as text, in which the order of the properties is that of the output."""
    try:
        text = json.dumps(schema, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RowError(f"`json_schema` is not JSON: {error}") from None
    text = _checked("json_schema", text)
    if schema and _SHAPING.isdisjoint(schema):  # such as an example of an answer, whose keys would all be passed over
        advice = "give only what is under `schema`" if "schema" in schema else 'start it as in {"type": "object", ...}'
        raise RowError(f"`json_schema` has no `type` or the like, so it would allow any JSON; {advice}")
    return text


def checked_regex(regex: str) -> str:
    return _checked("regex", regex)


def schema_grammar(schema: str, after_thinking: bool = False) -> str:
    return _grammar(close_objects(json.loads(schema)), gap=r"/\n{1,2}/? " if after_thinking else "")


def regex_grammar(regex: str) -> str:
    from llguidance import regex_to_lark  # a job without constraints saves the time

    return f"start: /{regex_to_lark(regex, '')}/"


def with_control_tokens_as_text(grammar: str, tokenizer: Tokenizer) -> str:
    """Where a grammar forces the text of a control token, llguidance takes that token and then refuses it.

    Such a grammar forces no tokens, so the model spells the text out.
    """
    text = _ESCAPED.sub(r"\1\2", grammar)
    return grammar if tokenizer.protect(text) == text else f'%llguidance {{"no_forcing": true}}\n{grammar}'


def _grammar(schema: Schema, gap: str = "") -> str:
    return f"start: {gap}answer\nanswer: %json {json.dumps(schema | {'x-guidance': _JSON_OPTIONS})}"


def _checked(name: str, text: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise RowError(f"`{name}` has {len(text):,} characters, over the limit of {MAX_CHARACTERS:,}")
    if fault := _fault(name, text):
        raise RowError(f"`{name}` is not supported: {fault}")
    return text


@lru_cache(64)  # rows often bring copies of one schema
def _fault(name: str, text: str) -> str | None:
    from llguidance import LLMatcher

    try:
        # A schema is judged as it was written: closing its objects could hide that the branches of a oneOf overlap.
        grammar = regex_grammar(text) if name == "regex" else _grammar(json.loads(text, object_hook=_refuse_inexact))
    except (RowError, RecursionError) as error:
        return str(error)
    _, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    return _in_short(messages[0]) if messages else None


def _in_short(message: str) -> str:
    """Leaves out the places in a grammar that the user never wrote, and advice about llguidance's options."""
    lines = message.strip().splitlines()
    cause = next((line for line in lines if line.startswith("error: ")), lines[0])
    cause = cause.removeprefix("error: ").rpartition("failed to compile JSON schema: ")[2]
    return cause.partition(" Enable '")[0].rstrip(".")[:300]


def _refuse_inexact(part: Schema) -> Schema:
    """llguidance takes these keywords, but lets through outputs that a validator rejects."""
    step, count = part.get("multipleOf"), part.get("minProperties")
    if isinstance(step, float) and not (step * 1024).is_integer():
        raise RowError(f"multipleOf {step} has no exact float; use a whole number, or a fraction such as 0.5")
    if isinstance(count, int) and count > 1:
        raise RowError("minProperties over 1 could be met by repeating a key; name the keys in `required`")
    values = [part.get("const"), *(part["enum"] if isinstance(part.get("enum"), list) else ())]
    if large := next((value for value in values if isinstance(value, int) and abs(value) > 2**53), None):
        raise RowError(f"{large} in an enum or a const would be rounded to a float; write it as a string")
    return part
