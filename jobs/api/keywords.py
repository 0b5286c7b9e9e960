"""Keyword arguments as `Options`, through the command line's own checks."""

import difflib
import os
from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from typing import Any

import click
import numpy as np

from batchgen.engine.request import EngineOptions
from batchgen.jobs.arguments import model_options, run_options, to_options
from batchgen.jobs.options import Options, applies
from batchgen.pipeline.cells import show
from batchgen.pipeline.errors import UsageError
from batchgen.pipeline.settings.values import SETTING_NAMES

_TYPES = {str(option.name): option.type for option in (*run_options(), *model_options())}
_TYPES["task"] = click.Choice(["generate", "score", "embed"])
_PLAIN_TEXT = _TYPES["model"]
_LISTS = {field.name for field in fields(Options) if "tuple[" in str(field.type)}
_FROM_FILES = ("template", "system", "json_schema")

RUN_KEYWORDS = frozenset(field.name for field in fields(Options)) - {"inputs", "task", "origins"}
ENGINE_KEYWORDS = RUN_KEYWORDS & {"quiet", "gpus", "tensor_parallel", *(field.name for field in fields(EngineOptions))}
CALL_KEYWORDS = RUN_KEYWORDS - ENGINE_KEYWORDS - {option.name for option in run_options()}


def from_surroundings(inputs: tuple[str, ...], task: str, config: str | os.PathLike[str] | None) -> Options:
    """What the `BATCHGEN_*` variables and a TOML file say to the task's command."""
    command = click.Command(task, params=[*run_options(), *model_options(_converted("task", task))])
    try:
        context = command.make_context(task, [] if config is None else ["--config", os.fspath(config)])
    except click.ClickException as error:
        raise UsageError(error.format_message()) from None
    values = {name: value for name, value in context.params.items() if name != "dry_run"}
    return replace(to_options(context, values | {"inputs": inputs}), task=task)


def with_keywords(options: Options, keywords: Mapping[str, Any], allowed: Collection[str]) -> Options:
    """A keyword that is None counts as not given."""
    for name in keywords:
        if name not in allowed:
            raise TypeError(f"`{name}` is not an option here. {_advice(name, allowed)}")
        if not applies(name, options.task):
            raise TypeError(f"`{name}` does not apply to {options.task}.")
    given = {name: _converted(name, value) for name, value in keywords.items() if value is not None}
    return replace(options, **given, origins={**options.origins, **dict.fromkeys(given, "argument")})


def _advice(name: str, allowed: Collection[str]) -> str:
    if name in ENGINE_KEYWORDS:
        return "Give it to batchgen.Engine(...)."
    if name in RUN_KEYWORDS:
        return "It belongs to " + ("generate, score or embed." if name in CALL_KEYWORDS else "batchgen.run.")
    if name in SETTING_NAMES:
        return f'It is a setting of a row, as in {{"prompt": ..., "settings": {{"{name}": ...}}}}.'
    close = difflib.get_close_matches(name, allowed, n=1)
    return f"Did you mean `{close[0]}`?" if close else f"The options are {', '.join(sorted(allowed))}."


def _converted(name: str, value: Any) -> Any:
    kind = _TYPES[name]
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, os.PathLike):
        if name in _FROM_FILES:
            return _checked(name, kind, f"@{os.fspath(value)}")
        value = os.fspath(value)
    if name == "choices" and isinstance(value, str):
        return _checked(name, kind, value)
    if name in _LISTS:
        if isinstance(value, str):
            value = [value] if name == "stop" else [item.strip() for item in value.split(",")]
        if not isinstance(value, list | tuple):
            raise TypeError(f"`{name}` must be a list of strings, not {show(value)}.")
        return tuple(dict.fromkeys(_text(name, item) for item in value))
    if name == "json_schema" and not isinstance(value, str):
        if not isinstance(value, Mapping):
            raise TypeError(f"`{name}` must be a dict, such as model_json_schema() gives, not {show(value)}.")
        return dict(value)
    if kind.name == "text" or name in ("template", "system"):  # only the command line takes @ for a file
        return _text(name, value)
    if isinstance(kind, click.Choice) and isinstance(value, bool):
        value = next((word for word in (("on", "auto") if value else ("off",)) if word in kind.choices), value)
    return _checked(name, kind, str(value))  # as text, so that 1.5 and True are no whole numbers


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"`{name}` takes text, not {show(value)}.")
    return _checked(name, _PLAIN_TEXT, value)


def _checked(name: str, kind: click.ParamType, text: str) -> Any:
    try:
        return kind.convert(text, None, None)
    except click.BadParameter as error:
        raise UsageError(f"`{name}`: {error.message}") from None
