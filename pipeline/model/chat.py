"""Checks a row's messages and renders them with the model's chat template."""

import json
import re
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from batchgen.pipeline.cells import as_object, show
from batchgen.pipeline.errors import BatchgenError, RowError
from batchgen.pipeline.model.tokenizer import Tokenizer

_MEDIA = frozenset(("image", "images", "image_url", "audio", "input_audio", "video", "videos", "file", "files"))
_PROBE = "xyzzy"


class ChatTemplate:
    """Gives templates what transformers gives them, but compiles them once and stops the clock."""

    def __init__(self, tokenizer: Tokenizer, now: datetime) -> None:
        self._protect = tokenizer.protect
        self._variables = {**tokenizer.special_tokens, "raise_exception": _refuse, "strftime_now": now.strftime}
        named = _named_templates(tokenizer)
        self._takes_tools = template_reads(tokenizer, "tools")
        self._takes_calls = template_reads(tokenizer, "tool_calls")
        self._leaves_out = lru_cache(64)(self._probe)
        try:
            self._templates = {name: _compiled(source) for name, source in named.items()}
        except jinja2.TemplateError as error:
            raise BatchgenError(f"The model's chat template does not compile: {error}") from None

    @property
    def exists(self) -> bool:
        return "default" in self._templates

    def render(self, messages: Any, tools: Any = None, system: str | None = None, thinking: bool | None = None) -> str:
        """Text for `Tokenizer.encode`, in which only the template's own control tokens count.

        `system` is for messages that have no system message of their own.
        """
        if not self.exists:
            raise RowError("the model has no chat template; give `prompt` in place of `messages`, or use a chat model")
        if not isinstance(messages, list) or not messages:
            raise RowError('`messages` must be a list such as [{"role": "user", "content": "..."}]')
        if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
            raise RowError("`tools` must be a list of objects")
        if tools and not self._takes_tools:
            raise RowError("the model's chat template has no place for `tools`; drop them, or use a model that has")
        messages = [self._checked(message) for message in messages]
        if not any(message["content"] for message in messages):
            raise RowError("the messages are all empty")
        if system is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        template = self._templates["tool_use" if tools and "tool_use" in self._templates else "default"]
        try:
            return template.render(
                self._variables,
                messages=_map_text(self._protect, messages),
                tools=_map_text(self._protect, tools or None),
                documents=None,
                add_generation_prompt=True,
                **({} if thinking is None else {"enable_thinking": thinking}),
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise RowError(f"the model's chat template refuses these messages: {error}") from None

    def _checked(self, message: Any) -> dict[str, Any]:
        if not isinstance(message, dict) or not isinstance(message.get("role"), str) or not message["role"]:
            raise RowError('each message needs a `role` and a `content`, as in {"role": "user", "content": "..."}')
        message = {key: value for key, value in message.items() if value is not None}
        content = message.get("content", "" if message.get("tool_calls") else None)
        if any(message[key] for key in _MEDIA.intersection(message)):
            raise RowError("a message holds an image or other media; only text is supported")
        if isinstance(content, list):
            content = "\n".join(map(_text_of, content))
        if not isinstance(content, str):
            raise RowError(f"the `content` of a {message['role']} message must be text")
        message["content"] = content
        if message["role"] == "developer":  # OpenAI's newer name, which most templates would drop or print
            message["role"] = "system"
        if self._leaves_out(message["role"]):
            raise RowError(f"the model's chat template would leave out a message whose role is {show(message['role'])}")
        if calls := message.get("tool_calls"):
            if not self._takes_calls:
                raise RowError("the model's chat template has no place for `tool_calls`; use a model that has")
            message["tool_calls"] = list(map(_with_object_arguments, calls)) if isinstance(calls, list) else calls
        return message

    def _probe(self, role: str) -> bool:
        """Whether the template passes over this role in silence, as Qwen's does with `human`."""
        turns = [{"role": role, "content": _PROBE}, {"role": "user", "content": "?"}]
        try:
            texts = [self._templates["default"].render(self._variables, messages=chat) for chat in (turns, turns[::-1])]
        except Exception:  # it may object only to this made-up chat
            return False
        return _PROBE not in "".join(texts)


def template_reads(tokenizer: Tokenizer, variable: str) -> bool:
    return any(re.search(rf"\b{variable}\b", source) for source in _named_templates(tokenizer).values())


@lru_cache(8)  # compiling can take longer than all the rest of a small call in Python
def _compiled(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = to_json
    template = environment.from_string(source)
    template.globals = dict(template.globals)  # Jinja copies them for each row, and a ChainMap is slow at that
    return template


def _named_templates(tokenizer: Tokenizer) -> dict[str, str]:
    sources = tokenizer.chat_template or {}
    return {"default": sources} if isinstance(sources, str) else sources


def _with_object_arguments(call: Any) -> Any:
    """OpenAI's format has the arguments as JSON text, which a template would quote a second time."""
    match call:
        case {"function": {"arguments": str(text)} as function} if (arguments := as_object(text)) is not None:
            return call | {"function": function | {"arguments": arguments}}
    return call


def _text_of(part: Any) -> str:
    if isinstance(part, dict) and part.get("type") in ("text", "input_text") and isinstance(part.get("text"), str):
        return part["text"]
    raise RowError('a message holds an image or another part that is not {"type": "text", "text": "..."}')


def _map_text(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {change(key): _map_text(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_text(change, item) for item in value]
    return value


def to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter escapes for HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(jinja2.ext.Extension):
    """Some templates mark the assistant's text for training. The mark prints nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))
