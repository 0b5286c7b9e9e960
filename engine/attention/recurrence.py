"""The recurrent states of a hybrid's Gated DeltaNet layers, and each such layer's pass over a step's segments.

Long segments go through the chunked kernel of flash-linear-attention. It cannot work in place in a pool, and copying
a state out and back would treble a decoded token's cost, so short ones go through a kernel of our own.
"""

from collections.abc import Callable
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from batchgen.engine.attention.background import BackgroundKernel, Kernel
from batchgen.engine.attention.heads import DeltaHeads
from batchgen.engine.kernels.arguments import Level
from batchgen.engine.step import NUM_LEVELS, Ints, Segment

LONG_SEGMENT, WORTH_IMPORTING = 1024, 100_000  # in tokens
MAX_SEGMENTS = 1 << 14  # more than the rows and the snapshots together


class Recurrence:
    def __init__(self, heads: DeltaHeads, layers: int, like: Tensor, kernels: ModuleType) -> None:
        self._heads, self._layers, self._like, self._kernels = heads, layers, like, kernels
        self._segments = like.new_zeros(MAX_SEGMENTS, len(Segment), dtype=torch.int32)
        self._bounds = self._segments.new_zeros(NUM_LEVELS + 1)
        self.long_segments: list[list[int]] = []  # the step's; a step with any cannot run as a graph
        self.library = BackgroundKernel(self._load, like.device, WORTH_IMPORTING, like.itemsize == 2)
        self.allocate_states(0)
        self.state_bytes = self._states.nbytes + self._tails.nbytes

    def allocate_states(self, count: int) -> None:
        heads, size = self._heads, (self._layers, count + 1)
        self._states = self._like.new_zeros(*size, heads.value_count, heads.key_dim, heads.value_dim, dtype=torch.float)
        self._tails = self._like.new_zeros(*size, heads.taps - 1, sum(heads.widths))

    def begin_step(self, segments: Ints, fill: Callable[[Tensor, Ints, int], None]) -> None:
        bounds = segments[:, Segment.LEVEL].searchsorted(np.arange(NUM_LEVELS + 1)).astype(np.int32)
        fill(self._segments, segments, len(segments))
        fill(self._bounds, bounds, len(bounds))
        self.long_segments = self._long(segments).tolist() if self.library.kernel else []

    def notice(self, segments: Ints) -> None:
        self.library.notice(int(self._long(segments)[:, Segment.NUM_TOKENS].sum()))

    def __call__(self, layer: int, x: Tensor, convolution: Tensor, log_kept: Tensor, written: Tensor) -> Tensor:
        """x: [tokens, queries, keys and values]; log_kept and written: [tokens, value heads].

        Returns what each token reads from its state, [tokens, value heads, value_dim].
        """
        heads, kernels, states = self._heads, self._kernels, self._states[layer]
        qkv, out = x.new_empty(x.shape), x.new_empty(len(x), heads.value_count, heads.value_dim)
        limit = LONG_SEGMENT if self.long_segments else 1 << 30
        for number in range(NUM_LEVELS):
            level = Level(self._segments, self._bounds, number)
            kernels.convolve(x, convolution, self._tails[layer], qkv, level, heads)
            kernels.recur(qkv, log_kept, written, states, out, level, heads, limit)
            for first, count, source, target, own_level in self.long_segments:
                if own_level == number:
                    assert self.library.kernel
                    at = slice(first, first + count)
                    out[at], states[target] = self.library.kernel(qkv[at], log_kept[at], written[at], states[source])
        return out

    @staticmethod
    def _long(segments: Ints) -> Ints:
        return segments[segments[:, Segment.NUM_TOKENS] >= LONG_SEGMENT]

    def _load(self) -> Kernel:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        heads = self._heads

        def chunked(qkv: Tensor, log_kept: Tensor, written: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
            parts = zip(qkv[None].split(heads.widths, 2), (heads.key_dim, heads.key_dim, heads.value_dim), strict=True)
            q, k, v = (x.unflatten(2, (-1, dim)) for x, dim in parts)
            # Copies are aligned alike wherever the segment starts, so that Triton compiles once.
            rates = log_kept[None].clone(), written[None].clone()
            read, final = chunk_gated_delta_rule(q, k, v, *rates, initial_state=state[None], output_final_state=True)
            return read[0], final[0]

        rates = self._states.new_zeros(LONG_SEGMENT, heads.value_count)
        chunked(self._like.new_zeros(LONG_SEGMENT, sum(heads.widths)), rates, rates, self._states[0, 0])
        return chunked
