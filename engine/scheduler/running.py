"""The running rows and the memory they hold: starting, growing, ending and preempting them."""

from itertools import count

import numpy as np

from batchgen.engine.constraints.guide import GrammarGuide
from batchgen.engine.request import Logprobs
from batchgen.engine.scheduler.queue import Queue
from batchgen.engine.scheduler.radix import Node, RadixTree
from batchgen.engine.scheduler.ragged import common_length, expand
from batchgen.engine.scheduler.records import Records
from batchgen.engine.scheduler.rows import POOLINGS, Row, Rows, Sample
from batchgen.engine.scheduler.slots import NO_SLOTS, Mirror, Table
from batchgen.engine.scheduler.states import device_state, logit_edits
from batchgen.engine.step import Ints, Limits, Longs

HEADROOM = 1024
NEW_ENTRIES = 1 << 22  # in one step, since each is copied to the device


class Running:
    def __init__(self, tree: RadixTree, limits: Limits) -> None:
        self.tree = tree
        self.rows = Rows.of([])
        self.samples: dict[int, Sample] = {}  # by serial, also those that `rows` has yet to take in
        self.table = Table(limits.table_size)
        self.tokens = Mirror(limits.num_slots + 1)  # by slot
        self.records = Records(limits.num_slots)
        self.matchers = np.empty(limits.max_rows + 1, object)  # by device row, of those with a grammar
        self.new_rows: list[Row] = []
        self.new_states: list[tuple[float, ...]] = []
        self._free_rows = list(range(limits.max_rows, 0, -1))
        self._serials = count()
        self._newest_slots = NO_SLOTS
        self._live = self._new_entries = 0  # of the table, counting the rows that start in this step

    def sample_at(self, index: int) -> Sample:
        return self.samples[int(self.rows.serial[index])]

    def slots_of(self, index: int) -> Ints:
        start = self.rows.table[index]
        return self.table.values[start : start + self.rows.allocated[index]]

    def outputs_of(self, index: int, lead: int = 0) -> Ints:
        start = max(self.rows.prompt_length[index] - lead, 0)
        return self.tokens.values[self.slots_of(index)[start : self.rows.length[index]]]

    def logprobs_of(self, index: int) -> Logprobs | None:
        sample = self.sample_at(index)
        if sample.sampling.logprobs is None or sample.leaf.end == self.rows.length[index]:
            return sample.logprobs
        slots = self.slots_of(index)[sample.leaf.end : self.rows.length[index]]
        return self.records.read(slots, sample.sampling.logprobs, sample.logprobs)

    def has_room(self, sample: Sample) -> bool:
        """Whether there is a device row, and a run in the half of the table that is not kept for growth."""
        needed = 2 * sample.num_edits + _capacity(sample.leaf.end, sample.prompt_length, sample.max_length)
        if not self.new_rows:
            self._live, self._new_entries = int(self.rows.capacity.sum()), 0
        if not self._free_rows or self._live + needed > len(self.table.values) // 2 or self._new_entries > NEW_ENTRIES:
            return False
        if not self.new_rows:
            self._make_room(needed)
        return self.table.room >= needed

    def _make_room(self, needed: int) -> None:
        if self.table.room < needed:
            rows = self.rows
            starts = self.table.compact(rows.table - rows.header, rows.header + rows.allocated, rows.capacity)
            rows.table = starts + rows.header

    def start(self, sample: Sample, unfed: int, repeat_last: bool) -> Row:
        """Give a waiting sample, which must compute its last `unfed` tokens, its slots.

        It joins `rows` at the next `take_in`. With `repeat_last`, its last token is cached, and is computed again, for
        its logits, in a slot that no other row reads.
        """
        leaf, sampling = sample.leaf, sample.sampling
        prompt_slots, filled, had = self.tree.acquire(leaf)
        for node, cached in zip(filled, had, strict=True):
            self.tokens.write(node.slots[cached:], node.tokens[cached:])
        header, in_tree = logit_edits(sample), leaf.end - repeat_last
        entries = np.concatenate([header, prompt_slots[:in_tree], self.tree.allocate(1 + repeat_last)])
        slots = entries[len(header) :]
        capacity = len(header) + _capacity(leaf.end, sample.prompt_length, sample.max_length)
        self._live, self._new_entries = self._live + capacity, self._new_entries + len(entries)
        if repeat_last:
            self.tokens.write(slots[-2:-1], leaf.tokens[-1:])
        if not self.new_rows:
            self._newest_slots = self.slots_of(-1) if len(self.rows) else NO_SLOTS
        row = Row(
            serial=next(self._serials),
            row=self._free_rows.pop(),
            table=self.table.append(entries, capacity) + len(header),
            header=len(header),
            capacity=capacity,
            allocated=len(slots),
            in_tree=in_tree,
            shared=common_length(self._newest_slots, slots),
            prompt_length=sample.prompt_length,
            max_length=leaf.end + 1 if sample.stopped else sample.max_length,
            length=leaf.end,
            unfed=unfed,
            can_stop=sample.can_stop,
            watched=sampling.watched,
            guided=sample.guided,
            given=sample.is_given,
            edits=bool(len(header)) or sampling.has_penalties,
            logprobs=0 if sampling.logprobs is None else sampling.logprobs + 1,
            pooling=POOLINGS.index(sampling.pooling),
        )
        self._newest_slots = slots
        self.samples[row.serial], sample.serial = sample, row.serial
        if isinstance(sample.guide, GrammarGuide):
            self.matchers[row.row] = sample.guide.matcher
        self.new_rows.append(row)
        self.new_states.append(device_state(sample))
        return row

    def take_in(self) -> None:
        if self.new_rows:
            self.rows.extend(self.new_rows)
        self.new_rows, self.new_states = [], []

    def grow(self, extra: Longs) -> None:
        rows = self.rows
        for full in np.flatnonzero(rows.header + rows.allocated + extra > rows.capacity).tolist():
            header, length = int(rows.header[full]), int(rows.allocated[full] + extra[full])
            capacity = header + _capacity(length, int(rows.prompt_length[full]), self.sample_at(full).max_length)
            self._make_room(capacity)
            entries = self.table.values[rows.table[full] - header : rows.table[full] + rows.allocated[full]].copy()
            rows.table[full], rows.capacity[full] = self.table.append(entries, capacity) + header, capacity
        index, place = expand(extra)
        self.table.write((rows.table + rows.allocated)[index] + place, self.tree.allocate(len(index)))
        rows.allocated += extra

    def end(self, indices: Longs, to_cache: list[int]) -> None:
        """Slots are free at once: whatever reuses them is queued on the device behind the step that still has them."""
        for index in to_cache:
            self.tree.want(self._hand_to_tree(index, int(self.rows.length[index]) - 1), 0)
        self._release(indices, [self.sample_at(index).leaf for index in indices.tolist()])

    def preempt_newest(self, queue: Queue) -> None:
        """Send the newest row back to wait. What it has computed stays in the tree until that memory is wanted."""
        index, sample = len(self.rows) - 1, self.sample_at(-1)
        old_leaf, sample.logprobs = sample.leaf, self.logprobs_of(index)
        sample.leaf, sample.new_tokens = self._hand_to_tree(index, int(self.rows.length[index])), 0
        queue.push([sample])
        self._release(np.array([index]), [old_leaf])

    def _hand_to_tree(self, index: int, end: int) -> Node:
        """Put a row's tokens up to `end` in the tree, with the slots of those computed, and free its other slots."""
        rows, slots, old_leaf = self.rows, self.slots_of(index), self.sample_at(index).leaf
        leaf, _ = self.tree.insert(self.tokens.values[slots[old_leaf.end : end]], old_leaf)
        computed = max(rows.length[index] - 1, old_leaf.end)
        self.tree.adopt(leaf, old_leaf, slots[old_leaf.end : computed])
        self.tree.pool.give(slots[rows.in_tree[index] : old_leaf.end])
        self.tree.pool.give(slots[computed:])
        rows.in_tree[index] = len(slots)
        return leaf

    def _release(self, indices: Longs, leaves: list[Node]) -> None:
        rows = self.rows
        index, place = expand((rows.allocated - rows.in_tree)[indices])
        self.tree.pool.give(self.table.values[(rows.table + rows.in_tree)[indices][index] + place])
        computed = (rows.length - rows.unfed)[indices].tolist()
        for serial, leaf, num_computed in zip(rows.serial[indices].tolist(), leaves, computed, strict=True):
            self.tree.release(leaf, max(num_computed, self.samples.pop(serial).num_cached))
        self.matchers[rows.row[indices]] = None
        self._free_rows += rows.row[indices].tolist()
        self.rows = rows.select(np.delete(np.arange(len(rows)), indices))


def _capacity(length: int, prompt_length: int, max_length: int) -> int:
    """Entries for a run. Reserving all of a generous max_tokens would let few rows run."""
    return min(length + max(HEADROOM, length - prompt_length), max_length)
