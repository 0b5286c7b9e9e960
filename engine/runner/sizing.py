"""Fits a runner to its device: step sizes and KV memory."""

import psutil
import torch

from batchgen.engine.attention.attention import Attention
from batchgen.engine.model.decoder import Decoder
from batchgen.engine.request import EngineError
from batchgen.engine.runner.runner import Runner
from batchgen.engine.step import Limits

GIB = 1 << 30
FULL_SIZES = (512, 640, 1024, 1280, 2048, 3072, 4096, 6144, 8192, 16384)  # where cuBLAS wastes least on an H100
CPU_KV_BYTES = 4 * GIB  # more buys a CPU nothing, and a scheduler's memory limit may be far below the machine's


def choose_limits(decoder: Decoder, attention: Attention, speculate: bool) -> Limits:
    """All but `num_slots`, which depends on the memory that the rest leaves, and the costs."""
    shape, like = decoder.shape, decoder.weights.norm
    max_context = len(decoder.rope)
    if like.is_cuda:
        max_tokens = 16384 if shape.hidden <= 2048 else 8192
        full_sizes = tuple(size for size in FULL_SIZES if size <= max_tokens)
        max_rows, table_size = 8192, 1 << 26
    else:
        full_sizes, max_rows, table_size = (512,), 256, 1 << 23
    return Limits(
        num_slots=0,
        max_rows=max_rows,
        max_context=max_context,
        table_size=max(table_size, 16 * max_context),
        vocab_size=shape.vocab,
        full_sizes=full_sizes,
        item_tokens=attention.item_tokens,
        parallel_items=attention.parallel_items,
        max_parts=4 * full_sizes[-1],
        speculate=speculate,
        has_output_head=decoder.weights.has_head,
    )


def choose_num_slots(runner: Runner, step_bytes: int, asked: int | None) -> int:
    """step_bytes: the memory that the largest steps need while they run."""
    shape, like = runner.decoder.shape, runner.decoder.weights.norm
    slot_bytes = (shape.kv_size + (runner.drafter.slot_size if runner.drafter else 0)) * like.itemsize + 4
    if like.is_cuda:
        # A long chunk copies one layer's keys and values.
        copied = runner.limits.max_context * slot_bytes // shape.layers
        free = default = torch.cuda.mem_get_info()[0] - step_bytes - 2 * copied - GIB
    else:
        free = psutil.virtual_memory().available
        default = min(free // 2, CPU_KV_BYTES)
    if asked and asked * slot_bytes > free:
        raise EngineError(f"--kv-tokens {asked} does not fit: there is memory for {max(free // slot_bytes, 0)} tokens")
    if not asked and default < 256 * slot_bytes:
        raise EngineError("the model leaves no memory for its KV cache; free the device, or use a smaller model")
    # Half of the table must hold all that rows can grow by, with their headroom.
    return min(asked or default // slot_bytes, runner.limits.table_size // 8)
