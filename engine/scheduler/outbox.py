"""Results on their way out."""

import numpy as np

from batchgen.engine.request import Finish, Results
from batchgen.engine.scheduler.slots import NO_SLOTS
from batchgen.engine.step import Ints


class Outbox:
    def __init__(self) -> None:
        self._results: list[tuple[int, int, Finish, Ints, str | None]] = []

    def __bool__(self) -> bool:
        return bool(self._results)

    def add(self, request_id: int, sample: int, finish: Finish, tokens: Ints) -> None:
        self._results.append((request_id, sample, finish, tokens, None))

    def fail(self, request_id: int, sample: int, error: str) -> None:
        self._results.append((request_id, sample, Finish.ERROR, NO_SLOTS, error))

    def take(self) -> Results:
        ids, samples, finishes, tokens, errors = zip(*self._results, strict=True) if self._results else [()] * 5
        self._results = []
        return Results(
            ids=np.array(ids, np.int64),
            samples=np.array(samples, np.int32),
            finishes=np.array(finishes, np.int8),
            tokens=np.concatenate([NO_SLOTS, *tokens]),
            offsets=np.cumsum([0, *map(len, tokens)]),
            errors=errors,
        )
