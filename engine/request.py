"""What crosses the engine's outer border. Batches are columns, so they pickle quickly."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

FP8_BLOCK = 128  # rows and columns that share a scale in a block-scaled checkpoint


class EngineError(Exception):
    """A failure whose message tells the user what to do."""


@dataclass(frozen=True)
class EngineOptions:
    model: str  # a Hugging Face name or a folder
    revision: str | None = None
    device: str = "auto"  # or cpu, cuda, cuda:N
    dtype: str = "auto"  # or bfloat16, float16, float32
    max_context: int | None = None  # the model's own by default
    kv_tokens: int | None = None  # sized from free memory by default
    speculate: bool = True
    draft: str | None = None  # an EAGLE head, by Hugging Face name or folder
    random_weights: bool = False
    quantize: str | None = None  # fp8, for the weights and activations of the layers' products
    kv_dtype: str | None = None  # fp8; as `dtype` by default
    trust_remote_code: bool = False


@dataclass(frozen=True, slots=True)
class Grammar:
    source: str  # in llguidance's format
    end_tokens: tuple[int, ...]  # at least one; the row's `stop_token_ids` must hold them too
    # The grammar binds only after the token `thinking_end`, if the prompt left the model thinking or if the output
    # opens with the token `thinking_start`.
    thinking: bool = False
    thinking_start: int | None = None
    thinking_end: int | None = None


@dataclass(frozen=True, slots=True)
class Sampling:
    """Token ids in here lie inside the vocabulary."""

    max_tokens: int  # at least 1; a row also ends, by length, when it fills the context
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    stop_token_ids: frozenset[int] = frozenset()  # the model's end tokens count only if listed here
    watched: bool = False  # report the output so far every few steps, so that the caller can look for stop strings
    # Edits to the logits, in the order that they apply, before the temperature.
    grammar: Grammar | None = None
    repetition_penalty: float = 1.0  # over prompt and output, as in transformers
    frequency_penalty: float = 0.0  # over the output, as in OpenAI's formula
    presence_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_tokens: int = 0  # no stop token comes before this many others, unless the grammar allows nothing else
    logprobs: int | None = None  # report them, of the unedited logits, with this many of the likeliest tokens
    # For scoring: by sample number, the tokens that the sample must output, at least one. Nothing cuts them short.
    forced: tuple[tuple[int, ...], ...] = ()
    pooling: Literal["last", "mean", "weightedmean"] | None = None  # embed the prompt instead, without normalising
    cache_output: bool = False  # keep the output in the prefix cache, for a later prompt that continues it

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)


@dataclass(frozen=True)
class Requests:
    """Prompts to complete. The caller has checked that each has tokens, all inside the vocabulary."""

    ids: NDArray[np.int64]  # [requests] the caller's names for them, unique among those unfinished
    tokens: NDArray[np.int32]  # all prompts, end to end
    offsets: NDArray[np.int64]  # [requests + 1] prompt i is tokens[offsets[i] : offsets[i + 1]]
    seeds: NDArray[np.uint64]  # [requests] with the sample number and position, all that the noise depends on
    sampling: Sequence[Sampling]  # [requests]
    samples: Sequence[Sequence[int]]  # [requests] the sample numbers wanted, as a rule range(n)

    def __len__(self) -> int:
        return len(self.ids)


class Finish(IntEnum):
    RUNNING = 0  # a watched sample's output so far; a later result ends it
    STOP = 1  # a stop token, which is the last of the tokens, or the caller's `stop`
    LENGTH = 2
    ERROR = 3


class Logprobs(NamedTuple):
    chosen: NDArray[np.float32]  # [tokens]
    top_ids: NDArray[np.int32]  # [tokens, K] the likeliest first
    top_values: NDArray[np.float32]  # [tokens, K]


@dataclass(frozen=True)
class Results:
    """Samples that ended. Each sample of each request ends exactly once."""

    ids: NDArray[np.int64]  # [results]
    samples: NDArray[np.int32]  # [results]
    finishes: NDArray[np.int8]  # [results] of Finish
    tokens: NDArray[np.int32]  # all outputs, end to end, each from its first token
    offsets: NDArray[np.int64]  # [results + 1]
    errors: Sequence[str | None]  # [results]
    logprobs: Sequence[Logprobs | None] | None = None  # [results], or None if no result has any
    embeddings: Sequence[NDArray[np.float32] | None] | None = None  # likewise; such a result's tokens mean nothing

    def __len__(self) -> int:
        return len(self.ids)


@dataclass
class Counters:
    """Totals since the engine started or was reset."""

    steps: int = 0
    prompt_tokens: int = 0  # each prompt once, whatever its samples; forced outputs count as prompt
    computed_prompt_tokens: int = 0  # what is computed again after a preemption counts again
    output_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0


@dataclass(frozen=True)
class EngineInfo:
    """What the automatic choices came to."""

    device: str  # in words, such as "cpu" or "NVIDIA H100 80GB HBM3"
    dtype: str
    max_context: int
    kv_tokens: int
