"""One layer's attention: the items, the long chunks, then the merge."""

from types import ModuleType

import torch
from torch import Tensor

from batchgen.engine.attention.chunks import ChunkAttention
from batchgen.engine.attention.tiles import choose_tile
from batchgen.engine.kernels.arguments import Batch
from batchgen.engine.model.shape import Shape


class Attention:
    def __init__(self, shape: Shape, device: torch.device, dtype: torch.dtype, kernels: ModuleType) -> None:
        self._kernels = kernels
        self._tile, self.parallel_items = choose_tile(shape, device, dtype)
        self.item_tokens = self._tile.wide // (shape.heads // shape.kv_heads)
        self.chunks = ChunkAttention(shape, device, dtype)

    def __call__(self, batch: Batch, chunks: list[list[int]], q: Tensor, cache: Tensor) -> None:
        """q: [tokens, heads, head_dim]. The result is the start of `batch.parts`."""
        self._kernels.attend(q, cache, batch, self._tile)
        if chunks:
            self.chunks(q, cache, batch, chunks)
        self._kernels.merge(batch)
