"""The size of an attention item, for a model's head grouping and a device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from batchgen.engine.attention.heads import Heads
from batchgen.engine.kernels.arguments import TileShape

CPU_TOKENS = 256


def gpu_tile(heads: Heads, itemsize: int, multiprocessors: int) -> TileShape:
    """Tuned on an H100. Most items are short, so many small programs at once beat a few large ones."""
    thin, warps = max(16, 1 << (heads.group - 1).bit_length()), 4
    if itemsize > 2 or heads.dim > 256:  # bounded by shared memory; float32 has no tensor cores to fill
        keys = 16 if heads.dim > 128 else 32
        wide, thin_keys, wide_keys, stages, registers = (thin if itemsize > 2 else 32), keys, keys, 2, 255
    elif heads.dim > 128:
        wide, thin_keys, wide_keys, stages, registers = 64, 32, 32, 2, 255
    elif heads.dim > 64:
        wide, thin_keys, wide_keys, stages, registers = 64, 64, 32, 3, 168
    else:
        wide, thin_keys, wide_keys, stages, registers = 64, 64, 64, 3, 128
    at_once = multiprocessors * (2048 // (registers * warps))  # 65,536 registers, and 32 threads to a warp
    return TileShape(thin, max(thin, wide), thin_keys, wide_keys, stages, registers, warps, programs=8 * at_once)


def choose_tiles(layers: Sequence[Heads], like: Tensor, kv_dtype: torch.dtype) -> tuple[list[TileShape], int, int]:
    """Each layer's tile, the most tokens in an item, and how many items let the device share the work out evenly."""
    if not like.is_cuda:
        return [TileShape(*[0] * 8)] * len(layers), CPU_TOKENS, 1
    multiprocessors = torch.cuda.get_device_properties(like.device).multi_processor_count
    tiles = [gpu_tile(heads, like.itemsize, multiprocessors) for heads in layers]
    pairs = list(zip(tiles, layers, strict=True))
    item_tokens = min(tile.wide // heads.group for tile, heads in pairs)
    return tiles, item_tokens, max(max(tile.programs // 2 // heads.kv_count, 1) for tile, heads in pairs)
