"""The KV memory, and each layer's attention over it: the items, the long chunks, then the merge."""

from collections.abc import Sequence
from contextlib import nullcontext
from types import ModuleType

import torch
from torch import Tensor

from batchgen.engine.attention.chunks import ChunkAttention
from batchgen.engine.attention.copies import choose_copying, empty_copies, fill_copies
from batchgen.engine.attention.heads import Heads
from batchgen.engine.attention.tiles import choose_tiling
from batchgen.engine.attention.warps import WarpLaunch, suits_warps
from batchgen.engine.kernels.arguments import Batch, Parts
from batchgen.engine.staging import fill_counted
from batchgen.engine.step import CopiedSpans, Ints, Item


class Attention:
    def __init__(
        self, layers: Sequence[Heads], like: Tensor, kv_dtype: torch.dtype, kernels: ModuleType, num_parts: int
    ) -> None:
        """num_parts: the most that a step has, with its tokens' own."""
        self._layers, self._like, self._kv_dtype, self._kernels = layers, like, kv_dtype, kernels
        self.tiling = choose_tiling(layers, like)
        self.copying = choose_copying(layers, like, kv_dtype, self.tiling.item_tokens)
        self.chunks = ChunkAttention(layers, like)
        self.slot_bytes = sum(heads.kv_size for heads in layers) * kv_dtype.itemsize
        # The layers take turns in the same memory.
        values = like.new_zeros(num_parts * max(heads.count * heads.dim for heads in layers))
        log_sums = like.new_zeros(num_parts * max(heads.count for heads in layers), dtype=torch.float32)
        self._parts = [
            Parts(
                values[: num_parts * heads.count * heads.dim].view(num_parts, heads.count, heads.dim),
                log_sums[: num_parts * heads.count].view(num_parts, heads.count),
            )
            for heads in layers
        ]
        items = like.new_zeros(num_parts, len(Item), dtype=torch.int32)
        self.work = items, items.new_zeros(1)  # the step's `Batch.items` and `Batch.num_items`
        by_warps = suits_warps(layers, like, kv_dtype)
        self._warps = WarpLaunch(layers, kernels, items, self.tiling.parallel_items) if by_warps else None
        self._copies = empty_copies(self.copying, layers[0], items) if self.copying else None
        self.allocate_slots(0)

    @property
    def last_result(self) -> Tensor:
        """[at least the step's tokens, heads, dim]"""
        return self._parts[-1].values

    def allocate_slots(self, num_slots: int) -> None:
        self.caches: list[Tensor] = []  # by layer: [slots, kv heads, 2, dim]
        for heads in self._layers:
            size = num_slots + 1, heads.kv_count, 2, heads.dim
            own = heads.reads is None
            self.caches.append(
                self._like.new_empty(size, dtype=self._kv_dtype) if own else self.caches[heads.reads or 0]
            )

    def begin_step(self, items: Ints, copied: CopiedSpans | None = None) -> None:
        fill_counted(*self.work, self._warps.take(items) if self._warps else items)
        if self._copies and copied:
            fill_copies(self._copies, copied)

    def __call__(self, layer: int, q: Tensor, batch: Batch, sinks: Tensor | None = None) -> Tensor:
        """The step's keys and values are in the cache already. The next call overwrites the result.

        q: [tokens, heads, dim], contiguous within a token; sinks: [heads]; the result: as q, and contiguous.
        """
        cache, parts, tile = self.caches[layer], self._parts[layer], self.tiling.tiles[layer]
        arguments = q, cache, batch, parts, self._layers[layer]
        with self._warps.beside(*arguments) if self._warps else nullcontext():
            if self._copies:
                self._kernels.attend_to_copies(*arguments, tile, self._copies)
            self._kernels.attend(*arguments, tile)
        if batch.chunks:
            self.chunks(q, cache, batch, parts.values)
        self._kernels.merge(batch, parts, sinks)
        return parts.values[: len(q)]
