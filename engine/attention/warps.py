"""A second launch for an FP8 cache, which gives each of the decoding rows' items a single warp.

Such an item has so little to read that the usual four warps mostly wait for each other.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import ModuleType

import torch
from torch import Tensor

from batchgen.engine.attention.heads import Heads
from batchgen.engine.attention.tiles import warp_tile
from batchgen.engine.kernels.arguments import FP8, Batch, Parts
from batchgen.engine.staging import fill_counted
from batchgen.engine.step import Ints, Item


def suits_warps(layers: Sequence[Heads], like: Tensor, kv_dtype: torch.dtype) -> bool:
    fit = all(heads.dim <= 128 and heads.group <= warp_tile(1).wide for heads in layers)
    return like.is_cuda and like.itemsize == 2 and kv_dtype == FP8 and fit


class WarpLaunch:
    def __init__(self, layers: Sequence[Heads], kernels: ModuleType, items: Tensor, parallel_items: float) -> None:
        """items: the room for those of the usual launch, which runs `parallel_items` at once."""
        self._kernels, self._parallel_items = kernels, parallel_items
        self._tile = warp_tile(torch.cuda.get_device_properties(items.device).multi_processor_count)
        self._max_tokens = min(self._tile.wide // heads.group for heads in layers)
        self._items, self._count = torch.zeros_like(items), items.new_zeros(1)
        self._others = torch.cuda.Stream(priority=-1)

    def take(self, items: Ints) -> Ints:
        """Keep those of a step's items that suit it, and return the rest."""
        lengths, is_thin = items[:, Item.END] - items[:, Item.START], items[:, Item.NUM_TOKENS] <= self._max_tokens
        # One warp is slow alone, so it gets no item that would still run when the others have ended.
        taken = is_thin & (lengths <= lengths.sum(where=is_thin) / self._parallel_items)
        fill_counted(self._items, self._count, items[taken])
        return items[~taken]

    @contextmanager
    def beside(self, q: Tensor, cache: Tensor, batch: Batch, parts: Parts, heads: Heads) -> Iterator[None]:
        """Attend while the launches made inside run. Those compute, and this one waits on memory."""
        own = torch.cuda.current_stream()
        self._others.wait_stream(own)
        with torch.cuda.stream(self._others):
            yield
        self._kernels.attend(
            q, cache, replace(batch, items=self._items, num_items=self._count), parts, heads, self._tile
        )
        own.wait_stream(self._others)
