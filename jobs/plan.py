"""Combines the options with the model's own settings, and refuses what cannot work, before anything is written."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from batchgen.engine.model.quantization import check_quantization
from batchgen.engine.request import EngineOptions
from batchgen.jobs.options import EXTRAS, SAMPLING, Options, applies
from batchgen.pipeline.answers.tables import ResultTables
from batchgen.pipeline.answers.thinking import Thoughts
from batchgen.pipeline.errors import BatchgenError, RowError, UsageError
from batchgen.pipeline.input.block import plain_name
from batchgen.pipeline.model.chat import template_reads
from batchgen.pipeline.model.files import Model, check_folder_or_hub_name
from batchgen.pipeline.output.overflow import Overflow
from batchgen.pipeline.rows.prompt_cells import PromptOptions
from batchgen.pipeline.rows.row import RowOptions
from batchgen.pipeline.rows.templates import RowTemplate
from batchgen.pipeline.settings.values import SETTING_NAMES, Settings, checked, from_generation_config, override

_SHOWN_CHARACTERS = 100


@dataclass(frozen=True)
class Plan:
    options: Options
    model: Model
    rows: RowOptions
    origins: dict[str, str]  # of each default of a row

    @property
    def engine(self) -> EngineOptions:
        options = self.options
        # A random model repeats itself, so drafts would fake a gain. It drafts only when told to.
        may_draft = not options.random_weights or "speculate" in options.origins or bool(options.draft)
        return EngineOptions(
            model=self.model.name,
            revision=self.model.revision,
            device=options.device,
            dtype=options.dtype,
            max_context=self.rows.prompts.max_context,
            kv_tokens=options.kv_tokens,
            speculate=options.speculate == "auto" and may_draft,
            draft=options.draft and os.path.expanduser(options.draft),
            random_weights=options.random_weights,
            quantize=options.quantize,
            kv_dtype=options.kv_dtype,
            trust_remote_code=options.trust_remote_code,
        )

    @property
    def token_ids(self) -> bool:
        return self.options.token_ids or not self.model.has_tokenizer

    def tables(self, types: Mapping[str, pa.DataType], overflow: Overflow | None = None) -> ResultTables:
        return ResultTables(self.model, self.rows, self.token_ids, types, overflow)

    def manifest(self) -> dict[str, Any]:
        """All that decides the results, but for the precision, which only the engine knows."""
        options, prompts, defaults = self.options, self.rows.prompts, self.rows.defaults
        return {
            **self.model.identity,
            "command": None if options.task == "generate" else options.task,
            "random-weights": options.random_weights,
            "quantize": options.quantize,
            "kv-dtype": options.kv_dtype,
            "prompt-column": prompts.column and plain_name(prompts.column),
            "continuation-column": self.rows.continuation and plain_name(self.rows.continuation),
            "template": options.template,
            "system": options.system,
            "thinking": options.thinking,
            "settings-from": sorted(map(plain_name, options.settings_from)),
            "raw": options.raw,
            "on-too-long": options.on_too_long,
            "max-context (the truncation length)": prompts.max_context if prompts.truncate else None,
            "max-context (the RoPE length)": self.model.rope_length(prompts.max_context),
            **{name.replace("_", "-"): getattr(defaults, name) for name in SAMPLING},
            **{name.replace("_", "-"): value for name, value in self._extras().items()},
            "temperature (for choices)": (defaults.choices and defaults.choice_temperature) or None,
            "seed": options.seed,
            "keep": options.keep,
            "token-ids": self.token_ids,
        }

    def describe(self) -> list[str]:
        """The model and each setting in force, with its origin."""
        options, model = self.options, self.model
        values: dict[str, Any] = {"model": f"{model.name} at {model.revision[:8]}" if model.revision else model.name}
        if options.task == "generate":
            values |= {name: getattr(self.rows.defaults, name) for name in SAMPLING}
            values |= self._extras() | {"seed": options.seed}
        values |= {name: getattr(options, name) for name in options.origins if name not in (*values, "output")}
        origins = {**options.origins, **self.origins}
        if options.task == "embed":
            values["pooling"] = model.pooling.mode + ", normalised" * model.pooling.normalize
            origins["pooling"] = "modules.json" if (model.folder / "modules.json").exists() else "default"
        return [
            f"{name.replace('_', '-'):<14} {_in_one_line(name, value)}  ({origins.get(name, 'default')})"
            for name, value in values.items()
        ]

    def _extras(self) -> dict[str, Any]:
        """Those that are in force."""
        values = {name: getattr(self.rows.defaults, name) for name in EXTRAS}
        return {name: value for name, value in values.items() if value != Settings._field_defaults[name]}


def make_plan(options: Options, model: Model | None = None) -> Plan:
    """`model` is that of the options, if the caller has it already."""
    try:
        given = checked({name: getattr(options, name) for name in (*SAMPLING, *EXTRAS)})
        _check_together(options, given)
        templates = {
            name: RowTemplate(f"--{name}", source)
            for name in ("template", "system")
            if (source := getattr(options, name)) is not None
        }
        if "template" in templates and not templates["template"].columns:
            raise UsageError("--template names no column, so all prompts would be equal. Write one as {{ name }}.")
        if options.draft:
            check_folder_or_hub_name(options.draft, "draft")
        model = model or Model(options.model, options.revision, options.trust_remote_code)
        check_quantization(model.config)
        suggested = _suggested(model) if options.task == "generate" else {}
        defaults = override(Settings(**suggested, task=options.task), given, model)
        if options.task == "embed":
            _ = model.pooling
    except RowError as error:
        raise UsageError(f"{error}.") from None
    _check_chat(options, model)

    origins = dict.fromkeys(suggested, "generation_config.json")
    origins |= {name: options.origins.get(name, "option") for name in given}
    prompts = PromptOptions(
        max_context=options.max_context or model.max_context,
        column=options.prompt_column,
        raw=options.raw,
        truncate=options.on_too_long == "truncate",
        thinking=None if options.thinking is None else options.thinking == "on",
        **templates,
    )
    continuation = options.continuation_column if options.task == "score" else None
    rows = RowOptions(prompts, defaults, options.settings_from, options.keep, continuation)
    return Plan(options, model, rows, origins)


def _in_one_line(name: str, value: Any) -> str:
    if name not in ("template", "system", "json_schema", "regex", "choices"):
        return str(list(value) if isinstance(value, tuple) else value)
    text = repr(list(value) if isinstance(value, tuple) else value)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."


def _check_together(options: Options, given: dict[str, Any]) -> None:
    for column in options.settings_from:
        if plain_name(column) not in SETTING_NAMES:
            raise UsageError(f"--settings-from: `{column}` is not one of the settings, {', '.join(SETTING_NAMES)}.")
    for name in (*given, *filter(vars(options).get, ("settings_from", "token_ids", "system", "thinking"))):
        if not applies(name, options.task):
            raise UsageError(f"--{name.replace('_', '-')} does not apply to `{options.task}`.")
    if options.template and options.prompt_column:
        raise UsageError("--template makes the prompt, so it does not go with --prompt-column.")
    if options.overwrite and options.shard.count > 1:
        raise UsageError(
            "--overwrite does not go with --shard, as each task would remove the others' results. Remove OUT first."
        )
    if options.system and options.raw:
        raise UsageError("--system needs the chat template, which --raw leaves out.")


def _suggested(model: Model) -> dict[str, Any]:
    try:
        return from_generation_config(model.generation_config)
    except RowError as error:
        raise BatchgenError(f"In the generation_config.json of {model.name}, {error}.") from None


def _check_chat(options: Options, model: Model) -> None:
    if options.system and not (model.tokenizer and model.tokenizer.chat_template):
        raise UsageError(f"--system needs a chat template, and {model.name} has none. Put the text in --template.")
    tokenizer = model.tokenizer if options.thinking else None
    if options.thinking == "on" and not Thoughts.of(tokenizer):
        raise UsageError(f"--thinking on needs the tokens <think> and </think>, which {model.name} lacks.")
    is_stuck = tokenizer and Thoughts.of(tokenizer) and not template_reads(tokenizer, "enable_thinking")
    if options.thinking == "off" and is_stuck:
        raise UsageError(f"--thinking off cannot be honoured: the chat template of {model.name} has no such switch.")
