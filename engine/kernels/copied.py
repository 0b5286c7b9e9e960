"""Attention over spans of an FP8 cache that are first copied into blocks. `twins` states what it computes.

A product in FP8 needs the values transposed, which they are in a block. Hopper's copy engine can also fetch one whole.
"""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from batchgen.engine.attention.heads import Heads
from batchgen.engine.kernels.arguments import Batch, Copies, Parts, TileShape
from batchgen.engine.kernels.attention import OWN, load_item, rounded_queries, softmax_step

LIFT = tl.constexpr(8)  # the weights go up to 2 ** LIFT, so that FP8 keeps small ones


@triton.jit
def _copy(cache, table, entries, counts, blocks, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr):
    keys, dims = tl.arange(0, BLOCK)[:, None], tl.arange(0, DIM)[None, :]
    for work in range(tl.program_id(0), tl.load(counts) // BLOCK * KV_HEADS, tl.num_programs(0)):
        slots = tl.load(table + tl.load(entries + work // KV_HEADS * BLOCK + keys)).to(tl.int64)
        at = cache + (slots * KV_HEADS + work % KV_HEADS) * 2 * DIM + dims
        k, v = tl.load(at), tl.load(at + DIM)
        block = blocks + work * 2 * BLOCK * DIM
        tl.store(block + keys * DIM + dims, k)
        tl.store(block + BLOCK * DIM + dims * BLOCK + keys, v)


@triton.jit
def _attend_to_copies(
    queries, key_blocks, value_blocks, positions, first_parts, items, counts, parts, log_sums, scale,
    Q_STRIDE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    lanes, keys, dims = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK)[None, :], tl.arange(0, DIM)[None, :]
    for work in range(tl.program_id(0), tl.load(counts + 1) * KV_HEADS, tl.num_programs(0)):
        first_token, num_tokens, table, start, end, part = load_item(items, work // KV_HEADS)
        tokens = first_token + tl.minimum(lanes // GROUP, num_tokens - 1)  # [BLOCK_M]
        heads = work % KV_HEADS * GROUP + lanes % GROUP
        q, q_scale = rounded_queries(tl.load(queries + (tokens * Q_STRIDE + heads * DIM)[:, None] + dims))
        scales = scale * q_scale
        out = tl.where(part == OWN, tokens, tl.load(first_parts + tokens) + part) * KV_HEADS * GROUP + heads
        limits = tl.minimum(end, tl.load(positions + tokens) + 1) - start
        seen_by_all = tl.minimum(end, tl.load(positions + first_token) + 1) - start

        acc = tl.zeros((BLOCK_M, DIM), tl.float32)
        peak = tl.full((BLOCK_M,), -1e30, tl.float32)
        total = tl.zeros((BLOCK_M,), tl.float32)
        for nth in range(tl.cdiv(end - start, BLOCK)):
            block = (((table + start) // BLOCK + nth) * KV_HEADS + work % KV_HEADS) * 2
            scores = tl.dot(q, key_blocks.load([block * BLOCK, 0]).T)
            if (nth + 1) * BLOCK > seen_by_all:
                scores = tl.where(keys < (limits - nth * BLOCK)[:, None], scores, -float("inf"))
            weights, decay, peak, total = softmax_step(scores, scales, peak, total, LIFT)
            v = value_blocks.load([(block + 1) * DIM, 0]).T
            # A product in FP8 sums in about 14 bits. Carried on through a long span, it would lose the later keys.
            acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None], max_num_imprecise_acc=BLOCK)

        is_query = lanes < num_tokens * GROUP
        tl.store(log_sums + out, peak + tl.log2(total), is_query)
        tl.store(parts + out[:, None] * DIM + dims, acc * (1 / total)[:, None], is_query[:, None])


def attend_to_copies(
    q: Tensor, cache: Tensor, batch: Batch, parts: Parts, heads: Heads, tile: TileShape, copies: Copies
) -> None:
    blocks, (block, dim) = copies.blocks, copies.blocks.shape[-2:]
    programs = triton.cdiv(tile.programs, 4)
    _copy[(programs,)](cache, batch.table, copies.entries, copies.counts, blocks, heads.kv_count, dim, block)
    keys = TensorDescriptor.from_tensor(blocks.view(-1, dim), [block, dim])
    values = TensorDescriptor.from_tensor(blocks.view(-1, block), [dim, block])
    _attend_to_copies[(tile.programs,)](
        q, keys, values, batch.positions, batch.first_parts, copies.items, copies.counts, *parts,
        heads.scale / math.log(2), q.stride(0), heads.kv_count, heads.group, dim, tile.wide, block,
        maxnreg=tile.registers, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
