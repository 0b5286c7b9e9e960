"""The size of an attention item, for a model's head grouping and a device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from batchgen.engine.attention.heads import Heads
from batchgen.engine.kernels.arguments import TileShape

CPU_TOKENS = 256
_ROUNDS = 8  # a launch has this many times the programs that run at once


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
    programs = _programs(multiprocessors, registers, warps)
    return TileShape(thin, max(thin, wide), thin_keys, wide_keys, stages, registers, warps, programs)


def warp_tile(multiprocessors: int) -> TileShape:
    return TileShape(16, 16, 16, 16, stages=3, registers=168, warps=1, programs=_programs(multiprocessors, 168, 1))


class Tiling(NamedTuple):
    tiles: list[TileShape]  # by layer
    item_tokens: int  # at most
    parallel_items: float  # how many the device runs at once


def choose_tiling(layers: Sequence[Heads], like: Tensor) -> Tiling:
    if not like.is_cuda:
        return Tiling([gpu_tile(heads, like.itemsize, 1) for heads in layers], CPU_TOKENS, 1)  # the twins ignore them
    multiprocessors = torch.cuda.get_device_properties(like.device).multi_processor_count
    tiles = [gpu_tile(heads, like.itemsize, multiprocessors) for heads in layers]
    pairs = list(zip(layers, tiles, strict=True))
    tokens = min(tile.wide // heads.group for heads, tile in pairs)
    return Tiling(tiles, tokens, max(tile.programs / _ROUNDS / heads.kv_count for heads, tile in pairs))


def _programs(multiprocessors: int, registers: int, warps: int) -> int:
    return _ROUNDS * multiprocessors * (2048 // (registers * warps))  # 65,536 registers, and 32 threads to a warp
