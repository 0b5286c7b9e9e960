"""Keyword arguments as `Options`, through the command line's own checks."""

import difflib
import os
from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import click
import numpy as np

from batchgen.engine.request import EngineOptions
from batchgen.jobs.arguments import model_options, run_options, to_options
from batchgen.jobs.options import Options
from batchgen.pipeline.errors import UsageError
from batchgen.pipeline.locations import describe
from batchgen.pipeline.settings import Settings, show

_COMMAND = click.Command("run", params=[*run_options(), *model_options()])
_TYPES = {str(option.name): option.type for option in _COMMAND.params}
_TYPES["task"] = click.Choice(["generate", "score", "embed"])
_LISTS = {field.name for field in fields(Options) if "tuple[" in str(field.type)}
_FROM_FILES = ("template", "system", "json_schema")  # a string is the text itself, even if it starts with @

RUN_KEYWORDS = frozenset(field.name for field in fields(Options)) - {"inputs", "origins"}
ENGINE_KEYWORDS = RUN_KEYWORDS & {"quiet", *(field.name for field in fields(EngineOptions))}
CALL_KEYWORDS = RUN_KEYWORDS - ENGINE_KEYWORDS - {"task", *(option.name for option in run_options())}


def from_surroundings(inputs: tuple[str, ...], config: str | os.PathLike[str] | None) -> Options:
    """What the `BATCHGEN_*` variables and a TOML file say."""
    try:
        context = _COMMAND.make_context("run", [] if config is None else ["--config", os.fspath(config)])
    except click.ClickException as error:
        raise UsageError(error.format_message()) from None
    values = {name: value for name, value in context.params.items() if name != "dry_run"}
    return to_options(context, values | {"inputs": inputs})


def with_keywords(options: Options, keywords: Mapping[str, Any], allowed: Collection[str]) -> Options:
    """A keyword that is None counts as not given."""
    for name in keywords:
        if name not in allowed:
            raise TypeError(f"`{name}` is not an option here. {_advice(name, allowed)}")
    given = {name: _converted(name, value) for name, value in keywords.items() if value is not None}
    return replace(options, **given, origins={**options.origins, **dict.fromkeys(given, "argument")})


def _advice(name: str, allowed: Collection[str]) -> str:
    if name in ENGINE_KEYWORDS:
        return "Give it to batchgen.Engine(...)."
    if name in RUN_KEYWORDS:
        return "It belongs to " + ("generate, score or embed." if name in CALL_KEYWORDS else "batchgen.run.")
    if name in Settings._fields:
        return f'It is a setting of a row, as in {{"prompt": ..., "settings": {{"{name}": ...}}}}.'
    close = difflib.get_close_matches(name, allowed, n=1)
    return f"Did you mean `{close[0]}`?" if close else f"The options are {', '.join(sorted(allowed))}."


def _converted(name: str, value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, os.PathLike):
        value = _read(name, Path(value)) if name in _FROM_FILES else os.fspath(value)
    if name in _LISTS:
        if isinstance(value, str):
            value = [value] if name == "stop" else [item.strip() for item in value.split(",")]
        if not isinstance(value, list | tuple):
            raise TypeError(f"`{name}` must be a list of strings, not {show(value)}.")
        return tuple(dict.fromkeys(_text(name, item) for item in value))
    if name == "json_schema" and isinstance(value, Mapping):
        return value
    kind = _TYPES[name]
    if name in _FROM_FILES or kind.name == "text":
        return _text(name, value)
    if isinstance(kind, click.Choice) and isinstance(value, bool):
        value = next((word for word in (("on", "auto") if value else ("off",)) if word in kind.choices), value)
    try:
        return kind.convert(str(value), None, None)  # as text, so that 1.5 and True are no whole numbers
    except click.BadParameter as error:
        raise UsageError(f"`{name}`: {error.message}") from None


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"`{name}` takes text, not {show(value)}.")
    if not value or value != value.encode(errors="replace").decode():
        raise UsageError(f"`{name}` must be valid Unicode, and not empty.")
    return value


def _read(name: str, path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UsageError(f"`{name}`: cannot read {path}: {describe(error)}") from None
