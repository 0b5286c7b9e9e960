"""The sizes of attention item, for a model's head grouping and a device."""

from dataclasses import replace

import torch

from batchgen.engine.kernels.arguments import TileShape
from batchgen.engine.model.shape import Shape
from batchgen.engine.step import Tile

# Thin for one row's decode or drafts, middle for a few rows under one node, wide for prefill and large groups.
# Each comes with the number of its programs that one multiprocessor runs at once. Tuned on an H100.
SHAPES = (
    (TileShape(queries=16, keys=64, warps=4, stages=3, programs=0), 4),
    (TileShape(queries=64, keys=64, warps=4, stages=3, programs=0), 2),
    (TileShape(queries=128, keys=128, warps=8, stages=3, programs=0), 1),
)
WAVES = 4  # programs are launched for this many times what runs at once, so that the hardware evens out their loads
CPU_TOKENS = 256


def choose_tiles(shape: Shape, device: torch.device, dtype: torch.dtype) -> list[tuple[Tile, TileShape]]:
    group = shape.heads // shape.kv_heads
    if device.type == "cpu":
        return [(Tile(CPU_TOKENS, parallel=1), TileShape(CPU_TOKENS * group, 0, 0, 0, 0))]
    properties = torch.cuda.get_device_properties(device)
    row_bytes = (1 << (shape.head_dim - 1).bit_length()) * dtype.itemsize
    tiles = []
    # float32 has no tensor cores to fill, and its wide tiles take minutes to compile.
    for tile, resident in SHAPES if dtype.itemsize == 2 else SHAPES[:1]:
        tile = replace(tile, queries=max(tile.queries, 1 << (group - 1).bit_length()))
        while (tile.queries + 2 * tile.keys * tile.stages) * row_bytes > properties.shared_memory_per_block_optin:
            tile = replace(tile, keys=tile.keys // 2)
        at_once = resident * properties.multi_processor_count
        parallel = max(2 * at_once // shape.kv_heads, 1)
        tiles.append((Tile(tile.queries // group, parallel), replace(tile, programs=WAVES * at_once)))
    return tiles
