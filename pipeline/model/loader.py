"""Prints a model's tokenizer or its config as transformers builds it, which can differ from what the files say.

This runs as a short process of its own, because transformers imports torch wherever it finds it, and that would cost
the job's main process several seconds and hundreds of megabytes.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any, Literal

from batchgen.pipeline.errors import BatchgenError, UsageError
from batchgen.pipeline.processes import start_process


def ask_transformers(what: Literal["tokenizer", "config"], folder: Path, trust_remote_code: bool) -> dict[str, Any]:
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = start_process(__name__, what, str(folder), "trust" if trust_remote_code else "", **pipes)
    answer, complaints = process.communicate()
    if not process.returncode:
        return dict(json.loads(answer))
    if b"trust_remote_code=True" in complaints and not trust_remote_code:
        raise UsageError(f"The {what} in {folder} needs the model's own code. To run that, pass --trust-remote-code.")
    cause = complaints.decode(errors="replace").strip().rpartition("\n")[2]
    raise BatchgenError(f"Cannot load the {what} in {folder}: {cause}")


def main(what: str, folder: str, trust: str) -> None:
    answer, sys.stdout = sys.stdout, sys.stderr
    if not trust:  # a repository's code may need torch
        sys.modules["torch"] = None  # type: ignore[assignment]
    json.dump((_tokenizer if what == "tokenizer" else _config)(folder, bool(trust)), answer, default=str)


def _tokenizer(folder: str, trust: bool) -> dict[str, Any]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
    if not hasattr(tokenizer, "backend_tokenizer"):
        sys.exit(f"{type(tokenizer).__name__} is not built on the tokenizers library, which is not supported")
    template, processors = tokenizer.chat_template, Path(folder, "chat_template.json")
    if not template and processors.is_file():  # where some multimodal models keep theirs
        template = json.loads(processors.read_bytes())["chat_template"]
    return {
        "backend": tokenizer.backend_tokenizer.to_str(),
        "chat_template": template,
        "special_tokens": tokenizer.special_tokens_map,
        "eos_token_id": tokenizer.eos_token_id,
    }


def _config(folder: str, trust: bool) -> dict[str, Any]:
    """The text model's, with its defaults, and under the usual names too."""
    from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

    published = PreTrainedConfig.get_config_dict(folder)[0]
    known = published.get("model_type") in CONFIG_MAPPING
    if not known and "auto_map" not in published:
        sys.exit(f"the installed transformers does not know the model type {published.get('model_type')}")
    text = AutoConfig.from_pretrained(folder, trust_remote_code=trust and not known).get_text_config()
    config = text.to_dict()
    return config | {usual: config[own] for usual, own in text.attribute_map.items() if own in config}
