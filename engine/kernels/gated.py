"""The first half of the MLP. `twins` states what it computes."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def _gate(pairs):
    gate, up = tl.split(pairs)
    return tl.fdiv(gate * up, 1 + tl.exp2(gate * -1.4426950408889634))


@triton.jit(do_not_specialize=["size"])
def _activate(product, out, size, BLOCK: tl.constexpr):
    # Sizes are even multiples of 8, and saying so allows wide loads.
    size = size * 8
    at = tl.program_id(0) * 2 * BLOCK + tl.arange(0, 2 * BLOCK)
    pairs = tl.reshape(tl.load(product + at, at < 2 * size).to(tl.float32), (BLOCK, 2))
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, _gate(pairs), at < size)


@triton.jit(do_not_specialize=["num_tokens"])
def _fused(
    x, weight, out, num_tokens,
    HIDDEN: tl.constexpr, INNER: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    BAND: tl.constexpr, SPECIALIZE: tl.constexpr,
):  # fmt: skip
    tiles_m = tl.cdiv(num_tokens, BLOCK_M)
    tiles_n = tl.cdiv(2 * INNER, BLOCK_N)
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), flatten=not SPECIALIZE, warp_specialize=SPECIALIZE):
        # Tiles go down bands of tokens, so that those in flight share their operands in the L2 cache.
        band_start = tile // (BAND * tiles_n) * BAND
        height = tl.minimum(tiles_m - band_start, BAND)
        m = (band_start + tile % (BAND * tiles_n) % height) * BLOCK_M
        n = tile % (BAND * tiles_n) // height * BLOCK_N
        product = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k in range(tl.cdiv(HIDDEN, BLOCK_K)):
            product = tl.dot(x.load([m, k * BLOCK_K]), weight.load([n, k * BLOCK_K]).T, product)
        out.store([m, n // 2], _gate(tl.reshape(product, (BLOCK_M, BLOCK_N // 2, 2))).to(out.dtype))


def fused(x, weight, m=128, n=256, k=64, stages=3, warps=8, band=16, per_sm=1, specialize=False):
    out = x.new_empty(len(x), len(weight) // 2)
    programs = min(132 * per_sm, triton.cdiv(len(x), m) * triton.cdiv(len(weight), n))
    blocks = (x, [m, k]), (weight, [n, k]), (out, [m, n // 2])
    _fused[(programs,)](
        *(TensorDescriptor.from_tensor(*block) for block in blocks), len(x), x.shape[1], out.shape[1], m, n, k, band, specialize,
        num_stages=stages, num_warps=warps,
    )  # fmt: skip
    return out


def gated_product(x: Tensor, weight: Tensor) -> Tensor:
    out = x.new_empty(len(x), len(weight) // 2)
    _activate[(triton.cdiv(out.numel(), 1024),)](F.linear(x, weight), out, out.numel() // 8, 1024)
    return out
