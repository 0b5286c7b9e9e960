"""Room on the device for the spans of an FP8 cache that many tokens attend to."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from batchgen.engine.attention.heads import Heads, are_plain
from batchgen.engine.kernels.arguments import FP8, Copies
from batchgen.engine.staging import fill
from batchgen.engine.step import CopiedSpans, Copying, Item

BLOCK = 64
MIN_ITEMS, MIN_KEYS = 8, 512  # of a span that is worth copying; tuned on an H100
ROOM_BYTES = 128 << 20


def choose_copying(layers: Sequence[Heads], like: Tensor, kv_dtype: torch.dtype, item_tokens: int) -> Copying | None:
    """In 16 bits, the copy and its launches cost as much as the faster kernel gains."""
    heads, is_hopper = layers[0], like.is_cuda and torch.cuda.get_device_capability(like.device)[0] == 9
    if not (is_hopper and kv_dtype == FP8 and like.itemsize == 2 and are_plain(layers) and heads.dim in (64, 128)):
        return None
    return Copying(MIN_ITEMS * item_tokens, MIN_KEYS, ROOM_BYTES // heads.kv_size // BLOCK * BLOCK, BLOCK)


def empty_copies(copying: Copying, heads: Heads, items: Tensor) -> Copies:
    """items: the room for a step's other items."""
    size = copying.max_keys // copying.block, heads.kv_count, 2, copying.block, heads.dim
    ints = items.new_zeros
    return Copies(ints(copying.max_keys), ints(len(items), len(Item)), ints(2), items.new_empty(size, dtype=FP8))


def fill_copies(copies: Copies, spans: CopiedSpans) -> None:
    fill(copies.entries, spans.entries)
    fill(copies.items, spans.items)
    fill(copies.counts, np.array([len(spans.entries), len(spans.items)], np.int32))
