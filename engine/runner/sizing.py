"""Fits a runner to its device: step sizes, costs and KV memory."""

import psutil
import torch

from batchgen.engine.attention.attention import Attention
from batchgen.engine.model.decoder import Decoder
from batchgen.engine.request import EngineError
from batchgen.engine.step import Limits

GIB = 1 << 30
FULL_SIZES = (512, 640, 1024, 1280, 2048, 3072, 4096, 6144, 8192, 16384)  # where cuBLAS wastes least on an H100
CPU_KV_BYTES = 4 * GIB  # more buys a CPU nothing, and a scheduler's memory limit may be far below the machine's
MAX_SLOTS = 1 << 24  # the host keeps a few bytes for each


def choose_limits(decoder: Decoder, attention: Attention, speculate: bool) -> Limits:
    """All but `num_slots`, which depends on the memory that the rest leaves."""
    shape, like = decoder.shape, decoder.weights.norm
    max_context = len(decoder.rope)
    if like.is_cuda:
        max_tokens = 16384 if shape.hidden <= 2048 else 8192
        full_sizes = tuple(size for size in FULL_SIZES if size <= max_tokens)
        max_rows, table_size = 8192, 1 << 26
        # Rough figures for an H100. Only their ratios matter, and those differ little between GPUs.
        flops, bandwidth, layer_seconds = 600e12, 2.7e12, 30e-6
    else:
        full_sizes, max_rows, table_size = (512,), 256, 1 << 23
        flops, bandwidth, layer_seconds = 200e9, 20e9, 300e-6
    activations = shape.layers * (16 * shape.hidden + 2 * shape.inner) + 3 * shape.vocab
    token_seconds = 2 * shape.matrix_size / flops + activations * like.itemsize / bandwidth
    return Limits(
        num_slots=0,
        max_rows=max_rows,
        max_context=max_context,
        table_size=max(table_size, 4 * max_context),
        vocab_size=shape.vocab,
        full_sizes=full_sizes,
        item_tokens=attention.item_tokens,
        parallel_items=attention.parallel_items,
        max_parts=4 * full_sizes[-1],
        speculate=speculate,
        has_head=decoder.weights.has_head,
        step_cost=(shape.matrix_size * like.itemsize / bandwidth + shape.layers * layer_seconds) / token_seconds,
        read_cost=shape.kv_size * like.itemsize / bandwidth / token_seconds,
    )


def choose_num_slots(decoder: Decoder, step_bytes: int, asked: int | None) -> int:
    """step_bytes: the memory that the largest steps need while they run."""
    shape, like = decoder.shape, decoder.weights.norm
    slot_bytes = shape.kv_size * like.itemsize + 4
    if like.is_cuda:
        # A long chunk copies one layer's keys and values.
        copied = len(decoder.rope) * slot_bytes // shape.layers
        free = default = torch.cuda.mem_get_info()[0] - step_bytes - 2 * copied - GIB
    else:
        free = psutil.virtual_memory().available
        default = min(free // 2, CPU_KV_BYTES)
    if asked and asked * slot_bytes > free:
        raise EngineError(f"--kv-tokens {asked} does not fit: there is memory for {max(free // slot_bytes, 0)} tokens")
    if not asked and default < 256 * slot_bytes:
        raise EngineError("the model leaves no memory for its KV cache; free the device, or use a smaller model")
    return asked or min(default // slot_bytes, MAX_SLOTS)
