"""Combines the options with the model's own settings, and refuses what cannot work, before anything is written."""

import os
from dataclasses import dataclass
from typing import Any

from batchgen.engine.model.families import check_supported
from batchgen.engine.request import EngineOptions
from batchgen.jobs.options import SAMPLING, Options
from batchgen.pipeline.errors import BatchgenError, UsageError
from batchgen.pipeline.input.block import plain_name
from batchgen.pipeline.model.files import Model
from batchgen.pipeline.prompts import PromptOptions
from batchgen.pipeline.rows import RowOptions
from batchgen.pipeline.settings import RowError, Settings, checked, from_generation_config


@dataclass(frozen=True)
class Plan:
    options: Options
    model: Model
    rows: RowOptions
    origins: dict[str, str]  # of each default of a row

    @property
    def engine(self) -> EngineOptions:
        options = self.options
        return EngineOptions(
            model=self.model.name,
            revision=self.model.revision,
            device=options.device,
            dtype=options.dtype,
            max_context=options.max_context,
            kv_tokens=options.kv_tokens,
            # A random model repeats itself, so drafts would fake a gain. It drafts only when told to.
            speculate=options.speculate == "auto" and (not options.random_weights or "speculate" in options.origins),
            draft=options.draft and os.path.expanduser(options.draft),
            random_weights=options.random_weights,
        )

    @property
    def token_ids(self) -> bool:
        return self.options.token_ids or not self.model.has_tokenizer

    def manifest(self) -> dict[str, Any]:
        """All that decides the results, but for the precision, which only the engine knows."""
        options, prompts = self.options, self.rows.prompts
        return {
            **self.model.identity,
            "random-weights": options.random_weights,
            "prompt-column": prompts.column and plain_name(prompts.column),
            "settings-from": sorted(map(plain_name, options.settings_from)),
            "raw": options.raw,
            "on-too-long": options.on_too_long,
            "max-context (the truncation length)": prompts.max_context if prompts.truncate else None,
            **{name.replace("_", "-"): getattr(self.rows.defaults, name) for name in SAMPLING},
            "seed": options.seed,
            "keep": options.keep,
            "token-ids": self.token_ids,
        }

    def describe(self) -> list[str]:
        """The model and each setting in force, with its origin."""
        options, model = self.options, self.model
        values = {
            "model": f"{model.name} at {model.revision[:8]}" if model.revision else model.name,
            **{name: getattr(self.rows.defaults, name) for name in SAMPLING},
            "seed": options.seed,
        }
        values |= {name: getattr(options, name) for name in options.origins if name not in (*values, "output")}
        origins = {**options.origins, **self.origins}
        return [
            f"{name.replace('_', '-'):<15}{list(value) if isinstance(value, tuple) else value}"
            f"  ({origins.get(name, 'default')})"
            for name, value in values.items()
        ]

    def warnings(self) -> list[str]:
        penalty = self.model.generation_config.get("repetition_penalty")
        if penalty in (None, 1):
            return []
        return [f"The model's generation_config.json has repetition_penalty {penalty}, which is not applied."]


def make_plan(options: Options, model: Model | None = None) -> Plan:
    try:
        given = checked({name: getattr(options, name) for name in SAMPLING})
    except RowError as error:
        raise UsageError(f"{error}.") from None
    for column in options.settings_from:
        if plain_name(column) not in Settings._fields:
            raise UsageError(f"--settings-from: `{column}` is not one of the settings, {', '.join(Settings._fields)}.")

    model = model or Model(options.model, options.revision)
    check_supported(model.config)
    if given.get("stop") and not model.has_tokenizer:
        raise UsageError(f"--stop needs a tokenizer, and {model.name} has none.")
    try:
        suggested = from_generation_config(model.generation_config)
    except RowError as error:
        raise BatchgenError(f"In the generation_config.json of {model.name}, {error}.") from None

    origins = dict.fromkeys(suggested, "generation_config.json")
    origins |= {name: options.origins.get(name, "option") for name in given}
    prompts = PromptOptions(
        max_context=options.max_context or model.max_context,
        column=options.prompt_column,
        raw=options.raw,
        truncate=options.on_too_long == "truncate",
    )
    rows = RowOptions(prompts, Settings(**suggested | given), options.settings_from, options.keep)
    return Plan(options, model, rows, origins)
