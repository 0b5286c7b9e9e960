"""Index arithmetic for runs of different lengths, which stands in for a loop over rows."""

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.step import Ints, Longs


def starts_of(counts: Longs) -> Longs:
    """Where each run starts when the runs lie end to end."""
    return counts.cumsum() - counts


def expand(counts: Longs) -> tuple[Longs, Longs]:
    """For each element of the runs: its run, and its place in it. [2, 0, 1] gives [0, 0, 2] and [0, 1, 0]."""
    runs = np.arange(len(counts)).repeat(counts)
    return runs, np.arange(len(runs)) - starts_of(counts)[runs]


def pack(*columns: Longs | NDArray[np.bool_] | int) -> Ints:
    """[length of the first column, columns]"""
    packed = np.empty((np.size(columns[0]), len(columns)), np.int32)
    for index, column in enumerate(columns):
        packed[:, index] = column
    return packed
