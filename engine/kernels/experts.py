"""A mixture of experts without a sort or a host sync, so that it fits in a CUDA graph. `twins` states what it computes.

A *pair* is a token with one of its experts, numbered token * top_k + choice.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from batchgen.engine.kernels.arguments import Matrix, Routing
from batchgen.engine.kernels.products import grouped_product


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


@triton.jit
def _combine(stream, outputs, shares, HIDDEN: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    token, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(stream + token * HIDDEN + at, at < HIDDEN).to(tl.float32)
    for nth in tl.static_range(TOP_K):
        pair = token * TOP_K + nth
        total += tl.load(shares + pair) * tl.load(outputs + pair * HIDDEN + at, at < HIDDEN).to(tl.float32)
    tl.store(stream + token * HIDDEN + at, total, at < HIDDEN)


def add_experts(stream: Tensor, x: Tensor, routing: Routing, gate_up: Matrix, down: Matrix) -> None:
    logits = F.linear(x, routing.weight)
    (tokens, count), top_k = logits.shape, routing.top_k
    pairs, block = tokens * top_k, triton.next_power_of_2(count)
    counts = torch.zeros(count, dtype=torch.int32, device=x.device)
    members, shares = counts.new_empty(count, tokens), counts.new_empty(pairs, dtype=torch.float32)
    _route[(tokens,)](logits, counts, members, shares, tokens, count, top_k, routing.normalize, block, num_warps=1)
    gated = grouped_product(x, gate_up, counts, members, pairs, gated=True)
    outputs = grouped_product(gated, down, counts, members, pairs)
    _combine[tokens, triton.cdiv(x.shape[1], 1024)](stream, outputs, shares, x.shape[1], top_k, 1024)
