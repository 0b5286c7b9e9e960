"""Finds a model's files, in a folder or on the Hugging Face hub. Weights are fetched only when asked for."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoConfig
from transformers.utils.hub import cached_file, cached_files

from batchgen.engine.model.families import check_supported
from batchgen.engine.request import EngineError, EngineOptions


def read_config(options: EngineOptions) -> Any:
    try:
        path = cached_file(options.model, "config.json", revision=options.revision)
        if path is None:
            raise EngineError(f"the model {options.model} has no config.json")
        check_supported(json.loads(Path(path).read_bytes()))
        return AutoConfig.from_pretrained(path)
    except (OSError, ValueError) as error:
        raise EngineError(f"cannot read the config of the model {options.model}: {error}") from error


def fetch_weights(options: EngineOptions) -> list[Path]:
    try:
        index = cached_file(
            options.model,
            "model.safetensors.index.json",
            revision=options.revision,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
        names = {*json.loads(Path(index).read_bytes())["weight_map"].values()} if index else {"model.safetensors"}
        return [Path(file) for file in cached_files(options.model, sorted(names), revision=options.revision) or []]
    except (OSError, ValueError, KeyError) as error:
        raise EngineError(f"cannot get the safetensors weights of the model {options.model}: {error}") from error
