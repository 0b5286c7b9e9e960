"""A decoder layer's small kernels. `twins` states what each computes."""

import triton
import triton.language as tl
from torch import Tensor

from batchgen.engine.kernels.arguments import Batch, Matrix, Update
from batchgen.engine.kernels.fp8 import LARGEST, empty_rows, store_row


@triton.jit
def _normed(values, weight, columns, eps, WIDTH: tl.constexpr):
    weights = tl.load(weight + columns, columns < WIDTH, 0).to(tl.float32)
    return values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * weights


@triton.jit
def _rms_norm(x, weight, update, update_norm, out, scales, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token, columns = tl.program_id(0), tl.arange(0, BLOCK)
    at = token * WIDTH + columns
    values = tl.load(x + at, columns < WIDTH, 0).to(tl.float32)
    if update is not None:
        added = tl.load(update + at, columns < WIDTH, 0).to(tl.float32)
        values += added if update_norm is None else _normed(added, update_norm, columns, eps, WIDTH)
        tl.store(x + at, values, columns < WIDTH)
    store_row(out, scales, token, columns, _normed(values, weight, columns, eps, WIDTH), WIDTH)


def rms_norm(x: Tensor, weight: Tensor, eps: float, update: Update | None = None, in_fp8: bool = False) -> Matrix:
    out, values, scales = empty_rows(x, x.shape[1], in_fp8)
    block = triton.next_power_of_2(x.shape[1])
    _rms_norm[(len(x),)](
        x, weight, *(update or (None, None)), values, scales, eps, x.shape[1], block,
        num_warps=min(max(block // 1024, 1), 8),
    )  # fmt: skip
    return out


@triton.jit
def _load(heads, is_head, DIM: tl.constexpr, TURNED: tl.constexpr, HALF: tl.constexpr, REST: tl.constexpr):
    """heads: [heads, 1] pointers. Returns the two halves of what RoPE turns, and the rest."""
    half, rest = tl.arange(0, HALF)[None, :], TURNED + tl.arange(0, REST)[None, :]
    low, high, others = 0.0, 0.0, 0.0
    if TURNED > 0:
        low = tl.load(heads + half, is_head & (half < TURNED // 2), 0).to(tl.float32)
        high = tl.load(heads + TURNED // 2 + half, is_head & (half < TURNED // 2), 0).to(tl.float32)
    if DIM > TURNED:
        others = tl.load(heads + rest, is_head & (rest < DIM), 0).to(tl.float32)
    return low, high, others


@triton.jit
def _store(heads, is_head, x, DIM: tl.constexpr, TURNED: tl.constexpr, HALF: tl.constexpr, REST: tl.constexpr):
    half, rest = tl.arange(0, HALF)[None, :], TURNED + tl.arange(0, REST)[None, :]
    if TURNED > 0:
        tl.store(heads + half, x[0], is_head & (half < TURNED // 2))
        tl.store(heads + TURNED // 2 + half, x[1], is_head & (half < TURNED // 2))
    if DIM > TURNED:
        tl.store(heads + rest, x[2], is_head & (rest < DIM))


@triton.jit
def _rotate(x, cos, sin, norm, eps, DIM: tl.constexpr, TURNED: tl.constexpr, HALF: tl.constexpr, REST: tl.constexpr):
    low, high, rest = x
    if norm is not None:
        squares = tl.sum(low * low + high * high, 1)
        if DIM > TURNED:
            squares += tl.sum(rest * rest, 1)
        scale, weights = tl.rsqrt(squares / DIM + eps)[:, None], _load(norm, True, DIM, TURNED, HALF, REST)
        low, high, rest = low * scale * weights[0], high * scale * weights[1], rest * scale * weights[2]
    return low * cos - high * sin, high * cos + low * sin, rest


@triton.jit
def _cached(k, v, IN_FP8: tl.constexpr):
    finite = tl.abs(v) < float("inf")
    k, v = tl.where(finite, k, float("nan")), tl.where(finite, v, 0)
    if IN_FP8:
        k, v = tl.clamp(k, -LARGEST, LARGEST, tl.PropagateNan.ALL), tl.clamp(v, -LARGEST, LARGEST)
    return k, v


@triton.jit
def _rope_and_store(
    qkv, cache, rope, q_norm, k_norm, eps, positions, slots,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, TURNED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_KV_HEADS: tl.constexpr, HALF: tl.constexpr, REST: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    slot = tl.load(slots + token).to(tl.int64)
    cos, sin = 1.0, 0.0
    if TURNED > 0:
        cos, sin, _ = _load(rope + tl.load(positions + token) * TURNED, True, TURNED, TURNED, HALF, REST)
    head, kv_head = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_KV_HEADS)[:, None]
    queries, keys = qkv + token * STRIDE + head * DIM, qkv + token * STRIDE + (HEADS + kv_head) * DIM
    is_query, is_key = head < HEADS, kv_head < KV_HEADS
    v = _load(keys + KV_HEADS * DIM, is_key, DIM, TURNED, HALF, REST)
    q = _rotate(_load(queries, is_query, DIM, TURNED, HALF, REST), cos, sin, q_norm, eps, DIM, TURNED, HALF, REST)
    k = _rotate(_load(keys, is_key, DIM, TURNED, HALF, REST), cos, sin, k_norm, eps, DIM, TURNED, HALF, REST)

    if TURNED > 0:
        _store(queries, is_query, q, DIM, TURNED, HALF, REST)
    in_fp8: tl.constexpr = cache.dtype.element_ty.primitive_bitwidth == 8
    low, high, rest = _cached(k[0], v[0], in_fp8), _cached(k[1], v[1], in_fp8), _cached(k[2], v[2], in_fp8)
    stored = cache + (slot * KV_HEADS + kv_head) * 2 * DIM
    _store(stored, is_key, (low[0], high[0], rest[0]), DIM, TURNED, HALF, REST)
    _store(stored + DIM, is_key, (low[1], high[1], rest[1]), DIM, TURNED, HALF, REST)


def rope_and_store(
    qkv: Tensor, cache: Tensor, rope: Tensor | None, norms: Tensor | None, eps: float, batch: Batch
) -> None:
    _, kv_heads, _, dim = cache.shape
    heads, turned = qkv.shape[1] - 2 * kv_heads, 0 if rope is None else rope.shape[1]
    blocks = [triton.next_power_of_2(max(size, 1)) for size in (heads, kv_heads, turned // 2, dim - turned)]
    q_norm, k_norm = (None, None) if norms is None else norms
    _rope_and_store[(len(qkv),)](
        qkv, cache, rope, q_norm, k_norm, eps, batch.positions, batch.slots,
        qkv.stride(0), heads, kv_heads, dim, turned, *blocks,
        num_warps=min(max(blocks[0] * triton.next_power_of_2(dim) // 1024, 1), 8),
    )  # fmt: skip
