"""Runs plans on the device. Nothing here waits for the device, except `wait`."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchgen.engine.attention.attention import Attention
from batchgen.engine.attention.chunks import LONG_PROMPT
from batchgen.engine.kernels.arguments import Batch
from batchgen.engine.model.decoder import Decoder
from batchgen.engine.request import EngineError
from batchgen.engine.runner.graphs import Graphs
from batchgen.engine.step import MAX_DRAFTS, ROW_STATE, Draw, Ints, Item, Limits, Outcome, Plan, Token

LOGITS_AT_ONCE = 1 << 28  # bounds their memory, however many rows draw


class Runner:
    def __init__(self, decoder: Decoder, attention: Attention, limits: Limits) -> None:
        self.decoder, self.attention, self.limits = decoder, attention, limits
        shape, like = decoder.shape, decoder.weights.norm
        self.device = like.device
        ints = partial(torch.zeros, dtype=torch.int32, device=self.device)
        max_tokens = limits.full_sizes[-1]
        # Graphs hold addresses, so all that outlives one is allocated here.
        self.table = ints(limits.table_size)
        self.states = ints(limits.max_rows + 1, ROW_STATE.itemsize // 4)
        self.guesses = ints(limits.max_rows + 1, MAX_DRAFTS + 1)
        self.tokens = ints(max_tokens, len(Token))
        self.items = ints(max_tokens + limits.max_parts, len(Item))
        self.num_items = ints(1)
        self.draws = ints(max_tokens, len(Draw))
        self.outcome = ints(max_tokens, 3)
        self.stream = like.new_zeros(max_tokens, shape.hidden)
        self.parts = like.new_zeros(max_tokens + limits.max_parts, shape.heads, shape.head_dim)
        self.log_sums = like.new_zeros(self.parts.shape[:2], dtype=torch.float32)
        self.allocate_slots(limits.num_slots)
        self.forward_graphs, self.draw_graphs = Graphs(self.forward), Graphs(self.draw)
        self.profile: Any = None  # torch's, while a benchmark records

    def allocate_slots(self, num_slots: int) -> None:
        shape = self.decoder.shape
        self.cache = self.stream.new_empty(shape.layers, num_slots + 1, shape.kv_heads, 2, shape.head_dim)
        self.slot_tokens = self.table.new_zeros(num_slots + 1)

    @property
    def min_chunk(self) -> int | None:
        return self.attention.chunks.min_chunk

    def launch(self, plan: Plan) -> "Launched":
        try:
            self._launch(plan)
            return Launched(self.outcome[: len(plan.draws)])
        except RuntimeError as error:
            raise device_error(error) from error

    def _launch(self, plan: Plan) -> None:
        if len(plan.new_rows):
            self.states[self._send(plan.new_rows)] = self._send(plan.new_states[:, None].view(np.int32))
            if plan.new_states["last"].max() > LONG_PROMPT:
                self.attention.chunks.prepare()
        for array, writes in ((self.table, plan.table_writes), (self.slot_tokens, plan.token_writes)):
            if writes.size:
                indices, values = self._send(writes)
                array[indices] = values
        size = self.forward_graphs.padded(len(plan.tokens))
        self._fill(self.tokens, plan.tokens, size)
        self._fill(self.items, plan.items, len(plan.items))
        self.num_items.fill_(len(plan.items))
        if len(plan.chunks):
            self.forward(size, plan.chunks.tolist())
        else:
            self.forward_graphs.run(size)
        if len(plan.draws):
            size = self.draw_graphs.padded(len(plan.draws))
            self._fill(self.draws, plan.draws, size)
            self.draw_graphs.run(size)

    def forward(self, size: int, chunks: list[list[int]] | None = None) -> None:
        rows, offsets, starts, first_parts, num_parts = self.tokens[:size].T.contiguous()
        positions = self.states[:, 0].index_select(0, rows) + offsets
        slots = self.table.index_select(0, starts + positions)
        ids = self.slot_tokens.index_select(0, slots)
        if self.limits.speculate:
            ids = torch.where(offsets > 0, self.guesses[rows, (offsets - 1).clamp(min=0)], ids)
        batch = Batch(
            positions, slots, first_parts, num_parts, self.table, self.items, self.num_items, self.parts, self.log_sums
        )
        self.decoder.forward(ids, self.stream[:size], self.cache, batch, partial(self.attention, batch, chunks or []))

    def draw(self, size: int) -> None:
        """Sample every position, and keep a row's samples for as long as they equal its drafts."""
        decoder = self.decoder
        tokens, rows, offsets, starts, num_drafts = self.draws[:size].T.contiguous()
        states = self.states.index_select(0, rows)
        positions = states[:, 0] + offsets + 1
        final = decoder.finish(self.stream.index_select(0, tokens), self.parts.index_select(0, tokens))
        piece = max(LOGITS_AT_ONCE // decoder.shape.vocab // 256, 1) * 256
        sampled = torch.cat([
            decoder.kernels.sample(decoder.logits(some), *rest)
            for some, *rest in zip(final.split(piece), states.split(piece), positions.split(piece), strict=True)
        ])  # fmt: skip
        # Samples after a rejected draft land beyond the row's end, where the next ones overwrite them.
        self.slot_tokens[self.table.index_select(0, starts + positions)] = sampled.clamp(min=0)
        self.outcome[:size, 0] = sampled
        if not self.limits.speculate:
            self.states[:, 0][rows] = positions * (rows > 0)
            return
        ahead = torch.arange(MAX_DRAFTS + 1, device=self.device)
        first_draws = torch.arange(size, device=self.device) - offsets
        row_samples = sampled[(first_draws[:, None] + ahead).clamp(max=size - 1)]  # [draws, MAX_DRAFTS + 1]
        equal = (row_samples == self.guesses.index_select(0, rows)) & (ahead <= num_drafts[:, None])
        hits = torch.where(equal, MAX_DRAFTS + 1, ahead).amin(1).int()
        lasts = (states[:, 0] + torch.minimum(hits, num_drafts) + 1) * (rows > 0)
        self.states[:, 0][rows] = lasts
        self.outcome[:size, 1] = hits
        self.outcome[:size, 2] = decoder.kernels.look_up(
            rows * (offsets == 0), starts, lasts, self.table, self.slot_tokens, self.guesses
        )

    def _stage(self, array: Ints, length: int) -> Tensor:
        """A copy, padded with zeros, that the device can fetch without the host waiting."""
        staged = torch.empty(length, *array.shape[1:], dtype=torch.int32, pin_memory=self.device.type == "cuda")
        view = staged.numpy()
        view[: len(array)], view[len(array) :] = array, 0
        return staged

    def _send(self, array: Ints) -> Tensor:
        return self._stage(array, len(array)).to(self.device, non_blocking=True)

    def _fill(self, buffer: Tensor, array: Ints, length: int) -> None:
        buffer[:length].copy_(self._stage(array, length), non_blocking=True)


class Launched:
    def __init__(self, outcome: Tensor) -> None:
        self._outcome = outcome.to("cpu", non_blocking=True, copy=True)
        self._done = torch.cuda.current_stream().record_event() if outcome.is_cuda else None

    def wait(self) -> Outcome:
        try:
            if self._done:
                self._done.synchronize()
        except RuntimeError as error:
            raise device_error(error) from error
        return Outcome(*self._outcome.numpy().T)


def device_error(error: RuntimeError) -> EngineError:
    cause = str(error).partition("\n")[0]
    if isinstance(error, torch.OutOfMemoryError):
        return EngineError(f"the GPU ran out of memory; stop other programs on it, or lower --kv-tokens ({cause})")
    return EngineError(f"the device failed: {cause}")
