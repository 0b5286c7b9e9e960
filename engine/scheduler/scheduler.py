"""The host side of the engine in one piece.

Python runs for each row that starts, ends or is preempted. Everything else is NumPy over columns.
"""

import numpy as np

from batchgen.engine.constraints.grammars import Grammars
from batchgen.engine.request import Counters, Requests
from batchgen.engine.scheduler.collector import Collector
from batchgen.engine.scheduler.guidance import Guidance
from batchgen.engine.scheduler.intake import Intake
from batchgen.engine.scheduler.outbox import Outbox
from batchgen.engine.scheduler.planner import Planner
from batchgen.engine.scheduler.queue import Queue
from batchgen.engine.scheduler.radix import RadixTree
from batchgen.engine.scheduler.ragged import expand
from batchgen.engine.scheduler.rows import POOLINGS, Guided, Ticket
from batchgen.engine.scheduler.running import Running
from batchgen.engine.step import FREE, Extras, Limits, Outcome, Plan


class Scheduler:
    def __init__(self, limits: Limits, grammars: Grammars) -> None:
        self.limits = limits
        self.counters = Counters()
        self.more_to_come = False
        self.outbox = Outbox()
        self.tree = RadixTree(limits.num_slots)
        self.running = Running(self.tree, limits)
        self._intake = Intake(self.tree, limits, self.outbox, self.counters)
        self._queue = Queue(self.tree)
        self._guidance = Guidance(self.running, grammars)
        self.planner = Planner(limits, self.running, self._queue, self._guidance, self.counters)
        self._collector = Collector(limits, self.running, self.planner, self._guidance, self.outbox, self.counters)

    @property
    def busy(self) -> bool:
        return bool(self._intake or self._queue or len(self.running.rows))

    def submit(self, requests: Requests) -> None:
        self._intake.add(requests)
        self._collector.expect(requests.sampling)

    def stop(self, request_id: int, number: int) -> None:
        if sample := self._collector.watched.get((request_id, number)):
            sample.stopped = True
            rows = self.running.rows
            _, index = rows.find(np.array([sample.serial]))
            rows.max_length[index] = rows.length[index] + 1

    def plan(self, min_chunk: int | None) -> tuple[Plan, Ticket] | None:
        for samples in self._intake.take():
            self._queue.push(samples)
            if samples[0].sampling.watched:
                self._collector.watched.update(((sample.request_id, sample.number), sample) for sample in samples)
        return self.planner.plan(not self._intake and not self.more_to_come, min_chunk)

    def extras(self, ticket: Ticket) -> Extras | None:
        """What a step's draws need beyond plain sampling. Ask once the step before it has been collected."""
        rows = self.running.rows
        if not (rows.edits | rows.logprobs | (rows.guided >= Guided.MASKED)).any():
            return None
        found, at = rows.find(ticket.serial)
        first_draw, num_draws = ticket.first_draw[found], ticket.num_draws[found]
        index, place = expand(num_draws)
        draws, row = first_draw[index] + place, at[index]
        # Rows that have ended meanwhile are given a token, so that they alone never cause sampling.
        given, mask_of = np.zeros(ticket.num_draws.sum(), np.int32), np.full(ticket.num_draws.sum(), FREE, np.int32)
        given[draws] = FREE
        masks = self._guidance.steer(at, first_draw, num_draws, given, mask_of)
        weights = np.zeros(len(given), np.float32)
        if (pooling := rows.pooling[row]).any():
            count = (rows.max_length - rows.prompt_length)[row]
            rising = 2 * (rows.length[row] + place) / (count + 1)
            weights[draws] = np.where(pooling == POOLINGS.index("weightedmean"), rising, pooling > 0) / count
        logprobs = int(rows.logprobs[at].max(initial=0))
        edits, pooled = bool(rows.edits[at].any()), first_draw[rows.pooling[at] > 0].astype(np.int32)
        return Extras(given, mask_of, masks, edits, logprobs - 1 if logprobs else None, weights, pooled)

    def collect(self, ticket: Ticket, outcome: Outcome) -> None:
        self._collector.collect(ticket, outcome)
