"""The free KV slots, and the host's copy of what the device holds in its table and its slots."""

import numpy as np

from batchgen.engine.scheduler.ragged import expand, starts_of
from batchgen.engine.scheduler.runs import Run, to_run
from batchgen.engine.step import RESERVED_ENTRIES, Ints, Longs

NO_SLOTS: Ints = np.empty(0, np.int32)


class SlotPool:
    def __init__(self, num_slots: int) -> None:
        self._stack = to_run(np.arange(1, num_slots + 1, dtype=np.int32))
        self.num_free = num_slots

    @property
    def free(self) -> Run:
        return self._stack[: self.num_free]

    def take(self, count: int) -> Run:
        top = self.num_free
        self.num_free = top - count
        return self._stack[top - count : top]

    def give(self, slots: Run) -> None:
        top = self.num_free
        self.num_free = top + len(slots)
        self._stack[top : self.num_free] = slots


class Mirror:
    """An array that the device holds too, with the writes that it has yet to be told of."""

    def __init__(self, size: int) -> None:
        self.values = np.zeros(size, np.int32)
        self._unsent: list[tuple[Ints | Longs, Ints]] = []

    def write(self, indices: Ints | Longs, values: Ints) -> None:
        self.values[indices] = values
        self._unsent.append((indices, values))

    def take_writes(self) -> Ints:
        """[2, writes] index, value"""
        writes = np.empty((2, sum(len(values) for _, values in self._unsent)), np.int32)
        for out, pieces in zip(writes, zip(*self._unsent, strict=True), strict=False):
            np.concatenate(pieces, out=out)
        self._unsent.clear()
        return writes


class Table(Mirror):
    """Hands out runs from the top, and closes the gaps when the top is reached."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._top = RESERVED_ENTRIES

    @property
    def room(self) -> int:
        return len(self.values) - self._top

    def reserve(self, capacity: int) -> int:
        """Where a new run of at most `capacity` entries starts."""
        self._top += capacity
        return self._top - capacity

    def compact(self, starts: Longs, lengths: Longs, capacities: Longs) -> Longs:
        """Keep only these runs, and return their new starts."""
        new_starts = RESERVED_ENTRIES + starts_of(capacities)
        runs, places = expand(lengths)
        self._unsent.clear()
        self.write(new_starts[runs] + places, self.values[starts[runs] + places])
        self._top = RESERVED_ENTRIES + int(capacities.sum())
        return new_starts
