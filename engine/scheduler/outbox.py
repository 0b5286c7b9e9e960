"""Results on their way out."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.request import Finish, Logprobs, Results
from batchgen.engine.scheduler.rows import Sample
from batchgen.engine.scheduler.slots import NO_SLOTS
from batchgen.engine.step import Ints, Longs


class Outbox:
    def __init__(self) -> None:
        self._empty()

    def add(
        self,
        samples: list[Sample],
        finishes: list[int],
        outputs: tuple[Ints, Longs],
        logprobs: Sequence[Logprobs | None] = (),
    ) -> None:
        """outputs: end to end, and their lengths."""
        nothing = [None] * len(samples)
        self._ids += [sample.request_id for sample in samples]
        self._numbers += [sample.number for sample in samples]
        self._finishes += finishes
        self._tokens.append(outputs[0])
        self._lengths += outputs[1].tolist()
        self._errors += nothing
        self._logprobs += logprobs or nothing
        self._embeddings += [sample.embedding for sample in samples]

    def fail(self, request_id: int, number: int, error: str) -> None:
        self._ids.append(request_id)
        self._numbers.append(number)
        self._finishes.append(Finish.ERROR)
        self._lengths.append(0)
        self._errors.append(error)
        self._logprobs.append(None)
        self._embeddings.append(None)

    def take(self) -> Results:
        results = Results(
            ids=np.array(self._ids, np.int64),
            samples=np.array(self._numbers, np.int32),
            finishes=np.array(self._finishes, np.int8),
            tokens=np.concatenate([NO_SLOTS, *self._tokens]),
            offsets=np.cumsum([0, *self._lengths]),
            errors=self._errors,
            logprobs=self._logprobs if any(self._logprobs) else None,
            embeddings=self._embeddings if any(vector is not None for vector in self._embeddings) else None,
        )
        self._empty()
        return results

    def _empty(self) -> None:
        self._ids: list[int] = []
        self._numbers: list[int] = []
        self._finishes: list[int] = []
        self._tokens: list[Ints] = []
        self._lengths: list[int] = []
        self._errors: list[str | None] = []
        self._logprobs: list[Logprobs | None] = []
        self._embeddings: list[NDArray[np.float32] | None] = []
