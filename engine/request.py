"""What crosses the engine's outer border. Batches are columns, so they pickle quickly."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray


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
    random_weights: bool = False


@dataclass(frozen=True, slots=True)
class Sampling:
    max_tokens: int  # at least 1; a row also ends, by length, when it fills the context
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    stop_token_ids: frozenset[int] = frozenset()  # the model's end tokens count only if listed here
    watched: bool = False  # report the output so far every few steps, so that the caller can look for stop strings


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


@dataclass(frozen=True)
class Results:
    """Samples that ended. Each sample of each request ends exactly once."""

    ids: NDArray[np.int64]  # [results]
    samples: NDArray[np.int32]  # [results]
    finishes: NDArray[np.int8]  # [results] of Finish
    tokens: NDArray[np.int32]  # all outputs, end to end, each from its first token
    offsets: NDArray[np.int64]  # [results + 1]
    errors: Sequence[str | None]  # [results]

    def __len__(self) -> int:
        return len(self.ids)


@dataclass
class Counters:
    """Totals since the engine started or was reset."""

    steps: int = 0
    prompt_tokens: int = 0  # of the requests begun, counting each prompt once whatever its samples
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
