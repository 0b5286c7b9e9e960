"""The running rows and the memory they hold: growing, ending and preempting them."""

import numpy as np

from batchgen.engine.request import Logprobs
from batchgen.engine.scheduler.queue import Queue
from batchgen.engine.scheduler.radix import Node, RadixTree
from batchgen.engine.scheduler.ragged import expand
from batchgen.engine.scheduler.records import Records
from batchgen.engine.scheduler.rows import Rows, Sample
from batchgen.engine.scheduler.runs import to_ints, to_run
from batchgen.engine.scheduler.slots import Mirror, Table
from batchgen.engine.step import Ints, Limits, Longs

HEADROOM = 1024


class Running:
    def __init__(self, tree: RadixTree, limits: Limits) -> None:
        self.tree = tree
        self.rows = Rows.none()
        self.samples: dict[int, Sample] = {}  # by serial
        self.table = Table(limits.table_size)
        self.tokens = Mirror(limits.num_slots + 1)  # by slot
        self.records = Records(limits.num_slots)
        self.matchers = np.empty(limits.max_rows + 1, object)  # by device row, of those with a grammar
        self.free_rows = list(range(limits.max_rows, 0, -1))

    def add(self, samples: list[Sample], rows: Rows) -> None:
        for sample, serial in zip(samples, rows.serial.tolist(), strict=True):
            sample.serial, self.samples[serial] = serial, sample
        self.rows.extend(rows)

    def sample_at(self, index: int) -> Sample:
        return self.samples[int(self.rows.serial[index])]

    def samples_at(self, indices: Longs) -> list[Sample]:
        return [self.samples[serial] for serial in self.rows.serial[indices].tolist()]

    def slots_of(self, index: int) -> Ints:
        start = self.rows.table[index]
        return self.table.values[start : start + self.rows.allocated[index]]

    def outputs_of(self, indices: Longs, lead: int = 0) -> tuple[Ints, Longs]:
        """End to end, and their lengths. Each starts with up to `lead` of the prompt's last tokens."""
        starts = np.maximum(self.rows.prompt_length[indices] - lead, 0)
        counts = self.rows.length[indices] - starts
        index, place = expand(counts)
        return self.tokens.values[self.table.values[(self.rows.table[indices] + starts)[index] + place]], counts

    def logprobs_of(self, index: int) -> Logprobs | None:
        sample = self.sample_at(index)
        if sample.sampling.logprobs is None or sample.leaf.end == self.rows.length[index]:
            return sample.logprobs
        slots = self.slots_of(index)[sample.leaf.end : self.rows.length[index]]
        return self.records.read(slots, sample.sampling.logprobs, sample.logprobs)

    def make_room(self, needed: int) -> None:
        if self.table.room < needed:
            rows = self.rows
            starts = self.table.compact(rows.table - rows.header, rows.header + rows.allocated, rows.capacity)
            rows.table = starts + rows.header

    def grow(self, extra: Longs) -> None:
        rows = self.rows
        for full in np.flatnonzero(rows.header + rows.allocated + extra > rows.capacity).tolist():
            header, length = int(rows.header[full]), int(rows.allocated[full] + extra[full])
            capacity = header + run_length(length, int(rows.prompt_length[full]), self.sample_at(full).max_length)
            self.make_room(capacity)
            entries = self.table.values[rows.table[full] - header : rows.table[full] + rows.allocated[full]].copy()
            start = self.table.reserve(capacity)
            self.table.write(np.arange(start, start + len(entries)), entries)
            rows.table[full], rows.capacity[full] = start + header, capacity
        index, place = expand(extra)
        self.table.write((rows.table + rows.allocated)[index] + place, to_ints(self.tree.allocate(len(index))))
        rows.allocated += extra

    def end(self, indices: Longs, to_cache: list[int]) -> None:
        """Slots are free at once: whatever reuses them is queued on the device behind the step that still has them."""
        for index in to_cache:
            self.tree.prune(self._hand_to_tree(index, int(self.rows.length[index]) - 1))
        self._release(indices, [sample.leaf for sample in self.samples_at(indices)])

    def preempt_newest(self, queue: Queue) -> None:
        """Send the newest row back to wait. What it has computed stays in the tree until that memory is wanted."""
        index, sample = len(self.rows) - 1, self.sample_at(-1)
        old_leaf, sample.logprobs = sample.leaf, self.logprobs_of(index)
        sample.leaf, sample.new_tokens = self._hand_to_tree(index, int(self.rows.length[index])), 0
        queue.push([sample])
        self._release(np.array([index]), [old_leaf])

    def _hand_to_tree(self, index: int, end: int) -> Node:
        """Put a row's tokens up to `end` in the tree, with the slots of those computed, and free its other slots."""
        rows, slots, old_leaf = self.rows, to_run(self.slots_of(index)), self.sample_at(index).leaf
        leaf, _ = self.tree.insert(to_run(self.tokens.values[to_ints(slots)[:end]]))
        computed = max(rows.length[index] - 1, old_leaf.end)
        self.tree.adopt(leaf, old_leaf, slots[old_leaf.end : computed])
        self.tree.pool.give(slots[rows.in_tree[index] : old_leaf.end])
        self.tree.pool.give(slots[computed:])
        rows.in_tree[index] = len(slots)
        return leaf

    def _release(self, indices: Longs, leaves: list[Node]) -> None:
        rows = self.rows
        index, place = expand((rows.allocated - rows.in_tree)[indices])
        self.tree.pool.give(to_run(self.table.values[(rows.table + rows.in_tree)[indices][index] + place]))
        computed = (rows.length - rows.unfed)[indices].tolist()
        for serial, leaf, num_computed in zip(rows.serial[indices].tolist(), leaves, computed, strict=True):
            self.tree.release(leaf, max(num_computed, self.samples.pop(serial).num_cached))
        self.matchers[rows.row[indices]] = None
        self.free_rows += rows.row[indices].tolist()
        self.rows = rows.select(np.delete(np.arange(len(rows)), indices))


def run_length(length: int, prompt_length: int, max_length: int) -> int:
    """Entries for a run. Reserving all of a generous max_tokens would let few rows run."""
    wanted = length + (HEADROOM if length - prompt_length < HEADROOM else length - prompt_length)
    return wanted if wanted < max_length else max_length
