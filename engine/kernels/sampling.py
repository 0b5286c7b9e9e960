"""Sampling without a sort, and lookup of drafts. `twins` states what each computes."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from batchgen.engine.kernels.arguments import HASH_FACTORS
from batchgen.engine.step import MAX_MATCH, NOT_FINITE, STATE_FIELD

FACTOR_0, FACTOR_1 = map(tl.constexpr, HASH_FACTORS)
SEED_LOW, SEED_HIGH, TOP_K, TEMPERATURE, TOP_P, MIN_P = (
    tl.constexpr(STATE_FIELD[name]) for name in ("seed_low", "seed_high", "top_k", "temperature", "top_p", "min_p")
)
NO_TOKEN = tl.constexpr(NOT_FINITE)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
INF = tl.constexpr(float("inf"))


@triton.jit
def _mix(x, key):
    x = (x ^ (x >> 16)) * FACTOR_0 + key
    x = (x ^ (x >> 15)) * FACTOR_1
    return x ^ (x >> 15)


@triton.jit
def _log2(x):
    if INTERPRETED:  # the interpreter has no libdevice
        return tl.log2(x)
    else:
        return libdevice.fast_log2f(x)


@triton.jit
def _load(logits, block, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    tokens = block + tl.arange(0, BLOCK)
    return tl.load(logits + tokens, tokens < VOCAB, -INF).to(tl.float32)


@triton.jit
def _best_token(best, best_block, BLOCK: tl.constexpr):
    """The lowest token among the lanes that hold the largest score."""
    return tl.min(tl.where(best == tl.max(best), best_block + tl.arange(0, BLOCK), 1 << 30))


@triton.jit
def _midpoint(low, high):
    """A value from low up to, but without, high."""
    middle = tl.maximum(low, high - 1e30) / 2 + high / 2
    return tl.where(middle < high, middle, low)


@triton.jit
def _kth_largest(logits, lane_peaks, peak, k, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    # The k-th largest of the lanes' peaks is a lower bound, and as a rule the answer, so one pass often settles it.
    low, high = tl.min(lane_peaks), peak
    if k <= BLOCK:
        while low < high:
            pivot = _midpoint(low, high)
            if tl.sum((lane_peaks > pivot).to(tl.int32)) >= k:
                low = tl.min(tl.where(lane_peaks > pivot, lane_peaks, INF))
            else:
                high = tl.max(tl.where(lane_peaks > pivot, -INF, lane_peaks))
    else:
        low = -INF
    high, pivot = peak, low
    while low < high:
        count = tl.zeros((BLOCK,), tl.int32)
        above, below = tl.full((BLOCK,), INF, tl.float32), tl.full((BLOCK,), -INF, tl.float32)
        for block in range(0, VOCAB, BLOCK):
            x = _load(logits, block, VOCAB, BLOCK)
            count += (x > pivot).to(tl.int32)
            above = tl.where(x > pivot, tl.minimum(above, x), above)
            below = tl.where(x > pivot, below, tl.maximum(below, x))
        surplus = tl.sum(count) - k
        if surplus >= 0:
            low = tl.min(above)
        else:
            high = tl.max(below)
        pivot = tl.where((surplus >= 0) & (surplus < 4), low, _midpoint(low, high))
    return low


@triton.jit
def _draw(logits, ids, peak, scale, floor, rejected, first_key, second_key, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The Gumbel draw among logits from `floor` up and above `rejected`."""
    best, best_block = tl.full((BLOCK,), -INF, tl.float32), tl.zeros((BLOCK,), tl.int32)
    for block in range(0, VOCAB, BLOCK):
        x = _load(logits, block, VOCAB, BLOCK)
        tokens = block + tl.arange(0, BLOCK)
        if ids is not None:
            tokens = tl.load(ids + tokens, tokens < VOCAB)
        bits = _mix(tokens.to(tl.uint32) + first_key, second_key)
        uniform = ((bits >> 1).to(tl.int32).to(tl.float32) + 0.5) * 2.0**-31
        # -log(1 - uniform). Small values win the draw, and there the series is exact where the logarithm is not.
        series = uniform * (1 + uniform * (0.5 + uniform * (1 / 3)))
        exponential = tl.where(uniform < 0.02, series, _log2(tl.maximum(1 - uniform, 1e-9)) * -0.6931471805599453)
        score = (x - peak) * scale - _log2(exponential)
        better = (score > best) & (x >= floor) & (x > rejected)
        best, best_block = tl.where(better, score, best), tl.where(better, block, best_block)
    return _best_token(best, best_block, BLOCK)


@triton.jit
def _sample(all_logits, ids, states, positions, out, STATE: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    draw = tl.program_id(0)
    logits, state = all_logits + draw.to(tl.int64) * VOCAB, states + draw * STATE
    lane_peaks, peak_block = tl.full((BLOCK,), -INF, tl.float32), tl.zeros((BLOCK,), tl.int32)
    for block in tl.range(0, VOCAB, BLOCK, loop_unroll_factor=2):
        x = _load(logits, block, VOCAB, BLOCK)
        x = tl.where(x == x, x, INF)
        lane_peaks, peak_block = tl.maximum(lane_peaks, x), tl.where(x > lane_peaks, block, peak_block)
    peak, token = tl.max(lane_peaks), _best_token(lane_peaks, peak_block, BLOCK)
    temperature = tl.load(state + TEMPERATURE).to(tl.float32, bitcast=True)
    if tl.abs(peak) == INF:
        token = NO_TOKEN
    elif temperature > 0:
        seed_low, seed_high = tl.load(state + SEED_LOW).to(tl.uint32), tl.load(state + SEED_HIGH).to(tl.uint32)
        top_k, top_p = tl.load(state + TOP_K), tl.load(state + TOP_P).to(tl.float32, bitcast=True)
        min_p, position = tl.load(state + MIN_P).to(tl.float32, bitcast=True), tl.load(positions + draw).to(tl.uint32)
        first_key, second_key = _mix(position ^ seed_low, seed_high), _mix(seed_high + position, seed_low)
        scale = 1.4426950408889634 / tl.maximum(temperature, 1e-30)
        kth = -INF
        if (top_k > 0) & (top_k < VOCAB):
            kth = _kth_largest(logits, lane_peaks, peak, top_k, VOCAB, BLOCK)
        floor = kth
        if min_p > 0:
            floor = tl.maximum(kth, peak + tl.minimum(tl.log2(min_p), 0) / scale)
        # A draw outside the nucleus rules out all that are no likelier. The noise stays the same, so the first draw
        # inside it is the one that drawing from the nucleus alone would give.
        rejected, settled = -INF, 0
        while settled == 0:
            token = _draw(logits, ids, peak, scale, floor, rejected, first_key, second_key, VOCAB, BLOCK)
            rejected, settled = tl.load(logits + token).to(tl.float32), 1
            if (top_p < 1) & (rejected < peak):
                total, likelier = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
                for block in range(0, VOCAB, BLOCK):
                    x = _load(logits, block, VOCAB, BLOCK)
                    weight = tl.where(x >= kth, tl.exp2((x - peak) * scale), 0)
                    total, likelier = total + weight, likelier + tl.where(x > rejected, weight, 0)
                settled = (tl.sum(likelier) < top_p * tl.sum(total)).to(tl.int32)
    if ids is not None:
        token = tl.load(ids + token, token >= 0, NO_TOKEN)
    tl.store(out + draw, token)


def sample(logits: Tensor, states: Tensor, positions: Tensor, ids: Tensor | None = None) -> Tensor:
    out = torch.empty_like(positions)
    _sample[(len(logits),)](logits, ids, states, positions, out, states.shape[1], logits.shape[1], 4096, num_warps=16)
    return out


@triton.jit(do_not_specialize_on_alignment=["starts"])
def _look_up(
    rows, starts, lasts, table, slot_tokens, guesses, matches,
    MATCH: tl.constexpr, GUESSES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    draw = tl.program_id(0)
    row, run, last = tl.load(rows + draw), table + tl.load(starts + draw), tl.load(lasts + draw)
    found = 0
    if row > 0:
        best = tl.zeros((BLOCK,), tl.int32)  # a match's length, above 26 bits for its position
        for block in range(0, last, BLOCK):
            positions = block + tl.arange(0, BLOCK)
            matching, length = positions < last, tl.zeros((BLOCK,), tl.int32)
            for back in tl.static_range(MATCH):
                wanted = tl.load(slot_tokens + tl.load(run + tl.maximum(last - back, 0)))
                matching &= positions >= back
                matching &= tl.load(slot_tokens + tl.load(run + positions - back, matching, 0), matching, -1) == wanted
                length += matching.to(tl.int32)
            best = tl.maximum(best, tl.where(positions < last, length << 26 | positions, 0))
        found = tl.max(best)
        position, ahead = found & ((1 << 26) - 1), tl.arange(0, GUESSES)
        sources = tl.load(run + position + 1 + ahead % (last - position))
        tl.store(guesses + row * GUESSES + ahead, tl.load(slot_tokens + sources))
    tl.store(matches + draw, found >> 26)


def look_up(rows: Tensor, starts: Tensor, lasts: Tensor, table: Tensor, slot_tokens: Tensor, guesses: Tensor) -> Tensor:
    matches = torch.empty_like(rows)
    _look_up[(len(rows),)](rows, starts, lasts, table, slot_tokens, guesses, matches, MAX_MATCH, guesses.shape[1], 512)
    return matches
