"""Tokens or slots that are handled a row at a time. On a few numbers, NumPy's calls cost five times an array's."""

from array import array
from typing import TypeAlias

import numpy as np

from batchgen.engine.step import Ints

Run: TypeAlias = "array[int]"


def new_run() -> Run:
    return array("i")


def to_run(values: Ints) -> Run:
    return array("i", values.tobytes())


def to_ints(run: Run) -> Ints:
    """A view, so the run cannot grow any more."""
    return np.frombuffer(run, np.int32)


def common_length(a: Run, b: Run) -> int:
    size = min(len(a), len(b))
    # Read as numbers, the two differ first at the highest bit of their XOR.
    return size - ((int.from_bytes(a[:size]) ^ int.from_bytes(b[:size])).bit_length() + 31) // 32
