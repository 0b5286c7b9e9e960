"""The size of an attention item, for a model's head grouping and a device."""

from collections.abc import Sequence
from typing import NamedTuple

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


def large_tile(multiprocessors: int) -> TileShape:
    """A launch of its own for full items on Hopper. It converts FP8 values half as often, and loses on others."""
    return TileShape(128, 128, 128, 128, stages=3, registers=255, warps=8, programs=8 * multiprocessors)


class Tiling(NamedTuple):
    tiles: list[list[TileShape]]  # by layer: the large one if there is one, then the usual one
    item_tokens: int  # at most
    usual_tokens: int  # an item with more needs the large tile
    parallel_items: int  # how many let the device share the work out evenly


def choose_tiling(layers: Sequence[Heads], like: Tensor, kv_dtype: torch.dtype) -> Tiling:
    if not like.is_cuda:
        return Tiling([[]] * len(layers), CPU_TOKENS, CPU_TOKENS, 1)
    properties = torch.cuda.get_device_properties(like.device)
    usual = [(heads, gpu_tile(heads, like.itemsize, properties.multi_processor_count)) for heads in layers]
    tokens = min(tile.wide // heads.group for heads, tile in usual)
    parallel_items = max(max(tile.programs // 2 // heads.kv_count, 1) for heads, tile in usual)
    fits = properties.major == 9 and like.itemsize == 2 and all(heads.dim == 128 for heads in layers)
    if kv_dtype.itemsize == 1 and fits and tokens > 1:
        large = large_tile(properties.multi_processor_count)
        large_tokens = min(large.wide // heads.group for heads in layers)
        return Tiling([[large, tile] for _, tile in usual], large_tokens, tokens, parallel_items // 4)
    return Tiling([[tile] for _, tile in usual], tokens, tokens, parallel_items)
