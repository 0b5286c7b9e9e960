"""Log-probabilities of running rows' outputs, kept by slot so that a step stores them all at once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.request import Logprobs
from batchgen.engine.step import Ints, Longs


class Records:
    def __init__(self, num_slots: int) -> None:
        self._chosen = np.empty(num_slots + 1, np.float32)
        self._ids = np.empty((num_slots + 1, 0), np.int32)
        self._values = np.empty((num_slots + 1, 0), np.float32)

    def store(self, slots: Ints, logprobs: Logprobs, draws: Longs) -> None:
        width = logprobs.top_ids.shape[1]
        if width > self._ids.shape[1]:
            self._ids, self._values = _widen(self._ids, width), _widen(self._values, width)
        self._chosen[slots] = logprobs.chosen[draws]
        self._ids[slots, :width], self._values[slots, :width] = logprobs.top_ids[draws], logprobs.top_values[draws]

    def read(self, slots: Ints, width: int, earlier: Logprobs | None) -> Logprobs:
        later = Logprobs(self._chosen[slots], self._ids[slots, :width], self._values[slots, :width])
        return Logprobs._make(map(np.concatenate, zip(earlier, later, strict=True))) if earlier else later


def _widen(array: NDArray[Any], width: int) -> NDArray[Any]:
    wider = np.empty((len(array), width), array.dtype)
    wider[:, : array.shape[1]] = array
    return wider
