"""A decoder layer's small kernels. `twins` states what each computes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchgen.engine.kernels.arguments import Batch


@triton.jit
def _rms_norm(x, weight, out, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0) * WIDTH + columns
    values = tl.load(x + at, columns < WIDTH, 0).to(tl.float32)
    weights = tl.load(weight + columns, columns < WIDTH).to(tl.float32)
    tl.store(out + at, values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * weights, columns < WIDTH)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = torch.empty_like(x)
    block = triton.next_power_of_2(x.shape[1])
    _rms_norm[(len(x),)](x, weight, out, eps, x.shape[1], block, num_warps=min(max(block // 1024, 1), 8))
    return out


@triton.jit
def _rotate(heads, in_range, cos, sin, norm, eps, DIM: tl.constexpr, BLOCK: tl.constexpr):
    """heads: [heads, BLOCK] pointers to the first half of each. Returns the two rotated halves."""
    low = tl.load(heads, in_range, 0).to(tl.float32)
    high = tl.load(heads + DIM // 2, in_range, 0).to(tl.float32)
    if norm is not None:
        half = tl.arange(0, BLOCK)[None, :]
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + eps)[:, None]
        low *= scale * tl.load(norm + half, half < DIM // 2).to(tl.float32)
        high *= scale * tl.load(norm + DIM // 2 + half, half < DIM // 2).to(tl.float32)
    return low * cos - high * sin, high * cos + low * sin


@triton.jit
def _store(at, k, v, in_range, DIM: tl.constexpr):
    finite = tl.abs(v.to(tl.float32)) < float("inf")
    tl.store(at, tl.where(finite, k, float("nan")), in_range)
    tl.store(at + DIM, tl.where(finite, v, 0), in_range)


@triton.jit
def _rope_and_store(
    qkv, cache, rope, q_norm, k_norm, eps, positions, slots,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_KV_HEADS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    half = tl.arange(0, BLOCK)[None, :]
    angles = rope + tl.load(positions + token) * DIM + half
    slot = tl.load(slots + token).to(tl.int64)
    cos, sin = tl.load(angles, half < DIM // 2), tl.load(angles + DIM // 2, half < DIM // 2)
    qkv += token * (HEADS + 2 * KV_HEADS) * DIM

    head = tl.arange(0, BLOCK_HEADS)[:, None]
    q, is_q = qkv + head * DIM + half, (head < HEADS) & (half < DIM // 2)
    kv_head = tl.arange(0, BLOCK_KV_HEADS)[:, None]
    k, is_k = qkv + (HEADS + kv_head) * DIM + half, (kv_head < KV_HEADS) & (half < DIM // 2)
    v_low, v_high = tl.load(k + KV_HEADS * DIM, is_k), tl.load(k + KV_HEADS * DIM + DIM // 2, is_k)
    q_low, q_high = _rotate(q, is_q, cos, sin, q_norm, eps, DIM, BLOCK)
    k_low, k_high = _rotate(k, is_k, cos, sin, k_norm, eps, DIM, BLOCK)

    tl.store(q, q_low, is_q)
    tl.store(q + DIM // 2, q_high, is_q)
    stored = cache + (slot * KV_HEADS + kv_head) * 2 * DIM + half
    _store(stored, k_low, v_low, is_k, DIM)
    _store(stored + DIM // 2, k_high, v_high, is_k, DIM)


def rope_and_store(qkv: Tensor, cache: Tensor, rope: Tensor, norms: Tensor | None, eps: float, batch: Batch) -> None:
    _, kv_heads, _, dim = cache.shape
    heads = qkv.shape[1] - 2 * kv_heads
    blocks = [triton.next_power_of_2(size) for size in (heads, kv_heads, dim // 2)]
    q_norm, k_norm = (None, None) if norms is None else norms
    _rope_and_store[(len(qkv),)](
        qkv, cache, rope, q_norm, k_norm, eps, batch.positions, batch.slots, heads, kv_heads, dim, *blocks,
        num_warps=min(max(blocks[0] * blocks[2] // 512, 1), 8),
    )  # fmt: skip
