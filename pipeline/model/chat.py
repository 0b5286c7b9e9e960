"""Checks a row's messages and renders them with the model's chat template."""

import json
from collections.abc import Callable
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from batchgen.pipeline.errors import BatchgenError
from batchgen.pipeline.model.tokenizer import Tokenizer
from batchgen.pipeline.settings import RowError

_MEDIA = frozenset(("image", "images", "image_url", "audio", "input_audio", "video", "videos", "file", "files"))


class ChatTemplate:
    """Gives templates what transformers gives them, but compiles them once and stops the clock."""

    def __init__(self, tokenizer: Tokenizer, now: datetime) -> None:
        self._protect = tokenizer.protect
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(tokenizer.special_tokens, raise_exception=_refuse, strftime_now=now.strftime)
        sources = tokenizer.chat_template or {}
        named = {"default": sources} if isinstance(sources, str) else sources
        try:
            self._templates = {name: environment.from_string(source) for name, source in named.items()}
        except jinja2.TemplateError as error:
            raise BatchgenError(f"The model's chat template does not compile: {error}") from None
        for template in self._templates.values():
            template.globals = dict(template.globals)  # Jinja copies them for each row, and a ChainMap is slow at that

    @property
    def exists(self) -> bool:
        return "default" in self._templates

    def render(self, messages: Any, tools: Any = None) -> str:
        """Text for `Tokenizer.encode`, in which only the template's own control tokens count."""
        if not self.exists:
            raise RowError("the model has no chat template; give `prompt` in place of `messages`, or use a chat model")
        if not isinstance(messages, list) or not messages:
            raise RowError('`messages` must be a list such as [{"role": "user", "content": "..."}]')
        if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
            raise RowError("`tools` must be a list of objects")
        messages = [_checked(message) for message in messages]
        if not any(message["content"] for message in messages):
            raise RowError("the messages are all empty")
        template = self._templates["tool_use" if tools and "tool_use" in self._templates else "default"]
        try:
            return template.render(
                messages=_map_text(self._protect, messages),
                tools=_map_text(self._protect, tools or None),
                documents=None,
                add_generation_prompt=True,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise RowError(f"the model's chat template refuses these messages: {error}") from None


def _checked(message: Any) -> dict[str, Any]:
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
    return message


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


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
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
