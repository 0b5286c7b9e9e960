"""Decides what a step computes."""

from dataclasses import replace

import numpy as np

from batchgen.engine.request import Counters
from batchgen.engine.scheduler.admission import Admission
from batchgen.engine.scheduler.forecast import Forecast
from batchgen.engine.scheduler.guidance import Guidance
from batchgen.engine.scheduler.items import Queries, plan_attention
from batchgen.engine.scheduler.pace import choose_step_size
from batchgen.engine.scheduler.queue import Queue
from batchgen.engine.scheduler.radix import Node
from batchgen.engine.scheduler.ragged import expand, pack, starts_of
from batchgen.engine.scheduler.rows import Guided, Ticket
from batchgen.engine.scheduler.running import Running
from batchgen.engine.scheduler.slots import NO_SLOTS
from batchgen.engine.scheduler.snapshots import Snapshots
from batchgen.engine.speculation.policy import DraftPolicy
from batchgen.engine.step import FREE, Drafting, Ints, Item, Limits, Longs, Plan, Segment, Token

NO_SEGMENTS = np.empty((0, len(Segment)), np.int32)


class Planner:
    def __init__(self, limits: Limits, running: Running, queue: Queue, guidance: Guidance, counters: Counters) -> None:
        self._limits = limits
        self._running = running
        self._tree = running.tree
        self._admission = Admission(running)
        self._queue = queue
        self._guidance = guidance
        self._counters = counters
        self._snapshots = Snapshots(limits) if limits.num_snapshots else None
        self.forecast = Forecast(limits.num_slots, limits.max_context)
        self.drafts = DraftPolicy(limits)
        self.finished: list[Ints] = []  # outputs that lookup has yet to be told of

    def plan(self, paced: bool, min_chunk: int | None) -> tuple[Plan, Ticket] | None:
        """`paced`: the queue holds all of the job's work, so a step's size can be chosen for it."""
        preemptions, sizes = self._counters.preemptions, self._limits.full_sizes
        decoded, passes = self._plan_decode()
        num_decoded = int(decoded.sum())
        size = choose_step_size(self._running.rows, self._queue, num_decoded, sizes) if paced else sizes[-1]
        fed = self._plan_prefill(size - num_decoded, sizes[-1] - num_decoded, self._counters.preemptions == preemptions)
        return (
            self._assemble(decoded, fed, self._plan_drafting(decoded, passes), min_chunk)
            if fed or num_decoded
            else None
        )

    def _plan_decode(self) -> tuple[Longs, int]:
        """How many tokens each row decodes, drafts included, and the draft head's passes.

        Gives the rows their slots, preempting some if it must.
        """
        while True:
            rows = self._running.rows
            longest = rows.length + rows.pending  # if every draft in flight is accepted
            num_tokens = ((rows.unfed == 0) & (longest < rows.max_length)).astype(np.int64)
            if np.maximum(longest + num_tokens - rows.allocated, 0).sum() <= self._tree.num_available:
                break
            self._running.preempt_newest(self._queue)
            self._counters.preemptions += 1
        room = max(min(self._limits.full_sizes[-1], self._tree.num_available) - int(num_tokens.sum()), 0)
        most, passes = rows.max_length - longest - 1, 0
        if len(at := np.flatnonzero((num_tokens > 0) & (rows.guided == Guided.AHEAD))):
            forced = np.minimum(self._guidance.count_ahead(at), most[at])
            # A little of the step is left for starting the rows that will fill the next one.
            forced = np.minimum(forced, np.maximum(room - room // 64 - starts_of(forced), 0))
            num_tokens[at] += forced
            room -= int(forced.sum())
        if self._limits.speculate:
            at = np.flatnonzero((num_tokens > 0) & (rows.guided == Guided.NO))
            private = rows.length - np.maximum(rows.shared, np.roll(rows.shared, -1))
            drafts, passes = self.drafts.choose(rows.match[at], private[at])
            drafts = np.minimum(drafts, most[at])
            while drafts.sum() > room:
                drafts = np.maximum(drafts - 1, 0)
            num_tokens[at] += drafts
            passes = min(passes, int(drafts.max(initial=0)))
        self._running.grow(np.maximum(longest + num_tokens - rows.allocated, 0))
        return num_tokens, passes

    def _plan_drafting(self, decoded: Longs, passes: int) -> Drafting | None:
        if not passes:
            return None
        at = np.flatnonzero((decoded > 1) & (self._running.rows.guided == Guided.NO))
        rows = self._running.rows.select(at)
        limits = replace(self._limits, item_tokens=self._limits.draft_item_tokens, copying=None)
        counts, first = np.minimum(decoded[at] - 1, passes), rows.length - 1 + (rows.pending > 0)
        queries = Queries(np.ones_like(at), rows.table, first, rows.length - 1 + rows.pending + counts, rows.shared)
        work = plan_attention(queries, limits, None)
        # The head pairs each token with the state before it, so it has no keys at position 0.
        work.items[:, Item.START] = np.maximum(work.items[:, Item.START], 1)
        first_parts = len(at) + starts_of(work.num_parts)
        return Drafting(pack(rows.row, rows.table, first_parts, work.num_parts, counts), work.items, passes)

    def _plan_prefill(self, budget: int, draws_left: int, admit: bool) -> dict[int, int]:
        """Fill the step with prompt tokens. Returns how many each row is fed, by its index.

        A row starts only when all before it have been fed in full. So any slot that it finds in the tree is written by
        this step at the latest, and at most the newest row is ever part fed.
        """
        running, rows, snapshots = self._running, self._running.rows, self._snapshots
        fed: dict[int, int] = {}
        fresh: Node | None = None  # the prompt whose last token is, so far, this step's last; a state is not shared
        if len(rows) and (unfed := int(rows.unfed[-1])):
            if not budget:
                return fed
            fed[len(rows) - 1] = min(unfed, budget)
            sample, own = running.sample_at(-1), int(rows.row[-1])
            leaf = sample.leaf
            if snapshots:
                snapshots.feed(len(rows) - 1, own, sample, leaf.end - unfed, min(unfed, budget), own)
            budget, draws_left, fresh = budget - unfed, draws_left - 1, None if snapshots else leaf
        if not admit or not self._queue:
            return fed
        self.forecast.begin_step(rows)
        # A given output is prompt that comes a step later. More than a step's worth would make all such rows crawl.
        owed = int(((rows.max_length - rows.allocated) * rows.given).sum())
        admission, first, index = self._admission, len(rows), len(rows)
        while self._queue and budget >= 0 and draws_left and owed < self._limits.full_sizes[-1]:
            sample = self._queue.peek()
            leaf = sample.leaf
            missing, taken = self._tree.cost_of(leaf)
            repeat_last = not missing and leaf is not fresh
            slots, age, steps = taken + repeat_last, leaf.end - sample.prompt_length, sample.max_length - leaf.end
            if not (
                (budget or leaf is fresh)
                and slots + index - first < self._tree.num_available
                and (not snapshots or snapshots.has_room)
                and (capacity := admission.capacity_for(sample))
                and self.forecast.reserve(slots, age, steps, sample.can_stop)
            ):
                break
            self._queue.pop(sample)
            owed += steps - 1 if sample.is_given else 0
            self._guidance.prepare(sample)
            sample.num_cached = leaf.end - missing
            start, state = snapshots.find(sample) if snapshots else (sample.num_cached - repeat_last, 0)
            unfed = leaf.end - start
            own, fed[index] = admission.start(sample, capacity, unfed, repeat_last), min(unfed, budget)
            if snapshots:
                snapshots.feed(index, own, sample, start, fed[index], state)
            index += 1
            budget, draws_left, fresh = budget - unfed, draws_left - 1, None if snapshots else leaf
        return fed

    def _assemble(
        self, decoded: Longs, fed: dict[int, int], drafting: Drafting | None, min_chunk: int | None
    ) -> tuple[Plan, Ticket]:
        running = self._running
        new_rows, new_states = self._admission.take_in()
        rows = running.rows
        num_draws = np.zeros(len(rows), np.int64)
        num_draws[: len(decoded)] = decoded
        match = np.where((num_draws > 0) & (rows.guided == Guided.NO), rows.match, -1)
        num_tokens = num_draws.copy()
        first_offset = np.minimum(1 - rows.unfed, 0)
        if fed:
            at, counts = np.array(list(fed)), np.array(list(fed.values()))
            num_tokens[at] = counts
            rows.unfed[at] -= counts
            num_draws[at] = rows.unfed[at] == 0
            self._counters.computed_prompt_tokens += int(counts.sum())

        at = np.flatnonzero(num_tokens)
        active = rows if len(at) == len(rows) else rows.select(at)
        last, offset, counts = active.length - 1, first_offset[at], num_tokens[at]
        first, end = last + offset + (active.pending > 0), last + offset + active.pending + counts
        work = plan_attention(Queries(counts, active.table, first, end, active.shared), self._limits, min_chunk)
        index, place = expand(counts)
        parts = work.num_parts[index]
        first_parts = len(index) + starts_of(parts)
        tokens = pack(active.row[index], offset[index] + place, active.table[index], first_parts, parts, FREE)
        if len(at := np.flatnonzero((num_draws > 1) & (rows.guided == Guided.AHEAD))):
            index, place = expand(num_draws[at] - 1)
            forced = self._guidance.take_ahead(at, num_draws[at] - 1)
            tokens[starts_of(num_tokens)[at][index] + place + 1, Token.GIVEN] = forced

        # A row draws from its last tokens. One that has none is a further sample of the prompt before it.
        index, place = expand(num_draws)
        token = (num_tokens.cumsum() - num_draws)[index] + place
        sure = rows.guided[index] != Guided.NO
        draws = pack(token, rows.row[index], place, rows.table[index], num_draws[index] - 1, sure)
        rows.pending += num_draws
        self._counters.steps += 1
        changes = new_rows, new_states, running.table.take_writes(), running.tokens.take_writes()
        at = np.flatnonzero(num_draws)
        ticket = Ticket(rows.serial[at], starts_of(num_draws[at]), num_draws[at], match[at])
        finished, self.finished = np.concatenate([NO_SLOTS, *self.finished]), []
        segments = self._snapshots.take_segments(rows, num_tokens) if self._snapshots else NO_SEGMENTS
        return Plan(*changes, tokens, work.items, work.copied, work.chunks, segments, draws, drafting, finished), ticket
