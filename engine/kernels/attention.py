"""Attention over work items, and the merge of a token's parts. `twins` states what each computes."""

import math

import triton
import triton.language as tl
from torch import Tensor

from batchgen.engine.attention.heads import Heads
from batchgen.engine.kernels.arguments import Batch, Parts, TileShape
from batchgen.engine.kernels.fp8 import LARGEST
from batchgen.engine.step import OWN_PART, Item

ITEM_WIDTH = tl.constexpr(len(Item))
FIRST_TOKEN, NUM_TOKENS, TABLE, START, END, PART = (tl.constexpr(int(column)) for column in Item)
OWN = tl.constexpr(OWN_PART)
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def load_item(items, index):
    item = items + index * ITEM_WIDTH
    tokens = tl.load(item + FIRST_TOKEN), tl.load(item + NUM_TOKENS)
    return tokens[0], tokens[1], tl.load(item + TABLE), tl.load(item + START), tl.load(item + END), tl.load(item + PART)


@triton.jit
def rounded_queries(q):
    """[queries, dim] in FP8, and each one's scale."""
    scales = tl.maximum(tl.max(tl.abs(q), 1).to(tl.float32), 1e-12) / LARGEST
    return (q / scales[:, None]).to(tl.float8e4nv), scales


@triton.jit
def softmax_step(scores, scale, peak, total, LIFT: tl.constexpr):
    """A block's weights, up to 2 ** LIFT; the factor for what was summed before; and the new peak and total."""
    top = tl.max(scores, 1) * scale
    new_peak = tl.maximum(peak, top - LIFT if LIFT else top)
    weights = tl.exp2(scores * scale[:, None] - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    return weights, decay, new_peak, total * decay + tl.sum(weights, 1)


@triton.jit
def _low_bytes(pairs):
    return pairs.to(tl.int8).to(tl.float8e4nv, bitcast=True).to(tl.float16)


@triton.jit
def _attend_tile(
    queries, head_cache, run, positions, first_parts, parts, log_sums, scale,
    first_token, num_tokens, start, end, part, kv_head,
    Q_STRIDE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    WINDOW: tl.constexpr, CAP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    lanes, dims = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    is_query = lanes < num_tokens * GROUP
    tokens = first_token + tl.minimum(lanes // GROUP, num_tokens - 1)  # [BLOCK_M]
    heads = kv_head * GROUP + lanes % GROUP
    q = tl.load(queries + (tokens * Q_STRIDE + heads * DIM)[:, None] + dims, is_query[:, None] & (dims < DIM), 0)
    IN_FP8: tl.constexpr = head_cache.dtype.element_ty.primitive_bitwidth == 8
    q_scale = tl.full((BLOCK_M,), 1, tl.float32)
    if IN_FP8:
        q, q_scale = rounded_queries(q)
        if BLOCK_M < 64:  # Hopper multiplies in FP8 only from 64 rows up
            q = q.to(tl.float16)
    scale = scale * (tl.full((BLOCK_M,), 1, tl.float32) if CAP > 0 else q_scale)
    if WINDOW > 0:
        earliest = tl.load(positions + tokens) - WINDOW + 1
        start = tl.minimum(tl.maximum(start, tl.min(earliest)), end - 1)
    # Short items spend their time on loads that wait for each other, so all that can go out at once do.
    keys = tl.arange(0, BLOCK_N)
    first_slot, slots = tl.load(run + start), tl.load(run + tl.minimum(start + keys, end - 1))
    out = tl.where(part == OWN, tokens, tl.load(first_parts + tokens) + part) * KV_HEADS * GROUP + heads
    end = tl.minimum(end, tl.load(positions + first_token + num_tokens - 1) + 1)
    limits = tl.minimum(end, tl.load(positions + tokens) + 1)

    # Values must be transposed, which the card does only for 16 bits. So those in FP8 are read two at a time, and the
    # even and the odd dimensions are summed apart.
    IN_PAIRS: tl.constexpr = IN_FP8 and BLOCK_M < 64 and DIM == BLOCK_D and DIM >= 32
    acc = tl.zeros((BLOCK_M, BLOCK_D // 2 if IN_PAIRS else BLOCK_D), tl.float32)
    odd = acc
    peak = tl.full((BLOCK_M,), -1e30, tl.float32)  # finite, as a window may hide a whole block from a token
    total = tl.zeros((BLOCK_M,), tl.float32)
    # Reading a live slot again, in place of those past the end, keeps stale NaNs out without masking the loads.
    # Slots are fetched a turn early, since Triton would otherwise spend half of its pipeline's depth on them.
    slots = tl.where(start + keys < end, slots, first_slot)
    for block in tl.range(start, end, BLOCK_N, num_stages=STAGES):
        at = head_cache + slots.to(tl.int64)[:, None] * (KV_HEADS * 2 * DIM)
        slots = tl.load(run + tl.minimum(block + BLOCK_N + keys, end - 1))
        if IN_PAIRS:
            pairs = (at + DIM).to(tl.pointer_type(tl.int16)) + tl.arange(0, DIM // 2)[None, :]
            k, v = tl.load(at + dims), tl.load(pairs)
        elif DIM == BLOCK_D:
            k, v = tl.load(at + dims), tl.load(at + dims + DIM)
        else:
            k, v = tl.load(at + dims, dims < DIM, 0.0), tl.load(at + dims + DIM, dims < DIM, 0.0)
        scores = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee")
        if CAP > 0:
            scores = CAP - 2 * CAP / (1 + tl.exp(scores * (2 / CAP * q_scale)[:, None]))
        if WINDOW > 0:
            scores = tl.where(keys[None, :] >= (earliest - block)[:, None], scores, -float("inf"))
        scores = tl.where(keys[None, :] < (limits - block)[:, None], scores, -float("inf"))
        weights, decay, peak, total = softmax_step(scores, scale, peak, total, 0)
        weights = weights.to(tl.float16 if IN_FP8 else q.dtype)
        if IN_PAIRS:
            acc = tl.dot(weights, _low_bytes(v), acc * decay[:, None])
            odd = tl.dot(weights, _low_bytes(v >> 8), odd * decay[:, None])
        else:
            acc = tl.dot(weights, v.to(weights.dtype), acc * decay[:, None], input_precision="ieee")

    if IN_PAIRS:
        acc = tl.interleave(acc, odd)
    tl.store(log_sums + out, peak + tl.log2(total), is_query)
    share = tl.where(total == 0, 0, 1 / total)
    tl.store(parts + out[:, None] * DIM + dims, acc * share[:, None], is_query[:, None] & (dims < DIM))


@triton.jit
def _attend(
    queries, cache, table, positions, first_parts, items, num_items, parts, log_sums, scale,
    Q_STRIDE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    THIN: tl.constexpr, WIDE: tl.constexpr, THIN_N: tl.constexpr, WIDE_N: tl.constexpr, BLOCK_D: tl.constexpr,
    STAGES: tl.constexpr, WINDOW: tl.constexpr, CAP: tl.constexpr,
):  # fmt: skip
    # One launch serves both tiles, so that items which wait on memory run beside those which compute.
    for work in range(tl.program_id(0), tl.load(num_items) * KV_HEADS, tl.num_programs(0)):
        first_token, num_tokens, first_entry, start, end, part = load_item(items, work // KV_HEADS)
        run, kv_head = table + first_entry, work % KV_HEADS
        if THIN == WIDE or num_tokens * GROUP <= THIN:
            _attend_tile(
                queries, cache + kv_head * 2 * DIM, run, positions, first_parts, parts, log_sums, scale,
                first_token, num_tokens, start, end, part, kv_head,
                Q_STRIDE, KV_HEADS, GROUP, DIM, WINDOW, CAP, THIN, THIN_N, BLOCK_D, STAGES,
            )  # fmt: skip
        else:
            _attend_tile(
                queries, cache + kv_head * 2 * DIM, run, positions, first_parts, parts, log_sums, scale,
                first_token, num_tokens, start, end, part, kv_head,
                Q_STRIDE, KV_HEADS, GROUP, DIM, WINDOW, CAP, WIDE, WIDE_N, BLOCK_D, STAGES,
            )  # fmt: skip


def attend(q: Tensor, cache: Tensor, batch: Batch, parts: Parts, heads: Heads, tile: TileShape) -> None:
    block_dim = max(triton.next_power_of_2(heads.dim), 32 if cache.itemsize == 1 else 16)  # the least for a product
    _attend[(tile.programs,)](
        q, cache, batch.table, batch.positions, batch.first_parts, batch.items, batch.num_items,
        *parts, heads.scale / math.log(2), q.stride(0), heads.kv_count, heads.group, heads.dim,
        tile.thin, tile.wide, tile.thin_keys, tile.wide_keys, block_dim,
        tile.stages, heads.window, heads.cap / heads.scale, maxnreg=tile.registers, num_warps=tile.warps,
    )  # fmt: skip


@triton.jit
def _merge(
    parts, log_sums, first_parts, num_parts, sinks,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    first, count = tl.load(first_parts + token), tl.load(num_parts + token)
    if count > (0 if sinks is None else -1):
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
        if sinks is not None:
            total += tl.exp2(tl.load(sinks + heads, heads < HEADS, 0).to(tl.float32) * LOG2_E - peak)
        tl.store(own, acc / total, in_range)


def merge(batch: Batch, parts: Parts, sinks: Tensor | None) -> None:
    _, heads, dim = parts.values.shape
    block_heads, block_dim = min(triton.next_power_of_2(heads), 16), triton.next_power_of_2(dim)
    _merge[len(batch.positions), triton.cdiv(heads, block_heads)](
        *parts, batch.first_parts, batch.num_parts, sinks, heads, dim, block_heads, block_dim,
        num_warps=max(block_heads * block_dim // 512, 1),
    )  # fmt: skip
