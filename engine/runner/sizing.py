"""Fits a runner to its device: step sizes, KV memory and recurrent states."""

import psutil
import torch

from batchgen.engine.attention.attention import Attention
from batchgen.engine.model.model import Model
from batchgen.engine.request import EngineError
from batchgen.engine.runner.runner import Runner
from batchgen.engine.speculation.head import Head
from batchgen.engine.step import Limits

GIB = 1 << 30
FULL_SIZES = (512, 640, 1024, 1280, 2048, 3072, 4096, 6144, 8192, 16384)  # where cuBLAS wastes least on an H100
CPU_KV_BYTES = 4 * GIB  # more buys a CPU nothing, and a scheduler's memory limit may be far below the machine's
STATE_SHARE = 0.6  # of a hybrid's memory; at 9B, a state is as large as the keys of 1,600 tokens
MIN_STATES = 3  # a row and two snapshots


def make_runner(model: Model, head: Head | None, kv_dtype: torch.dtype, speculate: bool) -> Runner:
    """It has no slots yet, since their number depends on the memory that the rest leaves."""
    like = model.embedding
    if like.is_cuda:
        max_tokens = 16384 if model.hidden <= 2048 else 8192
        full_sizes = tuple(size for size in FULL_SIZES if size <= max_tokens)
        max_rows, table_size = 8192, 1 << 26
    else:
        full_sizes, max_rows, table_size = (512,), 256, 1 << 23
    max_parts = 4 * full_sizes[-1]
    attention = Attention(model.heads, like, kv_dtype, model.kernels, full_sizes[-1] + max_parts)
    limits = Limits(
        num_slots=0,
        max_rows=max_rows,
        max_context=model.max_context,
        table_size=max(table_size, 16 * model.max_context),
        vocab_size=model.vocab,
        full_sizes=full_sizes,
        item_tokens=attention.tiling.item_tokens,
        parallel_items=attention.tiling.parallel_items,
        max_parts=max_parts,
        copying=attention.copying,
        speculate=speculate,
        has_output_head=model.has_output_head,
    )
    return Runner(model, attention, limits, head)


def divide_memory(runner: Runner, step_bytes: int, asked: int | None) -> tuple[int, int]:
    """The number of slots, and of recurrent states. step_bytes: what the largest steps need while they run."""
    model, limits = runner.model, runner.limits
    slot_bytes = runner.attention.slot_bytes + (runner.drafter.slot_bytes if runner.drafter else 0) + 4
    if model.embedding.is_cuda:
        # A long chunk copies one layer's keys and values.
        copied = limits.max_context * model.heads[0].kv_size * model.embedding.itemsize
        free = default = torch.cuda.mem_get_info()[0] - step_bytes - 2 * copied - GIB
    else:
        free = psutil.virtual_memory().available
        default = min(free // 2, CPU_KV_BYTES)
    num_states = 0
    if recurrence := model.recurrence:
        for_states = int(default * STATE_SHARE)
        if asked:
            for_states = min(int(asked * slot_bytes * STATE_SHARE / (1 - STATE_SHARE)), free - asked * slot_bytes)
        num_states = min(max(for_states // recurrence.state_bytes, MIN_STATES), limits.max_rows)
        free, default = (total - num_states * recurrence.state_bytes for total in (free, default))
    if asked and asked * slot_bytes > free:
        raise EngineError(f"--kv-tokens {asked} does not fit: there is memory for {max(free // slot_bytes, 0)} tokens")
    if not asked and default < 256 * slot_bytes:
        raise EngineError("the model leaves no memory for its KV cache; free the device, or use a smaller model")
    # Half of the table must hold all that rows can grow by, with their headroom.
    return min(asked or default // slot_bytes, limits.table_size // 8), num_states
