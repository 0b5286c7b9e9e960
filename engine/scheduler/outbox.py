"""Results on their way out."""

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.request import Finish, Logprobs, Results
from batchgen.engine.scheduler.rows import Sample
from batchgen.engine.scheduler.slots import NO_SLOTS
from batchgen.engine.step import Ints


class Outbox:
    def __init__(self) -> None:
        self._results: list[tuple[int, int, Finish, Ints, str | None, Logprobs | None, NDArray[np.float32] | None]] = []

    def add(self, sample: Sample, finish: Finish, tokens: Ints, logprobs: Logprobs | None = None) -> None:
        self._results.append((sample.request_id, sample.number, finish, tokens, None, logprobs, sample.embedding))

    def fail(self, request_id: int, sample: int, error: str) -> None:
        self._results.append((request_id, sample, Finish.ERROR, NO_SLOTS, error, None, None))

    def take(self) -> Results:
        columns = zip(*self._results, strict=True) if self._results else [()] * 7
        ids, samples, finishes, tokens, errors, logprobs, embeddings = columns
        self._results = []
        return Results(
            ids=np.array(ids, np.int64),
            samples=np.array(samples, np.int32),
            finishes=np.array(finishes, np.int8),
            tokens=np.concatenate([NO_SLOTS, *tokens]),
            offsets=np.cumsum([0, *map(len, tokens)]),
            errors=errors,
            logprobs=logprobs if any(logprobs) else None,
            embeddings=embeddings if any(vector is not None for vector in embeddings) else None,
        )
