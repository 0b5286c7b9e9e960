"""Finds a model's files, in a folder or on the Hugging Face Hub. Weights are fetched only when asked for."""

import json
import sys
from pathlib import Path
from typing import Any

from batchgen.engine.model.quantization import check_quantization
from batchgen.engine.request import EngineError, EngineOptions

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"


def read_config(options: EngineOptions) -> dict[str, Any]:
    config = read_json(fetch(options, ["config.json"]) / "config.json")
    check_quantization(config)
    return config


def fetch_weights(options: EngineOptions) -> list[Path]:
    folder = fetch(options, [INDEX, SINGLE])
    if (folder / SINGLE).exists():
        return [folder / SINGLE]
    if not (folder / INDEX).exists():
        raise EngineError(f"the model {options.model} has no {SINGLE}; weights in other formats are not supported")
    names = sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))
    folder = fetch(options, names)
    return [folder / name for name in names]


def read_tokenizer(options: EngineOptions) -> str:
    try:
        return (fetch(options, ["tokenizer.json"]) / "tokenizer.json").read_text("utf-8")
    except OSError as error:
        raise EngineError(f"a schema or a regex needs the model's tokenizer.json: {error}") from error


def fetch(options: EngineOptions, names: list[str]) -> Path:
    if Path(options.model).is_dir():
        return Path(options.model)
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils import disable_progress_bars, enable_progress_bars

    try:
        # The Hub's client draws a bar also when there is nothing to download, and also into a log.
        cached = any(
            isinstance(try_to_load_from_cache(options.model, n, revision=options.revision), str) for n in names
        )
        enable_progress_bars() if sys.stderr.isatty() and not cached else disable_progress_bars()
        return Path(snapshot_download(options.model, revision=options.revision, allow_patterns=names))
    except Exception as error:  # the Hub's client passes on the errors of its HTTP library
        raise EngineError(f"cannot fetch the model {options.model}: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise EngineError(f"cannot read {path}: {error}") from error
