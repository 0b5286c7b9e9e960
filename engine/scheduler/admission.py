"""Starts waiting samples as rows. Each gets its place in turn, and then a step's rows are written all at once."""

from itertools import count

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.constraints.guide import GrammarGuide
from batchgen.engine.scheduler.radix import Node, common_end
from batchgen.engine.scheduler.ragged import starts_of
from batchgen.engine.scheduler.rows import Rows, Sample
from batchgen.engine.scheduler.running import Running, run_length
from batchgen.engine.scheduler.slots import NO_SLOTS
from batchgen.engine.scheduler.states import describe, logit_edits
from batchgen.engine.step import ROW_STATE, Ints

NEW_ENTRIES = 1 << 22  # in one step, since each is copied to the device
NEXT_SLOT = np.zeros(1, np.int32)  # stands for the slot of the token that a row draws first
PLACED = ("serial", "row", "table", "header", "capacity", "in_tree", "shared", "length", "unfed", "max_length")


class Admission:
    def __init__(self, running: Running) -> None:
        self._running, self._tree = running, running.tree
        self._serials = count()
        self._samples: list[Sample] = []  # of this step
        self._placed: list[int] = []  # for each of them, the columns PLACED
        self._entries: list[Ints] = []  # their runs, in pieces
        self._filled: list[tuple[Ints, Ints]] = []  # slots, and the tokens that they now hold
        self._live = self._new_entries = 0  # of the table, counting theirs
        self._path: list[Node] = []  # from the root to the newest of them
        self._path_slots: list[Ints] = []
        self._newest_in_tree = 0

    def __len__(self) -> int:
        """The rows started in this step. Each has yet to take one of the tree's available slots."""
        return len(self._samples)

    def has_room(self, sample: Sample) -> bool:
        """Whether there is a device row, and a run in the half of the table that is not kept for growth."""
        running, table = self._running, self._running.table
        needed = 2 * sample.num_edits + run_length(sample.leaf.end, sample.prompt_length, sample.max_length)
        if not self._samples:
            self._live, self._new_entries = int(running.rows.capacity.sum()), 0
        if not running.free_rows or self._live + needed > len(table.values) // 2 or self._new_entries > NEW_ENTRIES:
            return False
        if not self._samples:
            running.make_room(needed)
        return table.room >= needed

    def start(self, sample: Sample, unfed: int, repeat_last: bool) -> int:
        """Place a sample that must compute its last `unfed` tokens, and return its row on the device.

        With `repeat_last`, its last token is cached, and is computed again, for its logits, in a slot of its own.
        """
        running, leaf, entries = self._running, sample.leaf, self._entries
        header, in_tree = logit_edits(sample), leaf.end - repeat_last
        self._tree.acquire(leaf, self._filled)
        if self._samples:
            common, newest_in_tree = common_end(self._samples[-1].leaf, leaf), self._newest_in_tree
        elif len(running.rows):
            common, newest_in_tree = common_end(running.sample_at(-1).leaf, leaf), int(running.rows.in_tree[-1])
        else:
            common = newest_in_tree = 0
        shared = min(common, newest_in_tree, in_tree)
        # The nodes that it shares with the row before are not walked again.
        while self._path and self._path[-1].end > common:
            del self._path[-1], self._path_slots[-1]
        for node in reversed(leaf.upward(self._path[-1].end if self._path else 0)):
            self._path.append(node)
            self._path_slots.append(node.slots)
        entries.append(header)
        entries += self._path_slots
        if repeat_last:
            entries[-1:] = entries[-1][:-1], self._tree.allocate(1)
            self._filled.append((entries[-1], leaf.tokens[-1:]))
        entries.append(NEXT_SLOT)
        capacity = len(header) + run_length(leaf.end, sample.prompt_length, sample.max_length)
        self._live, self._new_entries = self._live + capacity, self._new_entries + len(header) + leaf.end
        sample.serial, row, self._newest_in_tree = next(self._serials), running.free_rows.pop(), in_tree
        running.samples[sample.serial] = sample
        self._samples.append(sample)
        table, max_length = running.table.reserve(capacity), leaf.end + 1 if sample.stopped else sample.max_length
        self._placed += sample.serial, row, table + len(header), len(header), capacity, in_tree, shared
        self._placed += leaf.end, unfed, max_length
        if isinstance(sample.guide, GrammarGuide):
            running.matchers[row] = sample.guide.matcher
        return row

    def take_in(self) -> tuple[Ints, NDArray[np.void]]:
        """Add the step's rows to the running ones. Returns their rows on the device, and their states there."""
        if not self._samples:
            return NO_SLOTS, np.empty(0, ROW_STATE)
        placed = dict(zip(PLACED, np.array(self._placed).reshape(-1, len(PLACED)).T, strict=True))
        described, states = describe(self._samples, placed["length"])
        zeros = np.zeros_like(placed["row"])
        rows = Rows(
            **placed, **described, allocated=placed["length"] + 1, pending=zeros, match=zeros, course=~placed["serial"]
        )
        entries, counts = np.concatenate(self._entries), rows.header + rows.allocated
        entries[counts.cumsum() - 1] = self._tree.allocate(len(rows))
        shifts = (rows.table - rows.header - starts_of(counts)).astype(np.int32)
        self._running.table.write(np.arange(len(entries), dtype=np.int32) + shifts.repeat(counts), entries)
        if self._filled:
            self._running.tokens.write(*map(np.concatenate, zip(*self._filled, strict=True)))
        self._running.rows.extend(rows)
        self._samples, self._placed, self._entries, self._filled = [], [], [], []
        self._path, self._path_slots = [], []
        return rows.row.astype(np.int32), states
