"""Runs plans on the device. Nothing here waits for the device, except `wait`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchgen.engine.attention.attention import Attention
from batchgen.engine.kernels.arguments import Batch
from batchgen.engine.model.model import Model
from batchgen.engine.request import EngineError, Logprobs
from batchgen.engine.runner.buffers import Buffers
from batchgen.engine.runner.drafter import Drafter
from batchgen.engine.runner.graphs import Graphs
from batchgen.engine.runner.lookup import Lookup
from batchgen.engine.runner.sampler import Sampler
from batchgen.engine.speculation.head import Head
from batchgen.engine.staging import fill
from batchgen.engine.step import FREE, MAX_DRAFTS, Draw, Extras, Ints, Limits, Outcome, Plan, Token

WRITES_AT_ONCE = 1 << 22  # bounds their memory on the device


@contextmanager
def device_errors(remedy: str = "lower --kv-tokens") -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        if isinstance(error, torch.OutOfMemoryError):
            advice = f"stop other programs on it, {remedy} or use a smaller model"
            raise EngineError(f"the GPU ran out of memory; {advice} ({cause})") from error
        raise EngineError(f"the device failed: {cause}") from error


class Runner:
    def __init__(self, model: Model, attention: Attention, limits: Limits, head: Head | None) -> None:
        self.model, self.attention, self.limits = model, attention, limits
        self.buffers = Buffers(model, limits)
        self._sampler = Sampler(model, self.buffers)
        self._lookup = Lookup(self.buffers, model.kernels) if limits.speculate else None
        self.drafter = Drafter(head, model, self.buffers, limits) if head else None
        if self.drafter:
            self.limits = replace(limits, draft_item_tokens=self.drafter.attention.tiling.item_tokens)
        self.forward_graphs, self.draw_graphs = Graphs(self.forward), Graphs(self.draw)
        self.profile: Any = None  # torch's, while a benchmark records

    @property
    def min_chunk(self) -> int | None:
        return self.attention.chunks.min_chunk

    def allocate_slots(self, num_slots: int) -> None:
        self.limits = replace(self.limits, num_slots=num_slots)
        self.buffers.allocate_slots(num_slots)
        self.attention.allocate_slots(num_slots)
        if self.drafter:
            self.drafter.allocate_slots(num_slots)

    def allocate_states(self, num_states: int) -> None:
        """A hybrid's rows each hold one. Prompts run depth first, so few snapshots are wanted at a time."""
        assert self.model.recurrence
        num_snapshots = max(num_states // 8, 2)
        self.limits = replace(self.limits, max_rows=num_states - num_snapshots, num_snapshots=num_snapshots)
        self.model.recurrence.allocate_states(num_states)

    def load_weights(self, files: list[Path]) -> None:
        self.model.load(files)
        self.limits = replace(self.limits, has_output_head=self.model.has_output_head)
        self.model.group.mirror("load_weights", files)

    def reset(self) -> None:
        self.model.group.mirror("reset")
        if self._lookup:
            self._lookup.corpus.clear()

    @device_errors()
    def launch_forward(self, plan: Plan) -> None:
        self.model.group.mirror("launch_forward", plan)
        buffers = self.buffers
        if len(plan.new_rows):
            buffers.states[buffers.send(plan.new_rows)] = buffers.send(plan.new_states[:, None].view(np.int32))
        for array, writes in ((buffers.table, plan.table_writes), (buffers.slot_tokens, plan.token_writes)):
            for first in range(0, writes.shape[1], WRITES_AT_ONCE):
                indices, values = buffers.send(writes[:, first : first + WRITES_AT_ONCE])
                array[indices] = values
        if self._lookup and len(plan.finished):
            self._lookup.corpus.add(buffers.send(plan.finished[-WRITES_AT_ONCE // 4 :]))
        if self.drafter and plan.drafting:
            self.drafter.launch(plan.drafting)
        size = self.forward_graphs.padded(len(plan.tokens))
        fill(buffers.tokens, plan.tokens, size)
        self.attention.begin_step(plan.items, plan.copied)
        if recurrence := self.model.recurrence:
            recurrence.begin_step(plan.segments)
        if len(plan.chunks) or (recurrence and recurrence.long):
            self.forward(size, plan.chunks.tolist())
        else:
            self.forward_graphs.run(size)
        if self.model.group.size == 1:  # a library would load at another time on each rank
            self.attention.chunks.notice(plan.tokens[:, Token.OFFSET])
            if recurrence:
                recurrence.notice(plan.segments)

    @device_errors()
    def launch_draws(self, draws: Ints, extras: Extras | None) -> "Launched":
        """Extras come in too many combinations for graphs, and launching them hides behind the forward half."""
        self.model.group.mirror("launch_draws", draws, extras)
        buffers, count = self.buffers, len(draws)
        further: dict[str, Tensor] = {}
        if count:
            size = count if extras else self.draw_graphs.padded(count)
            fill(buffers.draws, draws, size)
            if extras:
                further = self.draw(size, extras, guess=not draws[:, Draw.SURE].all())
            else:
                self.draw_graphs.run(size)
        return Launched(further | {"outcome": buffers.outcome[:count]})

    def forward(self, size: int, chunks: Sequence[Sequence[int]] = ()) -> None:
        buffers = self.buffers
        rows, offsets, starts, first_parts, num_parts, given = buffers.tokens[:size].T.contiguous()
        positions = buffers.states[:, 0].index_select(0, rows) + offsets
        slots = buffers.table.index_select(0, starts + positions)
        if self._lookup:
            given = torch.where(given == FREE, buffers.guesses[rows, (offsets - 1).clamp(0, MAX_DRAFTS)], given)
        ids = torch.where(offsets > 0, given, buffers.slot_tokens.index_select(0, slots))
        buffers.slot_tokens[slots] = ids  # penalties count the drafts before a draw
        batch = Batch(positions, slots, first_parts, num_parts, buffers.table, *self.attention.work, chunks)
        taps = self.drafter.head.taps if self.drafter else ()
        tapped = self.model.forward(ids, buffers.stream[:size], batch, self.attention, taps)
        if self.drafter:
            every = torch.arange(size, device=ids.device)
            self.drafter.follow(ids, starts, batch, tapped or [self.final_states(every)])

    def final_states(self, tokens: Tensor) -> Tensor:
        """[tokens, hidden] of these tokens of the latest forward half."""
        stream, attended = self.buffers.stream, self.attention.last_result
        return self.model.finish(stream.index_select(0, tokens), attended.index_select(0, tokens))

    def draw(self, size: int, extras: Extras | None = None, guess: bool = True) -> dict[str, Tensor]:
        """Sample every position, and keep a row's samples for as long as they equal its drafts.

        Returns what `extras` asks for, by its name in `Logprobs` or `Outcome`. Rows with a guide need no `guess`.
        """
        buffers = self.buffers
        tokens, rows, offsets, starts, num_drafts, sure = buffers.draws[:size].T.contiguous()
        states = buffers.states.index_select(0, rows)
        positions = states[:, 0] + offsets + 1
        final = self.final_states(tokens)
        sampled, *logprobs = self._sampler(final, states, positions, starts, extras)
        # Samples after a rejected draft land beyond the row's end, where the next ones overwrite them.
        buffers.slot_tokens[buffers.table.index_select(0, starts + positions)] = sampled.clamp(min=0)
        first_draws = torch.arange(size, device=rows.device) - offsets
        hits, lookup = num_drafts, self._lookup if guess else None
        if lookup:
            hits = torch.where(sure > 0, num_drafts, lookup.count_hits(sampled, first_draws, rows, num_drafts))
        lasts = (states[:, 0] + torch.minimum(hits, num_drafts) + 1) * (rows > 0)
        buffers.states[:, 0][rows] = lasts
        buffers.outcome[:size, 0], buffers.outcome[:size, 1] = sampled, hits
        if lookup:
            buffers.outcome[:size, 2] = lookup.guess(rows * (offsets + sure == 0), starts, lasts)
        further = dict(zip(Logprobs._fields, logprobs, strict=False))
        if extras and extras.pool_weights.any():
            weighted = final * buffers.send(extras.pool_weights)[:, None]
            sums = torch.zeros_like(weighted).index_add_(0, first_draws, weighted)
            further["pooled"] = sums.index_select(0, buffers.send(extras.pooled_draws))
        return further


class Launched:
    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._copies = {name: tensor.to("cpu", non_blocking=True, copy=True) for name, tensor in tensors.items()}
        self._done = torch.cuda.current_stream().record_event() if tensors["outcome"].is_cuda else None

    @device_errors()
    def wait(self) -> Outcome:
        if self._done:
            self._done.synchronize()
        arrays = {name: tensor.numpy() for name, tensor in self._copies.items()}
        tokens, hits, matches = arrays.pop("outcome").T
        pooled = arrays.pop("pooled", None)
        return Outcome(tokens, hits, matches, Logprobs(**arrays) if arrays else None, pooled)
