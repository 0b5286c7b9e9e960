"""Runs an EAGLE head beside the target.

The head's keys for the pair of a token and the target's state before it live in that token's slot, and so does the
target's state after it. Both then depend on nothing later, so the radix tree shares them like the target's own.
"""

from dataclasses import replace

import torch
from torch import Tensor

from batchgen.engine.attention.attention import Attention
from batchgen.engine.kernels.arguments import Batch
from batchgen.engine.model.decoder import finish_layer
from batchgen.engine.model.model import Model
from batchgen.engine.runner.buffers import Buffers
from batchgen.engine.runner.graphs import Graphs
from batchgen.engine.speculation.head import Head
from batchgen.engine.staging import fill
from batchgen.engine.step import Drafting, DraftRow, Limits, is_full_match


class Drafter:
    def __init__(self, head: Head, model: Model, buffers: Buffers, limits: Limits) -> None:
        self.head, self._model, self._buffers = head, model, buffers
        shape, ints, like = head.shape, buffers.table, buffers.stream
        num_parts = limits.max_rows + limits.max_parts
        self.attention = Attention(shape.attention_heads(0), like, like.dtype, model.kernels, num_parts)
        self._rows = ints.new_zeros(limits.max_rows, len(DraftRow))
        # What one pass hands to the next.
        self._turn, self._ids = ints.new_zeros(1), ints.new_zeros(limits.max_rows)
        self._states = like.new_zeros(limits.max_rows, shape.hidden)
        self.graphs = Graphs(self.draft)
        self.allocate_slots(limits.num_slots)

    @property
    def slot_bytes(self) -> int:
        return self.attention.slot_bytes + self._features[0].nbytes

    def allocate_slots(self, num_slots: int) -> None:
        self.attention.allocate_slots(num_slots)
        self.attention.caches[0].zero_()
        self._features = self._buffers.stream.new_zeros(num_slots + 1, self.head.shape.hidden)

    def follow(self, ids: Tensor, starts: Tensor, batch: Batch, tapped: list[Tensor]) -> None:
        """After the target's forward half: store its states, and the head's keys for the step's tokens.

        tapped: the inputs of the head's taps, or else the final states alone.
        """
        self._features[batch.slots] = self.head.features(self._model.kernels, tapped) if self.head.taps else tapped[0]
        self._enter(ids, self._state_before(starts, batch.positions), batch)

    def launch(self, drafting: Drafting) -> None:
        size = self.graphs.padded(len(drafting.rows))
        fill(self._rows, drafting.rows, size)
        self.attention.begin_step(drafting.items)
        self.rewind()
        for _ in range(drafting.passes):
            self.graphs.run(size)

    def rewind(self) -> None:
        self._turn.zero_()

    def draft(self, size: int) -> None:
        """One more draft for each row. A row that has all it needs repeats its last pass, and keeps nothing of it."""
        buffers, head, kernels, turn = self._buffers, self.head, self._model.kernels, self._turn
        rows, starts, first_parts, num_parts, counts = self._rows[:size].T.contiguous()
        states, live = buffers.states.index_select(0, rows), turn < counts
        positions = states[:, 0] + torch.minimum(turn, counts - 1).clamp(min=0)
        slots = buffers.table.index_select(0, starts + positions)
        ids = torch.where(turn == 0, buffers.slot_tokens.index_select(0, slots), self._ids[:size])
        state = torch.where(turn == 0, self._state_before(starts, positions), self._states[:size])
        batch = Batch(positions, slots, first_parts, num_parts, buffers.table, *self.attention.work)
        qkv, stream = self._enter(ids, state, replace(batch, slots=slots * live))
        finish_layer(kernels, head.layer, stream, self.attention(0, qkv[:, : head.shape.heads], batch), head.shape)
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
        head, kernels = self.head, self._model.kernels
        qkv, stream = head.enter(kernels, ids, state)
        kernels.rope_and_store(qkv, self.attention.caches[0], head.rope, head.layer.qk_norms, head.shape.eps, batch)
        return qkv, stream
