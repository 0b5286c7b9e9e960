"""Attention over work items, and the merge of a token's parts. `twins` states what each computes."""

import math

import triton
import triton.language as tl
from torch import Tensor

from batchgen.engine.kernels.arguments import Batch, TileShape
from batchgen.engine.step import OWN_PART, Item

ITEM_WIDTH = tl.constexpr(len(Item))
OWN = tl.constexpr(OWN_PART)


@triton.jit
def _accumulate(
    acc, peak, total, q, head_cache, table, start, end, limits, scale,
    MASKED: tl.constexpr, STRIDE: tl.constexpr, DIM: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Online softmax over positions start to end. If MASKED, each query sees only those below its limit."""
    dims = tl.arange(0, BLOCK_D)[None, :]
    for block in range(start, end, BLOCK_N):
        positions = block + tl.arange(0, BLOCK_N)
        # Reading the last slot again, in place of those past the end, keeps stale NaNs out without masking the loads.
        slots = tl.load(table + (tl.minimum(positions, end - 1) if MASKED else positions))
        keys = head_cache + slots.to(tl.int64)[:, None] * STRIDE + dims
        if DIM == BLOCK_D:
            k, v = tl.load(keys), tl.load(keys + DIM)
        else:
            k, v = tl.load(keys, dims < DIM, 0), tl.load(keys + DIM, dims < DIM, 0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if MASKED:
            scores = tl.where(positions[None, :] < limits[:, None], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None], input_precision="ieee")
        peak = new_peak
    return acc, peak, total


@triton.jit(do_not_specialize=["tile"])
def _attend(
    queries, cache, table, positions, first_parts, items, tile_bounds, tile, parts, log_sums, scale,
    Q_STRIDE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    first_work = tl.load(tile_bounds + tile) * KV_HEADS + tl.program_id(0)
    for work in range(first_work, tl.load(tile_bounds + tile + 1) * KV_HEADS, tl.num_programs(0)):
        item, kv_head = items + work // KV_HEADS * ITEM_WIDTH, work % KV_HEADS
        first_token, num_tokens, run = tl.load(item), tl.load(item + 1), table + tl.load(item + 2)
        start, end, part = tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)

        lanes, dims = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
        is_query = lanes < num_tokens * GROUP
        tokens = first_token + tl.minimum(lanes // GROUP, num_tokens - 1)  # [BLOCK_M]
        heads = kv_head * GROUP + lanes % GROUP
        q = tl.load(queries + (tokens * Q_STRIDE + heads * DIM)[:, None] + dims, is_query[:, None] & (dims < DIM), 0)
        end = tl.minimum(end, tl.load(positions + first_token + num_tokens - 1) + 1)
        limits = tl.minimum(end, tl.load(positions + tokens) + 1)

        acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
        peak = tl.full((BLOCK_M,), -float("inf"), tl.float32)
        total = tl.zeros((BLOCK_M,), tl.float32)
        head_cache = cache + kv_head * 2 * DIM
        if BLOCK_M > 64:  # narrower tiles wait on memory, and gain more from one long pipeline than from no mask
            seen_by_all = tl.minimum(end, tl.load(positions + first_token) + 1)
            middle = start + (seen_by_all - start) // BLOCK_N * BLOCK_N
            acc, peak, total = _accumulate(
                acc, peak, total, q, head_cache, run, start, middle, limits, scale,
                False, KV_HEADS * 2 * DIM, DIM, BLOCK_N, BLOCK_D,
            )  # fmt: skip
            start = middle
        acc, peak, total = _accumulate(
            acc, peak, total, q, head_cache, run, start, end, limits, scale,
            True, KV_HEADS * 2 * DIM, DIM, BLOCK_N, BLOCK_D,
        )  # fmt: skip

        at = tl.where(part == OWN, tokens, tl.load(first_parts + tokens) + part) * KV_HEADS * GROUP + heads
        tl.store(log_sums + at, peak + tl.log2(total), is_query)
        tl.store(parts + at[:, None] * DIM + dims, acc * (1 / total)[:, None], is_query[:, None] & (dims < DIM))


def attend(q: Tensor, cache: Tensor, batch: Batch, tile: int, shape: TileShape) -> None:
    _, kv_heads, _, dim = cache.shape
    _attend[(shape.programs,)](
        q, cache, batch.table, batch.positions, batch.first_parts, batch.items, batch.tile_bounds, tile,
        batch.parts, batch.log_sums, dim**-0.5 / math.log(2), q.stride(0), kv_heads, q.shape[1] // kv_heads, dim,
        shape.queries, shape.keys, max(triton.next_power_of_2(dim), 16), num_warps=shape.warps, num_stages=shape.stages,
    )  # fmt: skip


@triton.jit
def _merge(
    parts, log_sums, first_parts, num_parts,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    first, count = tl.load(first_parts + token), tl.load(num_parts + token)
    if count > 0:
        heads, dims = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None], tl.arange(0, BLOCK_D)[None, :]
        in_range = (heads < HEADS) & (dims < DIM)
        own = parts + (token * HEADS + heads) * DIM + dims
        acc = tl.load(own, in_range).to(tl.float32)
        peak = tl.load(log_sums + token * HEADS + heads, heads < HEADS, 0)
        total = tl.full(peak.shape, 1, tl.float32)
        for part in range(first, first + count):
            values = tl.load(parts + (part * HEADS + heads) * DIM + dims, in_range).to(tl.float32)
            log_sum = tl.load(log_sums + part * HEADS + heads, heads < HEADS, 0)
            new_peak = tl.maximum(peak, log_sum)
            decay, weight = tl.exp2(peak - new_peak), tl.exp2(log_sum - new_peak)
            acc, total, peak = acc * decay + values * weight, total * decay + weight, new_peak
        tl.store(own, acc / total, in_range)


def merge(batch: Batch) -> None:
    _, heads, dim = batch.parts.shape
    block_heads, block_dim = min(triton.next_power_of_2(heads), 16), triton.next_power_of_2(dim)
    _merge[len(batch.positions), triton.cdiv(heads, block_heads)](
        batch.parts, batch.log_sums, batch.first_parts, batch.num_parts, heads, dim, block_heads, block_dim,
        num_warps=max(block_heads * block_dim // 1024, 1),
    )  # fmt: skip
