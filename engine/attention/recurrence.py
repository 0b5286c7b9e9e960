"""The recurrent states of a hybrid's Gated DeltaNet layers, and each such layer's pass over a step's segments.

Prompts go through the chunked kernel of flash-linear-attention. That library cannot work in place in a pool, and
copying a state out and back would treble a decoded token's cost, so short segments go through a kernel of our own.
"""

from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchgen.engine.attention.background import BackgroundKernel, Kernel
from batchgen.engine.attention.heads import DeltaHeads
from batchgen.engine.kernels.arguments import Level
from batchgen.engine.staging import fill, send
from batchgen.engine.step import NUM_LEVELS, Ints, Segment

# In tokens: a long segment, those in a step that pay for running it without a graph, and in a job, for the import.
LONG, WORTH_A_STEP, WORTH_IMPORTING = 48, 1536, 2_000_000
MAX_SEGMENTS = 1 << 14  # more than the rows and the snapshots together


class Gathered(NamedTuple):
    """A level's long segments."""

    tokens: Tensor  # end to end
    bounds: Tensor  # [segments + 1] into those
    sources: Tensor
    targets: Tensor


class Recurrence:
    def __init__(self, heads: DeltaHeads, layers: int, like: Tensor, kernels: ModuleType) -> None:
        self._heads, self._layers, self._like, self._kernels = heads, layers, like, kernels
        self._segments = like.new_zeros(MAX_SEGMENTS, len(Segment), dtype=torch.int32)
        self._bounds = self._segments.new_zeros(NUM_LEVELS + 1)
        self.long: dict[int, Gathered] = {}  # the step's, by level; with any, it cannot run as a graph
        self.library = BackgroundKernel(self._load, like.device, WORTH_IMPORTING, like.itemsize == 2)
        self.allocate_states(0)
        self.state_bytes = self._states.nbytes + self._tails.nbytes

    def allocate_states(self, count: int) -> None:
        heads, size = self._heads, (self._layers, count + 1)
        self._states = self._like.new_zeros(*size, heads.value_count, heads.value_dim, heads.key_dim, dtype=torch.float)
        self._tails = self._like.new_zeros(*size, heads.taps - 1, sum(heads.widths))

    def begin_step(self, segments: Ints) -> None:
        fill(self._segments, segments)
        fill(self._bounds, segments[:, Segment.LEVEL].searchsorted(np.arange(NUM_LEVELS + 1)).astype(np.int32))
        long = _long(segments) if self.library.kernel else segments[:0]
        levels = long[:, Segment.LEVEL]
        self.long = {level: self._gather(long[levels == level]) for level in set(levels.tolist())}

    def notice(self, segments: Ints) -> None:
        self.library.notice(int(_long(segments)[:, Segment.NUM_TOKENS].sum()))

    def __call__(self, layer: int, x: Tensor, convolution: Tensor, log_kept: Tensor, written: Tensor) -> Tensor:
        """x: [tokens, queries, keys and values]; log_kept and written: [tokens, value heads].

        Returns what each token reads from its state, [tokens, value heads, value_dim].
        """
        heads, kernels, states = self._heads, self._kernels, self._states[layer]
        qkv, out = x.new_empty(x.shape), x.new_empty(len(x), heads.value_count, heads.value_dim)
        for number in range(NUM_LEVELS):
            level = Level(self._segments, self._bounds, number)
            kernels.convolve(x, convolution, self._tails[layer], qkv, level, heads)
            kernels.recur(qkv, log_kept, written, states, out, level, heads, LONG if self.long else 1 << 30)
            if (long := self.long.get(number)) and (chunked := self.library.kernel):
                inputs = (y.index_select(0, long.tokens) for y in (*qkv.split(heads.widths, 1), log_kept, written))
                out[long.tokens], states[long.targets] = chunked(*inputs, states[long.sources], long.bounds)
        return out

    def _gather(self, segments: Ints) -> Gathered:
        firsts, counts, sources, targets, _ = segments.T
        bounds = np.append(0, counts.cumsum())
        tokens = np.arange(bounds[-1]) + (firsts - bounds[:-1]).repeat(counts)
        return Gathered(*(send(x.astype(np.int32), self._like.device) for x in (tokens, bounds, sources, targets)))

    def _load(self) -> Kernel:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        heads = self._heads

        def chunked(*inputs: Tensor) -> tuple[Tensor, Tensor]:
            q, k, v, log_kept, written, states, bounds = inputs
            q, k = (x.view(1, len(x), -1, heads.key_dim) for x in (q, k))
            read, final = chunk_gated_delta_rule(
                q, k, v.view(1, len(v), -1, heads.value_dim), log_kept[None], written[None],
                initial_state=states, output_final_state=True, state_v_first=True, cu_seqlens=bounds,
                use_graph=True,  # so that it lists its chunks on the device, without waiting for it
            )  # fmt: skip
            return read[0], final

        long = self._gather(np.array([(first, 256, 0, 0, 0) for first in range(0, 4096, 256)], np.int32))
        qkv = [self._like.new_zeros(len(long.tokens), width) for width in heads.widths]
        rates = self._states.new_zeros(len(long.tokens), heads.value_count)
        chunked(*qkv, rates, rates, self._states[0, long.sources], long.bounds)  # its first call tunes it
        return chunked


def _long(segments: Ints) -> Ints:
    long = segments[segments[:, Segment.NUM_TOKENS] >= LONG]
    return long if long[:, Segment.NUM_TOKENS].sum() >= WORTH_A_STEP else long[:0]
