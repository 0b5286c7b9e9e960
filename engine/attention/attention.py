"""One layer's attention: every tile's items, then the merge."""

from types import ModuleType

import torch
from torch import Tensor

from batchgen.engine.attention.chunks import ChunkAttention
from batchgen.engine.attention.tiles import choose_tiles
from batchgen.engine.kernels.arguments import Batch
from batchgen.engine.model.shape import Shape


class Attention:
    def __init__(self, shape: Shape, device: torch.device, dtype: torch.dtype, kernels: ModuleType) -> None:
        self._kernels = kernels
        self.tiles, self._shapes = zip(*choose_tiles(shape, device, dtype), strict=True)
        self.chunks = ChunkAttention(shape, device, dtype)
        # A tile often has too few items to fill the device, so the tiles run side by side.
        self._streams = [torch.cuda.Stream(device) for _ in self.tiles[1:]]

    def __call__(self, batch: Batch, chunks: list[list[int]], q: Tensor, cache: Tensor) -> None:
        """q: [tokens, heads, head_dim]. The result is the start of `batch.parts`."""
        # A tile is used only by spans too long for the one before.
        streams = [stream for stream, tile in zip(self._streams, self.tiles, strict=False) if len(q) > tile.tokens]
        for index, stream in reversed(list(enumerate(streams, 1))):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self._kernels.attend(q, cache, batch, index, self._shapes[index])
        self._kernels.attend(q, cache, batch, 0, self._shapes[0])
        if chunks:
            self.chunks(q, cache, batch, chunks)
        for stream in streams:
            torch.cuda.current_stream().wait_stream(stream)
        self._kernels.merge(batch)
