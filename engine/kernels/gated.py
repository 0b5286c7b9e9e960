"""The first half of the MLP. `twins` states what it computes."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from batchgen.engine.kernels.arguments import Matrix
from batchgen.engine.kernels.fp8 import empty_rows, store_row
from batchgen.engine.kernels.products import gate, product

MIN_FUSED_TOKENS = 512  # below this the product waits on memory, where cuBLAS is faster
TILE_TOKENS, TILE_WEIGHTS, TILE_DEPTH, BAND_TILES = 128, 256, 64, 16


@triton.jit
def _activate(product, out, scales, INNER: tl.constexpr, GELU: tl.constexpr, BLOCK: tl.constexpr):
    token, columns = tl.program_id(0), tl.program_id(1) * 2 * BLOCK + tl.arange(0, 2 * BLOCK)
    pairs = tl.load(product + token.to(tl.int64) * 2 * INNER + columns, columns < 2 * INNER, 0).to(tl.float32)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    store_row(out, scales, token, columns, gate(tl.reshape(pairs, (BLOCK, 2)), GELU), INNER)


@triton.jit
def _corner(tile, tiles_m, TILES_N: tl.constexpr, BAND: tl.constexpr):
    """Tiles go along bands of tokens, so that those in flight share their operands in the L2 cache."""
    band_start, place = tile // (BAND * TILES_N) * BAND, tile % (BAND * TILES_N)
    height = tl.minimum(tiles_m - band_start, BAND)
    return band_start + place % height, place // height


@triton.jit
def _tile(
    x, weight, out, m, n, HIDDEN: tl.constexpr, GELU: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr
):
    product = tl.zeros((M, N), tl.float32)
    for k in range(tl.cdiv(HIDDEN, K)):
        product = tl.dot(x.load([m, k * K]), weight.load([n, k * K]).T, product)
    out.store([m, n // 2], gate(tl.reshape(product, (M, N // 2, 2)), GELU).to(out.dtype))


@triton.jit(do_not_specialize=["tiles_m"])
def _gated_product(
    x, weight, out, half_weight, half_out, tiles_m, TILES_N: tl.constexpr, BAND: tl.constexpr,
    HIDDEN: tl.constexpr, GELU: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """Applies the gate to each tile of the product while it is still in registers."""
    program, programs, tiles = tl.program_id(0), tl.num_programs(0), tiles_m * TILES_N
    # A last round that would leave half of the programs idle comes in half tiles instead.
    halved = tl.where(2 * (tiles % programs) <= programs, tiles % programs, 0)
    for tile in tl.range(program, tiles - halved, programs, flatten=True):
        m, n = _corner(tile, tiles_m, TILES_N, BAND)
        _tile(x, weight, out, m * M, n * N, HIDDEN, GELU, M, N, K)
    if program < 2 * halved:
        m, n = _corner(tiles - halved + program // 2, tiles_m, TILES_N, BAND)
        _tile(x, half_weight, half_out, m * M, n * N + program % 2 * (N // 2), HIDDEN, GELU, M, N // 2, K)


def fused_product(x: Tensor, weight: Tensor, out: Tensor, gelu: bool, programs: int) -> None:
    m, n, k = TILE_TOKENS, TILE_WEIGHTS, TILE_DEPTH
    blocks = (x, [m, k]), (weight, [n, k]), (out, [m, n // 2]), (weight, [n // 2, k]), (out, [m, n // 4])
    _gated_product[(programs,)](
        *(TensorDescriptor.from_tensor(*block) for block in blocks), triton.cdiv(len(x), m),
        triton.cdiv(len(weight), n), BAND_TILES, x.shape[1], gelu, m, n, k, num_stages=4, num_warps=8,
    )  # fmt: skip


def gated_product(x: Matrix, weight: Matrix, gelu: bool = False, in_fp8: bool = False) -> Matrix:
    (tokens, hidden), inner = x.shape, weight.shape[0] // 2
    if isinstance(x, Tensor) and isinstance(weight, Tensor) and x.is_cuda and not in_fp8:
        # The fused kernel is shaped for Hopper, and its copy engine wants rows that start at multiples of 16 bytes.
        fits = x.itemsize == 2 and hidden % 8 == inner % 8 == 0 and tokens >= MIN_FUSED_TOKENS
        if fits and (properties := torch.cuda.get_device_properties(x.device)).major == 9:
            fused_product(x, weight, gated := x.new_empty(tokens, inner), gelu, properties.multi_processor_count)
            return gated
    pairs = product(x, weight)
    out, values, scales = empty_rows(pairs, inner, in_fp8)
    block = triton.next_power_of_2(inner) if in_fp8 else 1024  # a scale needs its whole row
    _activate[tokens, triton.cdiv(inner, block)](
        pairs, values, scales, inner, gelu, block, num_warps=min(max(block // 1024, 4), 16)
    )
    return out
