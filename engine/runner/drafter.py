"""Runs an EAGLE head beside the target.

The head's keys for the pair of a token and the target's state before it live in that token's slot, and so does the
target's state after it. Both then depend on nothing later, so the radix tree shares them like the target's own.
"""

from dataclasses import replace

import torch
from torch import Tensor

from batchgen.engine.attention.attention import Attention
from batchgen.engine.kernels.arguments import Batch
from batchgen.engine.model.decoder import Decoder, finish_layer
from batchgen.engine.runner.buffers import Buffers
from batchgen.engine.runner.graphs import Graphs
from batchgen.engine.speculation.head import Head
from batchgen.engine.step import Drafting, DraftRow, Limits, is_full_match


class Drafter:
    def __init__(self, head: Head, decoder: Decoder, buffers: Buffers, limits: Limits) -> None:
        self.head, self._decoder, self._buffers = head, decoder, buffers
        shape, ints, like = head.shape, buffers.table, buffers.stream
        self.attention = Attention(shape, like.device, like.dtype, decoder.kernels)
        self._rows = ints.new_zeros(limits.max_rows, len(DraftRow))
        self._items, self._num_items = torch.zeros_like(buffers.items), ints.new_zeros(1)
        self._parts = like.new_zeros(limits.max_rows + limits.max_parts, shape.heads, shape.head_dim)
        self._log_sums = buffers.log_sums.new_zeros(self._parts.shape[:2])
        # What one pass hands to the next.
        self._turn, self._ids = ints.new_zeros(1), ints.new_zeros(limits.max_rows)
        self._states = like.new_zeros(limits.max_rows, shape.hidden)
        self.graphs = Graphs(self.draft)
        self.allocate_slots(limits.num_slots)

    @property
    def slot_size(self) -> int:
        return self.head.shape.kv_size + self.head.shape.hidden

    def allocate_slots(self, num_slots: int) -> None:
        shape, like = self.head.shape, self._buffers.stream
        self._cache = like.new_zeros(num_slots + 1, shape.kv_heads, 2, shape.head_dim)
        self._features = like.new_zeros(num_slots + 1, shape.hidden)

    def follow(self, ids: Tensor, starts: Tensor, batch: Batch, tapped: list[Tensor]) -> None:
        """After the target's forward half: store its states, and the head's keys for the step's tokens."""
        buffers, kernels = self._buffers, self._decoder.kernels
        if self.head.taps:
            self._features[batch.slots] = self.head.features(kernels, tapped)
        else:
            self._features[batch.slots] = self._decoder.finish(
                buffers.stream[: len(ids)].clone(), batch.parts[: len(ids)]
            )
        self._enter(ids, self._state_before(starts, batch.positions), batch)

    def launch(self, drafting: Drafting) -> None:
        size = self.graphs.padded(len(drafting.rows))
        self._buffers.fill(self._rows, drafting.rows, size)
        self._buffers.fill(self._items, drafting.items, len(drafting.items))
        self._num_items.fill_(len(drafting.items))
        self.rewind()
        for _ in range(drafting.passes):
            self.graphs.run(size)

    def rewind(self) -> None:
        self._turn.zero_()

    def draft(self, size: int) -> None:
        """One more draft for each row. A row that has all it needs repeats its last pass, and keeps nothing of it."""
        buffers, head, kernels, turn = self._buffers, self.head, self._decoder.kernels, self._turn
        rows, starts, first_parts, num_parts, counts = self._rows[:size].T.contiguous()
        states, live = buffers.states.index_select(0, rows), turn < counts
        positions = states[:, 0] + torch.minimum(turn, counts - 1).clamp(min=0)
        slots = buffers.table.index_select(0, starts + positions)
        ids = torch.where(turn == 0, buffers.slot_tokens.index_select(0, slots), self._ids[:size])
        state = torch.where(turn == 0, self._state_before(starts, positions), self._states[:size])
        shared = buffers.table, self._items, self._num_items, self._parts, self._log_sums
        batch = Batch(positions, slots, first_parts, num_parts, *shared)
        qkv, stream = self._enter(ids, state, replace(batch, slots=slots * live))
        self.attention(batch, [], qkv[:, : head.shape.heads], self._cache)
        finish_layer(kernels, head.layer, stream, self._parts[:size], head.shape.eps)
        logits, self._states[:size] = head.leave(kernels, stream)
        # With the noise that the target will see, a draft is accepted as often as the two distributions allow.
        tokens = kernels.sample(logits, states, positions + 1, head.target_ids).clamp(min=0)
        self._ids[:size] = tokens
        keep = live & ~is_full_match(buffers.match_kinds.index_select(0, rows))
        buffers.guesses[rows * keep, turn] = tokens
        turn += 1

    def _state_before(self, starts: Tensor, positions: Tensor) -> Tensor:
        slots = self._buffers.table.index_select(0, starts + (positions - 1).clamp(min=0))
        return self._features.index_select(0, slots)

    def _enter(self, ids: Tensor, state: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        head, kernels = self.head, self._decoder.kernels
        qkv, stream = head.enter(kernels, ids, state)
        kernels.rope_and_store(qkv, self._cache, head.rope, head.layer.qk_norms, head.shape.eps, batch)
        return qkv, stream
