"""The size of an attention item, for a model's head grouping and a device."""

import torch

from batchgen.engine.kernels.arguments import TileShape
from batchgen.engine.model.shape import Shape

CPU_TOKENS = 256


def gpu_tile(group: int, head_dim: int, dtype: torch.dtype, multiprocessors: int) -> TileShape:
    """Tuned on an H100. Most items are short, so many small programs at once beat a few large ones."""
    thin = max(16, 1 << (group - 1).bit_length())
    if dtype.itemsize > 2 or head_dim > 128:  # bounded by shared memory; float32 has no tensor cores to fill
        wide, thin_keys, wide_keys, stages, registers = (thin if dtype.itemsize > 2 else 64), 32, 32, 2, 255
    elif head_dim > 64:
        wide, thin_keys, wide_keys, stages, registers = 64, 64, 32, 3, 168
    else:
        wide, thin_keys, wide_keys, stages, registers = 64, 64, 64, 3, 128
    at_once = multiprocessors * (512 // registers)  # 65,536 registers, for programs of 128 threads
    return TileShape(thin, max(thin, wide), thin_keys, wide_keys, stages, registers, programs=8 * at_once)


def choose_tile(shape: Shape, device: torch.device, dtype: torch.dtype) -> tuple[TileShape, int]:
    """The tile, and how many items the work should come in for the device to share it out evenly."""
    group = shape.heads // shape.kv_heads
    if device.type == "cpu":
        return TileShape(0, CPU_TOKENS * group, 0, 0, 0, 0, 0), 1
    tile = gpu_tile(group, shape.head_dim, dtype, torch.cuda.get_device_properties(device).multi_processor_count)
    return tile, max(tile.programs // 2 // shape.kv_heads, 1)
