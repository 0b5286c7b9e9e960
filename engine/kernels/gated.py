"""The first half of the MLP. `twins` states what it computes."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

MIN_FUSED_TOKENS = 512  # below this the product waits on memory, where cuBLAS is faster
TILE_TOKENS, TILE_WEIGHTS, TILE_DEPTH, BAND_TILES = 128, 256, 64, 16


@triton.jit
def _gate(pairs):
    gate, up = tl.split(pairs)
    return tl.fdiv(gate * up, 1 + tl.exp2(gate * -1.4426950408889634))


@triton.jit
def _activate(product, out, INNER: tl.constexpr, BLOCK: tl.constexpr):
    token, columns = tl.program_id(0), tl.program_id(1) * 2 * BLOCK + tl.arange(0, 2 * BLOCK)
    pairs = tl.load(product + token.to(tl.int64) * 2 * INNER + columns, columns < 2 * INNER, 0).to(tl.float32)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + token.to(tl.int64) * INNER + columns, _gate(tl.reshape(pairs, (BLOCK, 2))), columns < INNER)


@triton.jit(do_not_specialize=["num_tokens"])
def _gated_product(
    x, weight, out, num_tokens,
    HIDDEN: tl.constexpr, INNER: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    BAND: tl.constexpr,
):  # fmt: skip
    """Applies the gate to each tile of the product while it is still in registers."""
    tiles_m, tiles_n = tl.cdiv(num_tokens, BLOCK_M), tl.cdiv(2 * INNER, BLOCK_N)
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), flatten=True):
        # Tiles go along bands of tokens, so that those in flight share their operands in the L2 cache.
        band_start = tile // (BAND * tiles_n) * BAND
        height = tl.minimum(tiles_m - band_start, BAND)
        m = (band_start + tile % (BAND * tiles_n) % height) * BLOCK_M
        n = tile % (BAND * tiles_n) // height * BLOCK_N
        product = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k in range(tl.cdiv(HIDDEN, BLOCK_K)):
            product = tl.dot(x.load([m, k * BLOCK_K]), weight.load([n, k * BLOCK_K]).T, product)
        out.store([m, n // 2], _gate(tl.reshape(product, (BLOCK_M, BLOCK_N // 2, 2))).to(out.dtype))


def fused_product(x: Tensor, weight: Tensor, out: Tensor, programs: int) -> None:
    m, n, k = TILE_TOKENS, TILE_WEIGHTS, TILE_DEPTH
    tiles = [TensorDescriptor.from_tensor(*pair) for pair in ((x, [m, k]), (weight, [n, k]), (out, [m, n // 2]))]
    _gated_product[(programs,)](
        *tiles, len(x), x.shape[1], out.shape[1], m, n, k, BAND_TILES, num_stages=4, num_warps=8
    )


def gated_product(x: Tensor, weight: Tensor) -> Tensor:
    inner = len(weight) // 2
    out = x.new_empty(len(x), inner)
    # The fused kernel is shaped for Hopper, and its copy engine wants rows that start at multiples of 16 bytes.
    fits = x.is_cuda and x.itemsize == 2 and x.shape[1] % 8 == inner % 8 == 0 and len(x) >= MIN_FUSED_TOKENS
    if fits and (properties := torch.cuda.get_device_properties(x.device)).major == 9:
        fused_product(x, weight, out, properties.multi_processor_count)
    else:
        _activate[len(x), triton.cdiv(inner, 1024)](F.linear(x, weight), out, inner, 1024)
    return out
