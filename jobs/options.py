"""What the user asked for. This module imports nothing slow, because `--help` needs it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from batchgen.pipeline.shard import WHOLE_JOB, Shard

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SAMPLING = ("max_tokens", "temperature", "top_p", "top_k", "min_p", "n", "stop")
# Folders from before these existed have none in their manifests, which reads as "not set".
EXTRAS = (
    *("min_tokens", "repetition_penalty", "frequency_penalty", "presence_penalty", "logprobs"),
    *("json_schema", "regex", "choices"),
)
_ONLY_FOR = {
    **dict.fromkeys((*SAMPLING, *EXTRAS, "seed", "settings_from", "token_ids", "speculate", "draft"), ("generate",)),
    **dict.fromkeys(("system", "thinking"), ("generate", "score")),
    "continuation_column": ("score",),
}


def applies(option: str, task: str) -> bool:
    return task in _ONLY_FOR.get(option, (task,))


@dataclass(frozen=True)
class Options:
    """Named as on the command line. None leaves a choice to the model, or to an automatic rule."""

    inputs: tuple[str, ...]
    output: str | None = None
    task: str = "generate"  # or score, embed
    model: str = DEFAULT_MODEL
    revision: str | None = None

    prompt_column: str | None = None
    continuation_column: str = "continuation"
    settings_from: tuple[str, ...] = ()
    template: str | None = None  # the text itself, like `system`; only the command line reads @FILE
    system: str | None = None
    raw: bool = False
    thinking: str | None = None  # on or off
    on_too_long: str = "error"

    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    n: int | None = None
    seed: int = 0
    stop: tuple[str, ...] | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logprobs: int | None = None

    json_schema: Mapping[str, Any] | str | None = None  # the schema or its JSON text; only the command line reads FILE
    regex: str | None = None
    choices: tuple[str, ...] | None = None

    keep: tuple[str, ...] = ()
    token_ids: bool = False
    commit_every: float | None = None
    overwrite: bool = False
    retry_errors: bool = False

    limit: int | None = None
    shard: Shard = WHOLE_JOB
    gpus: int | str | None = None  # or "all"
    ray: str | None = None
    max_runtime: float | None = None
    sort_memory: int = 1 << 30
    quiet: bool = False

    device: str = "auto"
    dtype: str = "auto"
    max_context: int | None = None
    kv_tokens: int | None = None
    speculate: str = "auto"
    draft: str | None = None
    quantize: str | None = None  # fp8
    kv_dtype: str | None = None  # fp8
    tensor_parallel: int = 1
    random_weights: bool = False
    trust_remote_code: bool = False

    origins: Mapping[str, str] = field(default_factory=dict)  # where each option that was given came from
