"""Gated DeltaNet over a step's segments, in place in the pool of states. `twins` states what each kernel computes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchgen.engine.attention.heads import DeltaHeads
from batchgen.engine.kernels.arguments import Level
from batchgen.engine.step import Segment

SEGMENT_WIDTH = tl.constexpr(len(Segment))
FIRST_TOKEN, NUM_TOKENS, SOURCE, TARGET = (tl.constexpr(int(column)) for column in list(Segment)[:4])
# Only the device knows how many segments there are, so each program takes every so-manyth piece of work.
PROGRAMS = 4096


@triton.jit
def _inputs(x, tail, places, inside, STRIDE: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr):
    """At these places in a segment. Negative ones lie in the tail that came before it."""
    return tl.load(tl.where(places < 0, tail + (places + TAPS - 1) * CHANNELS, x + places * STRIDE), inside, 0)


@triton.jit
def _convolve_head(
    x, weight, source, target, out, places, count, head,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, KEYS: tl.constexpr, DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
):  # fmt: skip
    """places: [tokens, 1] in the segment at which x and out start. With a target, they are its first ones."""
    dims = tl.arange(0, BLOCK_D)[None, :]
    channels = head * DIM + dims
    is_channel = (channels < CHANNELS) & (dims < DIM)
    x, source, inside = x + channels, source + channels, is_channel & (places < count)
    mixed = tl.zeros(inside.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        weights = tl.load(weight + tap * CHANNELS + channels, is_channel, 0).to(tl.float32)
        mixed += weights * _inputs(x, source, places + tap - (TAPS - 1), inside, STRIDE, CHANNELS, TAPS)
    if target is not None:
        in_tail = is_channel & (places < TAPS - 1)
        tail = _inputs(x, source, count + places - (TAPS - 1), in_tail, STRIDE, CHANNELS, TAPS)
        tl.debug_barrier()  # the source is often the target
        tl.store(target + places * CHANNELS + channels, tail, in_tail)
    mixed *= tl.sigmoid(mixed)
    mixed *= tl.where(head < KEYS, tl.rsqrt(tl.sum(mixed * mixed, 1) + 1e-6), 1)[:, None]
    tl.store(out + places * CHANNELS + channels, mixed, inside)


@triton.jit(do_not_specialize=["count"])
def _convolve_step(
    x, weight, tails, out, count,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, KEYS: tl.constexpr, DIM: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_T: tl.constexpr,
):  # fmt: skip
    """Takes the step for one segment, which is right for all but each segment's first few tokens."""
    places, head = tl.program_id(1) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None], tl.program_id(0)
    _convolve_head(x, weight, tails, None, out, places, count, head, STRIDE, CHANNELS, TAPS, KEYS, DIM, BLOCK_D)


@triton.jit(do_not_specialize=["level"])
def _convolve_starts(
    x, weight, tails, out, segments, bounds, level,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, KEYS: tl.constexpr, DIM: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_T: tl.constexpr,
):  # fmt: skip
    """Puts those tokens right, and writes the tails."""
    heads: tl.constexpr = (CHANNELS + DIM - 1) // DIM
    first_work, end = tl.load(bounds + level) * heads, tl.load(bounds + level + 1) * heads
    for work in range(first_work + tl.program_id(0), end, tl.num_programs(0)):
        segment = segments + work // heads * SEGMENT_WIDTH
        first, count = tl.load(segment + FIRST_TOKEN), tl.load(segment + NUM_TOKENS)
        source = tails + tl.load(segment + SOURCE) * (TAPS - 1) * CHANNELS
        target = tails + tl.load(segment + TARGET) * (TAPS - 1) * CHANNELS
        _convolve_head(
            x + first * STRIDE, weight, source, target, out + first * CHANNELS, tl.arange(0, BLOCK_T)[:, None], count,
            work % heads, STRIDE, CHANNELS, TAPS, KEYS, DIM, BLOCK_D,
        )  # fmt: skip


def convolve(x: Tensor, weight: Tensor, tails: Tensor, out: Tensor, level: Level, heads: DeltaHeads) -> None:
    (tokens, channels), dim = x.shape, heads.key_dim
    sizes = x.stride(0), channels, heads.taps, 2 * heads.key_count, dim, triton.next_power_of_2(dim)
    if not level.number:
        _convolve_step[triton.cdiv(channels, dim), triton.cdiv(tokens, 16)](x, weight, tails, out, tokens, *sizes, 16)
    _convolve_starts[(PROGRAMS if x.is_cuda else 3,)](
        x, weight, tails, out, *level, *sizes, triton.next_power_of_2(heads.taps - 1), num_warps=1
    )


@triton.jit(do_not_specialize=["level", "limit"])
def _recur(
    qkv, log_kept, written, states, out, segments, bounds, level, limit, scale,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """A piece of work is some rows of one head's state, which stay in registers through the segment."""
    blocks: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    channels: tl.constexpr = 2 * KEY_HEADS * K + HEADS * V
    first_work, end = tl.load(bounds + level) * HEADS * blocks, tl.load(bounds + level + 1) * HEADS * blocks
    for work in range(first_work + tl.program_id(0), end, tl.num_programs(0)):
        segment, head = segments + work // (HEADS * blocks) * SEGMENT_WIDTH, work // blocks % HEADS
        first, count = tl.load(segment + FIRST_TOKEN), tl.load(segment + NUM_TOKENS)
        source, target = tl.load(segment + SOURCE).to(tl.int64), tl.load(segment + TARGET).to(tl.int64)
        if count < limit:
            rows, columns = work % blocks * BLOCK_V + tl.arange(0, BLOCK_V), tl.arange(0, BLOCK_K)
            is_row, is_column = (rows < V) | (V % BLOCK_V == 0), columns < K
            cells, is_cell = (
                states + (head * V + rows[:, None]) * K + columns[None, :],
                is_row[:, None] & is_column[None, :],
            )
            state = tl.load(cells + source * (HEADS * K * V), is_cell, 0)
            queries = qkv + head // (HEADS // KEY_HEADS) * K + columns
            values = qkv + 2 * KEY_HEADS * K + head * V + rows
            for token in tl.range(first, first + count, num_stages=3):
                q = tl.load(queries + token * channels, is_column, 0).to(tl.float32)[None, :]
                k = tl.load(queries + token * channels + KEY_HEADS * K, is_column, 0).to(tl.float32)[None, :]
                v = tl.load(values + token * channels, is_row, 0).to(tl.float32)
                kept, share = tl.exp(tl.load(log_kept + token * HEADS + head)), tl.load(written + token * HEADS + head)
                change = (v - kept * tl.sum(state * k, 1)) * share
                state = state * kept + k * change[:, None]
                tl.store(out + (token * HEADS + head) * V + rows, tl.sum(state * q, 1) * scale, is_row)
            tl.store(cells + target * (HEADS * K * V), state, is_cell)


def recur(
    qkv: Tensor, log_kept: Tensor, written: Tensor, states: Tensor, out: Tensor,
    level: Level, heads: DeltaHeads, limit: int,
) -> None:  # fmt: skip
    _recur[(PROGRAMS if qkv.is_cuda else 3,)](
        qkv, log_kept, written, states, out, *level, limit, heads.key_dim**-0.5,
        heads.key_count, heads.value_count, heads.key_dim, heads.value_dim,
        triton.next_power_of_2(heads.key_dim), 16, num_warps=1,
    )  # fmt: skip


@triton.jit
def _gated_norm(
    x, gate, weight, out, eps,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    token, heads, dims = tl.program_id(0), tl.arange(0, BLOCK_H)[:, None], tl.arange(0, BLOCK_D)[None, :]
    at, inside = heads * DIM + dims, (heads < HEADS) & (dims < DIM)
    values = tl.load(x + token * HEADS * DIM + at, inside, 0).to(tl.float32)
    gates = tl.load(gate + token * STRIDE + at, inside, 0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1) / DIM + eps)[:, None] * tl.load(weight + dims, dims < DIM, 0)
    tl.store(out + token * HEADS * DIM + at, values * gates * tl.sigmoid(gates), inside)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    out, (tokens, heads, dim) = torch.empty_like(x), x.shape
    blocks = triton.next_power_of_2(heads), triton.next_power_of_2(dim)
    _gated_norm[(tokens,)](x, gate, weight, out, eps, gate.stride(0), heads, dim, *blocks)
    return out
