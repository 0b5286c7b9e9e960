"""How a line of an OpenAI Batch file maps to a row.

A line gives `n` results for each of its prompts or inputs: sample `i * n + j` is the j-th of prompt i, which is also
its `index` in OpenAI's response. Each result's `prompt_tokens` is that of its own prompt. A line that is refused gives
error results. Where the input has such lines, the results have two more columns: `embedding`, and `logprob_tokens`,
the text of the token that each of `logprobs` belongs to.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from batchgen.pipeline.cells import from_json, is_unset, show
from batchgen.pipeline.errors import RowError

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
LINE_COLUMNS = ("custom_id", "method", "url", "body")

# The last six are not OpenAI's, but files written for other engines have them.
_SETTINGS = (
    *("max_tokens", "temperature", "top_p", "n", "seed", "stop", "frequency_penalty", "presence_penalty", "logit_bias"),
    *("top_k", "min_p", "repetition_penalty", "min_tokens", "stop_token_ids", "ignore_eos"),
)
# These say who asks and how to bill. The job's model answers, whichever a line names.
_LABELS = ("model", "user", "metadata", "safety_identifier", "service_tier", "prompt_cache_key")
_HONOURED: dict[str, list[Any]] = {
    "stream": [False],
    "store": [False],
    "echo": [False],
    "best_of": [1],
    "suffix": [""],
    "modalities": [["text"]],
    "parallel_tool_calls": [True],
    "encoding_format": ["float", "base64"],
}


class BatchLine(NamedTuple):
    url: str
    prompts: list[Any]  # for a chat, one list of messages; else texts or lists of token ids
    settings: dict[str, Any]  # not yet checked
    tools: Any = None


def may_hold_lines(columns: Collection[str]) -> bool:
    return "custom_id" in columns and "url" in columns


def read_line(custom_id: Any, method: Any, url: Any, body: Any) -> BatchLine:
    """Raises `RowError` for any field that would not be honoured."""
    if is_unset(custom_id):
        raise RowError("an OpenAI Batch line needs a `custom_id`")
    if method not in (None, "POST"):
        raise RowError(f"`method` must be POST, not {show(method)}")
    if url not in (CHAT, COMPLETIONS, EMBEDDINGS):
        raise RowError(f"`url` must be {CHAT}, {COMPLETIONS} or {EMBEDDINGS}, not {show(url)}")
    if not isinstance(body := from_json(body), dict):
        raise RowError(f"`body` must be an object, not {show(body)}")
    fields = {name: value for name, value in body.items() if not is_unset(value) and name not in _LABELS}
    if url == CHAT:
        line = BatchLine(url, [_take(fields, "messages")], _chat_settings(fields), _tools(fields))
    elif url == COMPLETIONS:
        line = BatchLine(url, _prompts(fields, "prompt"), _settings(fields, "logprobs"))
    else:
        line = BatchLine(url, _prompts(fields, "input"), {})
    for name, value in fields.items():
        if value not in _HONOURED.get(name, []):
            raise RowError(f"`{name}`: {show(value)} is not supported for {url}; remove it")
    return line


def _take(fields: dict[str, Any], name: str) -> Any:
    if name not in fields:
        raise RowError(f"`body` has no `{name}`")
    return fields.pop(name)


def _prompts(fields: dict[str, Any], name: str) -> list[Any]:
    value = _take(fields, name)
    return value if isinstance(value, list) and value and not isinstance(value[0], int) else [value]


def _settings(fields: dict[str, Any], *more: str) -> dict[str, Any]:
    return {name: fields.pop(name) for name in (*_SETTINGS, *more) if name in fields}


def _chat_settings(fields: dict[str, Any]) -> dict[str, Any]:
    settings = _settings(fields)
    if "max_completion_tokens" in fields:
        settings["max_tokens"] = fields.pop("max_completion_tokens")
    wanted, top = fields.pop("logprobs", False), fields.pop("top_logprobs", 0)
    if not isinstance(wanted, bool) or (top and not wanted):
        raise RowError("`logprobs` must be true or false, and true if `top_logprobs` is given")
    if wanted:
        settings["logprobs"] = top
    match fields.pop("response_format", {"type": "text"}):
        case {"type": "text"}:
            pass
        case {"type": "json_object"}:
            settings["json_schema"] = {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            settings["json_schema"] = schema
        case other:
            raise RowError(f"`response_format` must be text, json_object, or json_schema with a schema: {show(other)}")
    return settings


def _tools(fields: dict[str, Any]) -> Any:
    tools, choice = fields.pop("tools", None), fields.pop("tool_choice", "auto")
    if choice not in ("auto", "none"):
        raise RowError(f"`tool_choice` must be auto or none, not {show(choice)}; a call cannot be forced")
    if choice == "none" or not tools:
        fields.pop("parallel_tool_calls", None)
        return None
    for tool in tools if isinstance(tools, list) else [tools]:
        match tool:
            case {"type": "function", "function": {"strict": True}}:
                raise RowError("a tool's `strict` is not supported, as its arguments are not constrained; remove it")
            case {"type": "function", "function": dict()}:
                pass
            case _:
                raise RowError(f"`tools` must be a list of functions, and holds {show(tool)}")
    return tools
