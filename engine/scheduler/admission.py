"""Starts waiting samples as rows. Each gets its place in turn, and then a step's rows are written all at once."""

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.constraints.guide import GrammarGuide
from batchgen.engine.scheduler.radix import common_end
from batchgen.engine.scheduler.ragged import starts_of
from batchgen.engine.scheduler.rows import Rows, Sample
from batchgen.engine.scheduler.running import Running, run_length
from batchgen.engine.scheduler.runs import new_run, to_ints
from batchgen.engine.scheduler.slots import NO_SLOTS
from batchgen.engine.scheduler.states import describe, logit_edits
from batchgen.engine.step import ROW_STATE, Ints

NEW_ENTRIES = 1 << 22  # in one step, since each is copied to the device
PLACED = ("row", "header", "capacity", "in_tree", "shared", "length", "unfed", "prompt_length", "max_length")


class Admission:
    def __init__(self, running: Running) -> None:
        self._running, self._tree = running, running.tree
        self._next_serial = 0
        self._begin_step()

    def capacity_for(self, sample: Sample) -> int:
        """The entries of its run, or 0 without a device row or room in the half of the table not kept for growth."""
        running, table = self._running, self._running.table
        needed = 2 * sample.num_edits + run_length(sample.leaf.end, sample.prompt_length, sample.max_length)
        if not running.free_rows or len(self._entries) > NEW_ENTRIES:
            return 0
        if not self._samples:
            self._room = len(table.values) // 2 - int(running.rows.capacity.sum())
            if needed <= self._room:
                running.make_room(needed)
            self._room = min(self._room, table.room)
        return needed if needed <= self._room else 0

    def start(self, sample: Sample, capacity: int, unfed: int, repeat_last: bool) -> int:
        """Place a sample that must compute its last `unfed` tokens, and return its row on the device.

        With `repeat_last`, its last token is cached, and is computed again, for its logits, in a slot of its own.
        The row has yet to take one more of the tree's available slots.
        """
        running, leaf, entries, path = self._running, sample.leaf, self._entries, self._path
        self._tree.acquire(leaf, self._new_slots, self._new_tokens)
        # The nodes that it shares with the row before are not walked again.
        common = common_end(self._samples[-1].leaf, leaf) if self._samples else 0
        del path[common:]
        for node in reversed(leaf.upward(common)):
            path += node.slots
        header = 2 * sample.num_edits
        if header:
            entries += logit_edits(sample)
        entries += path
        if repeat_last:
            self._new_slots += self._tree.allocate(1)
            self._new_tokens.append(leaf.tokens[-1])
            entries[-1] = self._new_slots[-1]
        entries.append(0)  # for the slot of the token that it draws first
        row, end = running.free_rows.pop(), leaf.end
        max_length = end + 1 if sample.stopped else sample.max_length
        self._placed += row, header, capacity, end - repeat_last, common, end, unfed, sample.prompt_length, max_length
        self._samples.append(sample)
        self._room -= capacity
        if isinstance(sample.guide, GrammarGuide):
            running.matchers[row] = sample.guide.matcher
        return row

    def take_in(self) -> tuple[Ints, NDArray[np.void]]:
        """Add the step's rows to the running ones. Returns their rows on the device, and their states there."""
        if not self._samples:
            return NO_SLOTS, np.empty(0, ROW_STATE)
        running, samples = self._running, self._samples
        placed = dict(zip(PLACED, np.array(self._placed, np.int64).reshape(-1, len(PLACED)).T, strict=True))
        described, states = describe(samples, placed["length"], placed["prompt_length"])
        serials = self._next_serial + np.arange(len(samples))
        self._next_serial += len(samples)
        runs = running.table.reserve(int(placed["capacity"].sum())) + starts_of(placed["capacity"])
        zeros = np.zeros_like(serials)
        rows = Rows(
            **placed, **described, serial=serials, table=runs + placed["header"], allocated=placed["length"] + 1,
            pending=zeros, match=zeros, course=~serials,
        )  # fmt: skip
        in_tree_before = np.roll(rows.in_tree, 1)
        if len(running.rows):
            rows.shared[0] = common_end(running.sample_at(-1).leaf, samples[0].leaf)
            in_tree_before[0] = running.rows.in_tree[-1]
        rows.shared = np.minimum(rows.shared, np.minimum(rows.in_tree, in_tree_before))

        entries, counts = to_ints(self._entries), rows.header + rows.allocated
        entries[counts.cumsum() - 1] = to_ints(self._tree.allocate(len(rows)))
        shifts = (runs - starts_of(counts)).astype(np.int32)
        running.table.write(np.arange(len(entries), dtype=np.int32) + shifts.repeat(counts), entries)
        running.tokens.write(to_ints(self._new_slots), to_ints(self._new_tokens))
        running.add(samples, rows)
        self._begin_step()
        return rows.row.astype(np.int32), states

    def _begin_step(self) -> None:
        self._samples: list[Sample] = []
        self._placed: list[int] = []  # for each of them, the columns PLACED
        self._entries = new_run()  # their runs, end to end
        self._new_slots, self._new_tokens = new_run(), new_run()  # the slots that they took, and what those hold
        self._path = new_run()  # the tree's slots, from the root to the newest of them
        self._room = 0  # in the table, for more
