"""One sample, as the engine reports it and as it is written."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.request import Logprobs
from batchgen.pipeline.rows.row import Row

_NO_TOKENS = np.empty(0, np.int32)


class Report(NamedTuple):
    request: int
    sample: int
    finish: int
    tokens: NDArray[np.int32]
    error: str | None
    logprobs: Logprobs | None
    embedding: NDArray[np.float32] | None
    row: Row


class Completion(NamedTuple):
    row: Row
    sample: int
    finish_reason: str
    tokens: NDArray[np.int32] = _NO_TOKENS
    text: str | None = None
    error: str | None = None
    logprobs: Logprobs | None = None
    reasoning: str | None = None
    tool_calls: list[tuple[str, str]] | None = None  # each name, and its arguments as JSON
    shares: NDArray[np.float64] | None = None  # [choices]
    embedding: NDArray[np.float32] | None = None


def failure(row: Row, sample: int, error: str | None) -> Completion:
    return Completion(row, sample, "error", error=error)
