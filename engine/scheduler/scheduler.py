"""Decides what each step computes, and reads what it gave.

Python runs for each row that starts, ends or is preempted. Everything else is NumPy over columns.
"""

from typing import NamedTuple

import numpy as np

from batchgen.engine.request import Counters, Finish, Requests
from batchgen.engine.scheduler.forecast import Forecast
from batchgen.engine.scheduler.intake import Intake
from batchgen.engine.scheduler.items import Queries, plan_attention
from batchgen.engine.scheduler.outbox import Outbox
from batchgen.engine.scheduler.pace import choose_step_size
from batchgen.engine.scheduler.queue import Queue
from batchgen.engine.scheduler.radix import Node, RadixTree
from batchgen.engine.scheduler.ragged import Longs, expand, pack, starts_of
from batchgen.engine.scheduler.rows import Sample
from batchgen.engine.scheduler.running import Running
from batchgen.engine.speculation.policy import DraftPolicy
from batchgen.engine.step import NOT_FINITE, ROW_STATE, Limits, Outcome, Plan

REPORT_EVERY = 16  # outputs of a watched sample
NOT_FINITE_ERROR = "the model's logits were NaN or infinite; check its weights, or try --dtype bfloat16 or float32"


class Ticket(NamedTuple):
    """For each row that draws in a step, what is needed to read the outcome."""

    serial: Longs
    num_draws: Longs
    match: Longs  # as known when the step was planned, or -1 if lookup has not guessed for the row yet


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.counters = Counters()
        self.outbox = Outbox()
        self.tree = RadixTree(limits.num_slots)
        self.running = Running(self.tree, limits)
        self._intake = Intake(self.tree, limits, self.outbox)
        self._queue = Queue(self.tree)
        self._forecast = Forecast(limits.num_slots, limits.max_context)
        self._drafts = DraftPolicy(limits)
        self._watched: dict[tuple[int, int], Sample] = {}
        self._may_stop = np.zeros(limits.vocab_size + 1, bool)  # by token: it stops some row; the last is NOT_FINITE
        self._may_stop[NOT_FINITE] = True

    @property
    def busy(self) -> bool:
        return bool(self._intake or self._queue or len(self.running.rows))

    def submit(self, requests: Requests) -> None:
        self._intake.add(requests)
        stops = frozenset[int]().union(*{sampling.stop_token_ids for sampling in requests.sampling})
        self._may_stop[[token for token in stops if 0 <= token < self.limits.vocab_size]] = True

    def stop(self, request_id: int, number: int) -> None:
        if sample := self._watched.get((request_id, number)):
            sample.stopped = True
            rows = self.running.rows
            _, index = rows.find(np.array([sample.serial]))
            rows.max_length[index] = rows.length[index] + 1

    def plan(self, min_chunk: int | None) -> tuple[Plan, Ticket] | None:
        for samples in self._intake.take():
            self._queue.push(samples)
            self.counters.prompt_tokens += samples[0].prompt_length
            if samples[0].sampling.watched:
                self._watched.update(((sample.request_id, sample.number), sample) for sample in samples)
        preemptions = self.counters.preemptions
        decoded = self._plan_decode()
        fed = self._plan_prefill(int(decoded.sum()), admit=self.counters.preemptions == preemptions)
        return self._assemble(decoded, fed, min_chunk) if fed or decoded.any() else None

    def _plan_decode(self) -> Longs:
        """How many tokens each row decodes, drafts included. Gives them slots, preempting rows if it must."""
        while True:
            rows = self.running.rows
            longest = rows.length + rows.pending  # if every draft in flight is accepted
            num_tokens = ((rows.unfed == 0) & (longest < rows.max_length)).astype(np.int64)
            if np.maximum(longest + num_tokens - rows.allocated, 0).sum() <= self.tree.num_available:
                break
            self.running.preempt_newest(self._queue)
            self.counters.preemptions += 1
        if self.limits.speculate:
            at = np.flatnonzero(num_tokens)
            private = rows.length - np.maximum(rows.shared, np.roll(rows.shared, -1))
            drafts = np.minimum(self._drafts.choose(rows.match[at], private[at]), (rows.max_length - longest - 1)[at])
            room = min(self.limits.full_sizes[-1], self.tree.num_available) - len(at)
            while drafts.sum() > max(room, 0):
                drafts = np.maximum(drafts - 1, 0)
            num_tokens[at] += drafts
        self.running.grow(np.maximum(longest + num_tokens - rows.allocated, 0))
        return num_tokens

    def _plan_prefill(self, num_decoded: int, admit: bool) -> dict[int, int]:
        """Fill the step with prompt tokens. Returns how many each row is fed, by its index.

        A row starts only when all before it have been fed in full. So any slot that it finds in the tree is written by
        this step at the latest, and at most the newest row is ever part fed.
        """
        running, rows, sizes = self.running, self.running.rows, self.limits.full_sizes
        size = sizes[-1] if self._intake else choose_step_size(rows, self._queue, num_decoded, sizes)
        budget, draws_left = size - num_decoded, sizes[-1] - num_decoded
        fed: dict[int, int] = {}
        fresh: Node | None = None  # the prompt whose last token is, so far, this step's last
        if len(rows) and (unfed := int(rows.unfed[-1])):
            if not budget:
                return fed
            fed[len(rows) - 1] = min(unfed, budget)
            budget, draws_left, fresh = budget - unfed, draws_left - 1, running.samples[int(rows.serial[-1])].leaf
        if admit and self._queue:
            self._forecast.begin_step(rows)
        while admit and self._queue and budget >= 0 and draws_left:
            sample = self._queue.peek()
            leaf = sample.leaf
            missing, taken = self.tree.cost_of(leaf)
            repeat_last = not missing and leaf is not fresh
            slots = taken + repeat_last
            if not (
                (budget or leaf is fresh)
                and slots < self.tree.num_available
                and running.has_room(sample)
                and self._forecast.reserve(slots, leaf.end - sample.prompt_length, sample.max_length - leaf.end, sample.can_stop)
            ):
                break
            self._queue.pop(sample)
            unfed = running.start(sample, repeat_last).unfed
            fed[len(rows) + len(running.new_rows) - 1] = min(unfed, budget)
            budget, draws_left, fresh = budget - unfed, draws_left - 1, leaf
        return fed

    def _assemble(self, decoded: Longs, fed: dict[int, int], min_chunk: int | None) -> tuple[Plan, Ticket]:
        running = self.running
        new_rows = np.array([row.row for row in running.new_rows], np.int32)
        new_states = np.array(running.new_states, ROW_STATE)
        running.take_in()
        rows = running.rows
        num_draws = np.zeros(len(rows), np.int64)
        num_draws[: len(decoded)] = decoded
        match = np.where(num_draws > 0, rows.match, -1)
        num_tokens = num_draws.copy()
        first_offset = np.minimum(1 - rows.unfed, 0)
        if fed:
            at, counts = np.array(list(fed)), np.array(list(fed.values()))
            num_tokens[at] = counts
            rows.unfed[at] -= counts
            num_draws[at] = rows.unfed[at] == 0
            self.counters.computed_prompt_tokens += int(counts.sum())

        at = np.flatnonzero(num_tokens)
        active = rows if len(at) == len(rows) else rows.select(at)
        last, offset, counts = active.length - 1, first_offset[at], num_tokens[at]
        first, end = last + offset + (active.pending > 0), last + offset + active.pending + counts
        work = plan_attention(Queries(counts, active.table, first, end, active.shared), self.limits, min_chunk)
        index, place = expand(counts)
        parts = work.num_parts[index]
        tokens = pack(active.row[index], offset[index] + place, active.table[index], len(index) + starts_of(parts), parts)

        # A row draws from its last tokens. One that has none is a further sample of the prompt before it.
        index, place = expand(num_draws)
        token = (num_tokens.cumsum() - num_draws)[index] + place
        draws = pack(token, rows.row[index], place, rows.table[index], num_draws[index] - 1)
        rows.pending += num_draws
        self.counters.steps += 1
        writes = running.table.take_writes(), running.tokens.take_writes()
        plan = Plan(new_rows, new_states, *writes, tokens, work.items, work.chunks, draws)
        at = np.flatnonzero(num_draws)
        return plan, Ticket(rows.serial[at], num_draws[at], match[at])

    def collect(self, ticket: Ticket, outcome: Outcome) -> None:
        running, rows = self.running, self.running.rows
        found, at = rows.find(ticket.serial)  # the others ended or were preempted while the step ran
        first_draw, num_draws = starts_of(ticket.num_draws)[found], ticket.num_draws[found]
        hits = outcome.hits[first_draw].astype(np.int64)
        gained = np.minimum(np.minimum(hits + 1, num_draws), (rows.max_length - rows.length)[at])
        if self.limits.speculate:
            guessed = ticket.match[found] >= 0
            self._drafts.observe(ticket.match[found][guessed], num_draws[guessed] - 1, hits[guessed])
            rows.match[at] = outcome.matches[first_draw]
            self.counters.drafted_tokens += int(num_draws.sum()) - len(at)
            self.counters.accepted_tokens += int(gained.sum()) - len(at)

        index, place = expand(gained)
        tokens = outcome.tokens[first_draw[index] + place]
        running.tokens.values[running.table.values[(rows.table + rows.length)[at][index] + place]] = tokens
        finishes: dict[int, Finish] = {}
        for candidate in np.flatnonzero(self._may_stop[tokens]).tolist():
            row, token = int(at[index[candidate]]), int(tokens[candidate])
            stops = running.samples[int(rows.serial[row])].sampling.stop_token_ids
            if row not in finishes and (token == NOT_FINITE or token in stops):
                finishes[row] = Finish.ERROR if token == NOT_FINITE else Finish.STOP
                gained[index[candidate]] = place[candidate] + 1
        rows.length[at] += gained
        rows.pending[at] -= num_draws
        self.counters.output_tokens += int(gained.sum())
        for row in at[rows.length[at] == rows.max_length[at]].tolist():
            finishes.setdefault(row, Finish.LENGTH)

        if self._watched:
            due = (rows.watched[at] > 0) & ((rows.length - rows.prompt_length)[at] % REPORT_EVERY < gained)
            for row in at[due].tolist():
                if row not in finishes:
                    sample = running.samples[int(rows.serial[row])]
                    self.outbox.add(sample.request_id, sample.number, Finish.RUNNING, running.outputs_of(row))
        if finishes:
            self._finish(finishes)

    def _finish(self, finishes: dict[int, Finish]) -> None:
        running, rows = self.running, self.running.rows
        stopped = []
        for row, finish in finishes.items():
            sample = running.samples[int(rows.serial[row])]
            key = sample.request_id, sample.number
            self._watched.pop(key, None)
            if finish == Finish.LENGTH and sample.stopped:
                finish = Finish.STOP
            if finish == Finish.ERROR:
                self.outbox.fail(*key, NOT_FINITE_ERROR)
            elif finish == Finish.LENGTH and (error := self._intake.out_of_memory(sample)):
                self.outbox.fail(*key, error)
            else:
                self.outbox.add(*key, finish, running.outputs_of(row))
            stopped.append(finish == Finish.STOP)
        at = np.array(list(finishes))
        can_stop = rows.can_stop[at] > 0
        self._forecast.observe((rows.length - rows.prompt_length)[at][can_stop], np.array(stopped)[can_stop])
        running.end(at)
