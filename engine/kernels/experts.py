"""A mixture of experts without a sort or a host sync, so that it fits in a CUDA graph. `twins` states what it computes.

A *pair* is a token with one of its experts, numbered token * top_k + choice.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from batchgen.engine.kernels.arguments import Routing
from batchgen.engine.kernels.gated import gate


@triton.jit(do_not_specialize=["num_tokens"])
def _route(
    logits, counts, members, shares, num_tokens,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, NORMALIZE: tl.constexpr, BLOCK_E: tl.constexpr,
):  # fmt: skip
    """Adds each of a token's pairs to its expert's list."""
    token, experts = tl.program_id(0), tl.arange(0, BLOCK_E)
    x = tl.load(logits + token * EXPERTS + experts, experts < EXPERTS, -float("inf")).to(tl.float32)
    weights = tl.exp(x - tl.max(x))
    left = tl.where(experts < EXPERTS, tl.where(weights == weights, weights, 0), -1)  # NaNs choose real experts too
    choice = tl.full((BLOCK_E,), -1, tl.int32)
    for nth in tl.static_range(TOP_K):
        best = experts == tl.argmax(left, 0)
        choice, left = tl.where(best, nth, choice), tl.where(best, -1, left)
    chosen, pairs = choice >= 0, token * TOP_K + choice
    tl.store(shares + pairs, weights / tl.sum(tl.where(chosen, weights, 0) if NORMALIZE else weights), chosen)
    place = tl.atomic_add(counts + experts, 1, chosen, sem="relaxed")
    tl.store(members + experts * num_tokens + place, pairs, chosen)


@triton.jit(do_not_specialize=["num_tokens"])
def _expert_product(
    x, weight, out, counts, members, num_tokens,
    EXPERTS: tl.constexpr, PAIRS_A_ROW: tl.constexpr, GATED: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    BLOCK_E: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """One tile of one expert's pairs. weight: [EXPERTS, WIDTH, DEPTH]; out has a row for each pair."""
    tile, n = tl.program_id(0) // tl.cdiv(WIDTH, N), tl.program_id(0) % tl.cdiv(WIDTH, N) * N
    experts = tl.arange(0, BLOCK_E)
    tiles = tl.cdiv(tl.load(counts + experts, experts < EXPERTS, 0), M)
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32))
    if expert < EXPERTS:
        count = tl.load(counts + expert)
        places = (tile - tl.sum(tl.where(before, tiles, 0))) * M + tl.arange(0, M)
        pairs = tl.load(members + expert * num_tokens + tl.minimum(places, count - 1)).to(tl.int64)
        depths, columns = tl.arange(0, K), (n + tl.arange(0, N)) % WIDTH
        a = x + (pairs // PAIRS_A_ROW * DEPTH)[:, None] + depths[None, :]
        b = weight + expert.to(tl.int64) * WIDTH * DEPTH + (columns * DEPTH)[None, :] + depths[:, None]
        product = tl.zeros((M, N), tl.float32)
        for k in range(0, DEPTH, K):
            if DEPTH % K == 0:
                left, right = tl.load(a + k), tl.load(b + k)
            else:
                inside = k + depths < DEPTH
                left, right = tl.load(a + k, inside[None, :], 0), tl.load(b + k, inside[:, None], 0)
            product = tl.dot(left, right, product, input_precision="ieee")
        if GATED:
            at = n // 2 + tl.arange(0, N // 2)[None, :]
            gated = gate(tl.reshape(product, (M, N // 2, 2)))
            tl.store(out + pairs[:, None] * (WIDTH // 2) + at, gated, (places < count)[:, None] & (at < WIDTH // 2))
        else:
            at = n + tl.arange(0, N)[None, :]
            tl.store(out + pairs[:, None] * WIDTH + at, product, (places < count)[:, None] & (at < WIDTH))


@triton.jit
def _combine(stream, outputs, shares, HIDDEN: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    token, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(stream + token * HIDDEN + at, at < HIDDEN).to(tl.float32)
    for nth in tl.static_range(TOP_K):
        pair = token * TOP_K + nth
        total += tl.load(shares + pair) * tl.load(outputs + pair * HIDDEN + at, at < HIDDEN).to(tl.float32)
    tl.store(stream + token * HIDDEN + at, total, at < HIDDEN)


def add_experts(stream: Tensor, x: Tensor, routing: Routing, gate_up: Tensor, down: Tensor) -> None:
    logits = F.linear(x, routing.weight)
    (tokens, count), top_k = logits.shape, routing.top_k
    pairs, block = tokens * top_k, triton.next_power_of_2(count)
    counts = torch.zeros(count, dtype=torch.int32, device=x.device)
    members, shares = counts.new_empty(count, tokens), counts.new_empty(pairs, dtype=torch.float32)
    _route[(tokens,)](logits, counts, members, shares, tokens, count, top_k, routing.normalize, block, num_warps=1)
    # With few pairs to an expert the product waits on the weights, and small tiles keep more of them in flight.
    m, n, k, warps = (128, 128, 64, 8) if pairs > 64 * count and x.itemsize == 2 else (64, 128, 128 // x.itemsize, 4)
    for weight, gated in ((gate_up, True), (down, False)):
        _, width, depth = weight.shape
        out = x.new_empty(pairs, width // 2 if gated else width)
        tiles = min(pairs // m + count, pairs)
        _expert_product[(tiles * triton.cdiv(width, n),)](
            x, weight, out, counts, members, tokens, count, top_k if gated else 1, gated, width, depth, block, m, n, k,
            num_warps=warps, num_stages=3,
        )  # fmt: skip
        x = out
    _combine[tokens, triton.cdiv(x.shape[1], 1024)](stream, x, shares, x.shape[1], top_k, 1024)
