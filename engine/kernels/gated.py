"""The first half of the MLP. `twins` states what it computes."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from batchgen.engine.kernels.arguments import Matrix, Quantized
from batchgen.engine.kernels.fp8 import apart, like_weight
from batchgen.engine.kernels.products import gate, product

MIN_FUSED_TOKENS = 512  # below this the product waits on memory, where cuBLAS is faster
TILE_TOKENS, TILE_WEIGHTS, TILE_BYTES, BAND_TILES = 128, 256, 128, 16


@triton.jit
def _activate(product, out, INNER: tl.constexpr, GELU: tl.constexpr, BLOCK: tl.constexpr):
    token, columns = tl.program_id(0), tl.program_id(1) * 2 * BLOCK + tl.arange(0, 2 * BLOCK)
    pairs = tl.load(product + token.to(tl.int64) * 2 * INNER + columns, columns < 2 * INNER, 0).to(tl.float32)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + token.to(tl.int64) * INNER + columns, gate(tl.reshape(pairs, (BLOCK, 2)), GELU), columns < INNER)


@triton.jit
def _corner(tile, tiles_m, TILES_N: tl.constexpr, BAND: tl.constexpr):
    """Tiles go along bands of tokens, so that those in flight share their operands in the L2 cache."""
    band_start, place = tile // (BAND * TILES_N) * BAND, tile % (BAND * TILES_N)
    height = tl.minimum(tiles_m - band_start, BAND)
    return band_start + place % height, place // height


@triton.jit
def _tile(
    x, weight, out, x_scales, scales, m, n, tokens, WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr, GELU: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    product = tl.zeros((M, N), tl.float32)
    for k in range(tl.cdiv(HIDDEN, K)):
        product = tl.dot(x.load([m, k * K]), weight.load([n, k * K]).T, product)
    if scales is not None:
        rows, columns = m + tl.arange(0, M)[:, None], n + tl.arange(0, N)[None, :]
        product = product * tl.load(x_scales + rows, rows < tokens) * tl.load(scales + columns, columns < WIDTH)
    out.store([m, n // 2], gate(tl.reshape(product, (M, N // 2, 2)), GELU).to(out.dtype))


@triton.jit(do_not_specialize=["tokens"])
def _gated_product(
    x, weight, out, half_weight, half_out, x_scales, scales, tokens, WIDTH: tl.constexpr, BAND: tl.constexpr,
    HIDDEN: tl.constexpr, GELU: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """Applies the gate to each tile of the product while it is still in registers."""
    tiles_m = tl.cdiv(tokens, M)
    TILES_N: tl.constexpr = (WIDTH + N - 1) // N
    program, programs, tiles = tl.program_id(0), tl.num_programs(0), tiles_m * TILES_N
    # A last round that would leave half of the programs idle comes in half tiles instead.
    halved = tl.where(2 * (tiles % programs) <= programs, tiles % programs, 0)
    for tile in tl.range(program, tiles - halved, programs, flatten=True):
        m, n = _corner(tile, tiles_m, TILES_N, BAND)
        _tile(x, weight, out, x_scales, scales, m * M, n * N, tokens, WIDTH, HIDDEN, GELU, M, N, K)
    if program < 2 * halved:
        m, n = _corner(tiles - halved + program // 2, tiles_m, TILES_N, BAND)
        n = n * N + program % 2 * (N // 2)
        _tile(x, half_weight, half_out, x_scales, scales, m * M, n, tokens, WIDTH, HIDDEN, GELU, M, N // 2, K)


def fused_product(x: Matrix, weight: Matrix, out: Tensor, gelu: bool, programs: int) -> None:
    (left, x_scales), (right, scales) = apart(x), apart(weight)
    m, n, k = TILE_TOKENS, TILE_WEIGHTS, TILE_BYTES // left.itemsize
    blocks = (left, [m, k]), (right, [n, k]), (out, [m, n // 2]), (right, [n // 2, k]), (out, [m, n // 4])
    _gated_product[(programs,)](
        *(TensorDescriptor.from_tensor(*block) for block in blocks), x_scales, scales, len(left),
        len(right), BAND_TILES, left.shape[1], gelu, m, n, k, num_stages=4, num_warps=8,
    )  # fmt: skip


def gated_product(x: Matrix, weight: Matrix, gelu: bool = False) -> Tensor:
    (tokens, hidden), inner, like = x.shape, weight.shape[0] // 2, apart(x)[0]
    out = like.new_empty(tokens, inner, dtype=x.dtype)
    # The fused kernel is shaped for Hopper, and its copy engine wants rows that start at multiples of 16 bytes.
    fits = like.is_cuda and out.itemsize == 2 and hidden % 8 == inner % 8 == 0 and tokens >= MIN_FUSED_TOKENS
    fits = fits and not (isinstance(weight, Quantized) and weight.in_blocks)
    if fits and (properties := torch.cuda.get_device_properties(like.device)).major == 9:
        fused_product(like_weight(x, weight), weight, out, gelu, properties.multi_processor_count)
    else:
        _activate[tokens, triton.cdiv(inner, 1024)](product(x, weight), out, inner, gelu, 1024)
    return out
