"""The running rows and the memory they hold: starting, growing, ending and preempting them."""

from itertools import count

import numpy as np

from batchgen.engine.scheduler.queue import Queue
from batchgen.engine.scheduler.radix import RadixTree
from batchgen.engine.scheduler.ragged import Longs, common_length, expand
from batchgen.engine.scheduler.rows import Row, Rows, Sample
from batchgen.engine.scheduler.slots import NO_SLOTS, Mirror, Table
from batchgen.engine.step import Ints, Limits

# Mixes a sample's number into its seed. The sampler's hash does the scrambling.
SAMPLE_STRIDE = 0x9E3779B97F4A7C15


class Running:
    def __init__(self, tree: RadixTree, limits: Limits) -> None:
        self.tree = tree
        self.rows = Rows.of([])
        self.samples: dict[int, Sample] = {}  # by serial, also those that `rows` has yet to take in
        self.table = Table(limits.table_size)
        self.tokens = Mirror(limits.num_slots + 1)  # by slot
        self.new_rows: list[Row] = []
        self.new_states: list[tuple[int, int, int, int, float, float, float]] = []  # as ROW_STATE
        self._free_rows = list(range(limits.max_rows, 0, -1))
        self._serials = count()
        self._newest_slots = NO_SLOTS

    def slots_of(self, index: int) -> Ints:
        start = self.rows.table[index]
        return self.table.values[start : start + self.rows.allocated[index]]

    def outputs_of(self, index: int) -> Ints:
        return self.tokens.values[self.slots_of(index)[self.rows.prompt_length[index] : self.rows.length[index]]]

    def has_room(self, sample: Sample) -> bool:
        """Whether there is a device row and a run in the table."""
        rows, size = self.rows, len(self.table.values)
        # Compacting a table that is mostly live would have to be done again at once.
        if self.table.room < sample.max_length and not self.new_rows and rows.capacity.sum() <= size // 2:
            rows.table = self.table.compact(rows.table, rows.allocated, rows.capacity)
        return bool(self._free_rows) and self.table.room >= sample.max_length

    def start(self, sample: Sample, repeat_last: bool) -> Row:
        """Give a waiting sample its slots. It joins `rows` at the next `take_in`.

        With `repeat_last`, its last token is computed again, for its logits, in a slot that no other row reads.
        """
        leaf, sampling = sample.leaf, sample.sampling
        prompt_slots, filled, had = self.tree.acquire(leaf)
        unfed = int(repeat_last)
        for node, cached in zip(filled, had, strict=True):
            self.tokens.write(node.slots[cached:], node.tokens[cached:])
            unfed += len(node.tokens) - cached
        in_tree = leaf.end - repeat_last
        slots = np.concatenate([prompt_slots[:in_tree], self.tree.allocate(1 + repeat_last)])
        if repeat_last:
            self.tokens.write(slots[-2:-1], leaf.tokens[-1:])
        if not self.new_rows:
            self._newest_slots = self.slots_of(-1) if len(self.rows) else NO_SLOTS
        row = Row(
            serial=next(self._serials),
            row=self._free_rows.pop(),
            table=self.table.append(slots, sample.max_length),
            capacity=sample.max_length,
            allocated=len(slots),
            in_tree=in_tree,
            shared=common_length(self._newest_slots, slots),
            prompt_length=sample.prompt_length,
            max_length=leaf.end + 1 if sample.stopped else sample.max_length,
            length=leaf.end,
            unfed=unfed,
            can_stop=sample.can_stop,
            watched=sampling.watched,
        )
        self._newest_slots = slots
        self.samples[row.serial], sample.serial = sample, row.serial
        self.new_rows.append(row)
        seed_high, seed_low = divmod((sample.seed + sample.number * SAMPLE_STRIDE) % 2**64, 2**32)
        top_k = min(sampling.top_k, 2**31 - 1)
        self.new_states.append((leaf.end - 1, seed_low, seed_high, top_k, sampling.temperature, sampling.top_p, sampling.min_p))
        return row

    def take_in(self) -> None:
        if self.new_rows:
            self.rows.extend(self.new_rows)
        self.new_rows, self.new_states = [], []

    def grow(self, extra: Longs) -> None:
        index, place = expand(extra)
        self.table.write((self.rows.table + self.rows.allocated)[index] + place, self.tree.allocate(len(index)))
        self.rows.allocated += extra

    def end(self, indices: Longs) -> None:
        """Slots are free at once: whatever reuses them is queued on the device behind the step that still has them."""
        rows = self.rows
        index, place = expand((rows.allocated - rows.in_tree)[indices])
        self.tree.pool.give(self.table.values[(rows.table + rows.in_tree)[indices][index] + place])
        for serial, computed in zip(rows.serial[indices].tolist(), (rows.length - rows.unfed)[indices].tolist(), strict=True):
            self.tree.release(self.samples.pop(serial).leaf, computed)
        self._remove(indices)

    def preempt_newest(self, queue: Queue) -> None:
        """Send the newest row back to wait. What it has computed stays in the tree until that memory is wanted."""
        rows, slots = self.rows, self.slots_of(-1)
        sample = self.samples.pop(int(rows.serial[-1]))
        old_leaf, length = sample.leaf, int(rows.length[-1])
        sample.leaf, sample.new_tokens = self.tree.insert(self.tokens.values[slots[old_leaf.end : length]], old_leaf)
        kept_end = max(length - 1, old_leaf.end)
        self.tree.adopt(sample.leaf, old_leaf, slots[old_leaf.end : kept_end])
        self.tree.pool.give(slots[rows.in_tree[-1] : old_leaf.end])
        self.tree.pool.give(slots[kept_end:])
        queue.push([sample])
        self.tree.release(old_leaf, length - int(rows.unfed[-1]))
        self._remove(np.array([len(rows) - 1]))

    def _remove(self, indices: Longs) -> None:
        self._free_rows += self.rows.row[indices].tolist()
        self.rows = self.rows.select(np.delete(np.arange(len(self.rows)), indices))
