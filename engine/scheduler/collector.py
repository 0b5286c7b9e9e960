"""Reads a step's outcome into the rows, and ends those that are done."""

from collections.abc import Iterable

import numpy as np

from batchgen.engine.request import Counters, Finish, Sampling
from batchgen.engine.scheduler.guidance import Guidance
from batchgen.engine.scheduler.outbox import Outbox
from batchgen.engine.scheduler.planner import Planner
from batchgen.engine.scheduler.ragged import expand
from batchgen.engine.scheduler.rows import Guided, Sample, Ticket
from batchgen.engine.scheduler.running import Running
from batchgen.engine.step import NOT_FINITE, Limits, Longs, Outcome

REPORT_EVERY = 16  # outputs of a watched sample, or up to a sixteenth of them, since each report holds them all
PROMPT_LEAD = 4  # tokens before an output, by which lookup finds how answers begin
NOT_FINITE_ERROR = "the model's output was NaN or infinite; check its weights, or try --dtype bfloat16 or float32"

Endings = dict[int, Finish | str]  # by row: how it ends, or its error


class Collector:
    def __init__(
        self, limits: Limits, running: Running, planner: Planner, guidance: Guidance, outbox: Outbox, counters: Counters
    ) -> None:
        self._limits = limits
        self._running = running
        self._planner = planner
        self._guidance = guidance
        self._outbox = outbox
        self._counters = counters
        self.watched: dict[tuple[int, int], Sample] = {}
        self._notable = np.zeros(limits.vocab_size + 1, bool)  # by token: it means something to some row
        self._notable[NOT_FINITE] = True

    def expect(self, samplings: Iterable[Sampling]) -> None:
        tokens: set[int | None] = set()
        for stops, grammar in {(sampling.stop_token_ids, sampling.grammar) for sampling in samplings}:
            tokens |= {*stops, grammar.thinking_end if grammar else None}
        self._notable[[token for token in tokens if token is not None]] = True

    def collect(self, ticket: Ticket, outcome: Outcome) -> None:
        running, rows = self._running, self._running.rows
        found, at = rows.find(ticket.serial)  # the others ended or were preempted while the step ran
        _, first_draw, num_draws, match = (column[found] for column in ticket)
        hits = outcome.hits[first_draw].astype(np.int64)
        gained = np.minimum(np.minimum(hits + 1, num_draws), (rows.max_length - rows.length)[at])
        if self._limits.speculate:
            guessed = match >= 0
            self._planner.drafts.observe(match[guessed], num_draws[guessed] - 1, hits[guessed])
            rows.match[at] = outcome.matches[first_draw]
            self._counters.drafted_tokens += int((num_draws - 1)[guessed].sum())
            self._counters.accepted_tokens += int((gained - 1)[guessed].sum())

        index, place = expand(gained)
        draws, slots = first_draw[index] + place, running.table.values[(rows.table + rows.length)[at][index] + place]
        tokens = running.tokens.values[slots] = outcome.tokens[draws]
        if outcome.logprobs:
            running.records.store(slots, outcome.logprobs, draws)
        endings: Endings = {}
        if outcome.pooled is not None:
            # Rows only ever leave from the end between `extras` and here, by preemption.
            pooling = at[rows.pooling[at] > 0]
            self._add_pooled(pooling, outcome.pooled[: len(pooling)].copy(), endings)
        if rows.guided.any():
            self._guidance.advance(at, gained, tokens[gained.cumsum() - 1])
        for notable in np.flatnonzero(self._notable[tokens]).tolist():
            row = int(at[index[notable]])
            if row not in endings and (ending := self._ending_at(row, int(tokens[notable]))):
                endings[row], gained[index[notable]] = ending, place[notable] + 1

        self._count(at, gained)
        rows.length[at] += gained
        rows.pending[at] -= num_draws
        for row in at[rows.length[at] == rows.max_length[at]].tolist():
            endings.setdefault(row, Finish.LENGTH)
        if self.watched:
            outputs = (rows.length - rows.prompt_length)[at]
            every = np.maximum(REPORT_EVERY, (1 << np.frexp(outputs)[1]) // 32)
            due = (rows.watched[at] > 0) & (outputs % every < gained)
            reported = np.setdiff1d(at[due], list(endings))
            finishes = [Finish.RUNNING.value] * len(reported)
            self._outbox.add(running.samples_at(reported), finishes, running.outputs_of(reported))
        if endings:
            self._end(endings)

    def _add_pooled(self, at: Longs, sums: np.ndarray, endings: Endings) -> None:
        for row, vector, finite in zip(at.tolist(), sums, np.isfinite(sums).all(1), strict=True):
            sample = self._running.sample_at(row)
            sample.embedding = vector if sample.embedding is None else sample.embedding + vector
            if not finite:
                endings[row] = NOT_FINITE_ERROR

    def _ending_at(self, row: int, token: int) -> Finish | str | None:
        if token == NOT_FINITE:
            return NOT_FINITE_ERROR
        sample = self._running.sample_at(row)
        if error := self._guidance.notice(row, sample, token):
            return error
        return Finish.STOP if token in sample.sampling.stop_token_ids and not sample.is_given else None

    def _count(self, at: Longs, gained: Longs) -> None:
        """An output that the caller gave counts as prompt. Its first token was drawn without computing another."""
        rows = self._running.rows
        is_given = rows.given[at] > 0
        self._counters.output_tokens += int(gained[~is_given].sum())
        self._counters.computed_prompt_tokens += int(gained[is_given & (rows.length > rows.prompt_length)[at]].sum())

    def _end(self, endings: Endings) -> None:
        running, rows = self._running, self._running.rows
        at = np.array(list(endings))
        for row in at[(rows.watched[at] > 0) | (rows.max_length[at] == self._limits.max_held)].tolist():
            sample = running.sample_at(row)
            self.watched.pop((sample.request_id, sample.number), None)
            if endings[row] == Finish.LENGTH:
                endings[row] = Finish.STOP if sample.stopped else self._out_of_memory(sample) or Finish.LENGTH
        finishes = np.array([Finish.ERROR if isinstance(ending, str) else ending for ending in endings.values()], int)
        for row in at[finishes == Finish.ERROR].tolist():
            sample = running.sample_at(row)
            self._outbox.fail(sample.request_id, sample.number, str(endings[row]))

        done = at[finishes != Finish.ERROR]
        samples = running.samples_at(done)
        logprobs = list(map(running.logprobs_of, done.tolist())) if rows.logprobs[done].any() else ()
        self._outbox.add(samples, finishes[finishes != Finish.ERROR].tolist(), running.outputs_of(done), logprobs)
        if self._limits.speculate:
            self._planner.finished.append(running.outputs_of(done[rows.guided[done] == Guided.NO], PROMPT_LEAD)[0])
        can_stop = rows.can_stop[at] > 0
        stopped = finishes[can_stop] == Finish.STOP
        self._planner.forecast.observe((rows.length - rows.prompt_length)[at][can_stop], stopped)
        to_cache = [row for row, sample in zip(done.tolist(), samples, strict=True) if sample.sampling.cache_output]
        running.end(at, to_cache)

    def _out_of_memory(self, sample: Sample) -> str | None:
        """For a sample that reached its `max_length`: the error, if it was KV memory that set the limit."""
        sampling, limits = sample.sampling, self._limits
        if sample.is_given or sample.max_length >= min(sample.prompt_length + sampling.max_tokens, limits.max_context):
            return None
        return (
            f"the prompt's {sample.prompt_length} tokens and the output so far fill the KV memory of "
            f"{limits.num_slots} tokens; lower max_tokens, raise --kv-tokens or use a larger GPU"
        )
