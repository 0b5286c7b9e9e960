"""Matrix products: cuBLAS where it has one, and else a kernel that gathers its rows and scales by block."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from batchgen.engine.kernels.arguments import Matrix
from batchgen.engine.kernels.fp8 import apart, like_weight
from batchgen.engine.request import FP8_BLOCK


@triton.jit
def gate(pairs, GELU: tl.constexpr):
    """Both activations are x * sigmoid(a polynomial of x). The constants take the exponent to base 2."""
    x, up = tl.split(pairs)
    exponent = x * (-2.302208198144325 - 0.1029432395800235 * x * x) if GELU else x * -1.4426950408889634
    return tl.fdiv(x * up, 1 + tl.exp2(exponent))


@triton.jit(do_not_specialize=["num_tokens"])
def _grouped_product(
    x, x_scales, weight, scales, out, counts, members, num_tokens,
    EXPERTS: tl.constexpr, PAIRS_A_ROW: tl.constexpr, GATED: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    SCALES: tl.constexpr, BLOCK_E: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """One tile of one expert's pairs. weight: [EXPERTS, WIDTH, DEPTH]; out has a row for each pair."""
    tile, n = tl.program_id(0) // tl.cdiv(WIDTH, N), tl.program_id(0) % tl.cdiv(WIDTH, N) * N
    expert = 0
    if counts is not None:
        experts = tl.arange(0, BLOCK_E)
        tiles = tl.cdiv(tl.load(counts + experts, experts < EXPERTS, 0), M)
        before = tl.cumsum(tiles, 0) <= tile
        expert = tl.sum(before.to(tl.int32))
        tile -= tl.sum(tl.where(before, tiles, 0))
    if expert < EXPERTS:
        count = num_tokens if counts is None else tl.load(counts + expert)
        places = tile * M + tl.arange(0, M)
        pairs = tl.minimum(places, count - 1).to(tl.int64)
        if members is not None:
            pairs = tl.load(members + expert * num_tokens + pairs).to(tl.int64)
        depths, columns = tl.arange(0, K), (n + tl.arange(0, N)) % WIDTH
        a = x + (pairs // PAIRS_A_ROW * DEPTH)[:, None] + depths[None, :]
        b = weight + tl.cast(expert, tl.int64) * WIDTH * DEPTH + (columns * DEPTH)[None, :] + depths[:, None]
        product = tl.zeros((M, N), tl.float32)
        for k in range(0, DEPTH, K):
            if DEPTH % K == 0:
                left, right = tl.load(a + k), tl.load(b + k)
            else:
                inside = k + depths < DEPTH
                left, right = tl.load(a + k, inside[None, :], 0.0), tl.load(b + k, inside[:, None], 0.0)
            if SCALES > 1:  # K is a block
                product += tl.dot(left, right) * tl.load(scales + (expert * SCALES + k // K) * WIDTH + columns)[None, :]
            else:
                product = tl.dot(left, right, product, input_precision="ieee")
        if SCALES == 1:
            product *= tl.load(scales + expert * WIDTH + columns)[None, :]
        if SCALES > 0:
            product *= tl.load(x_scales + pairs // PAIRS_A_ROW)[:, None]
        if GATED:
            at = n // 2 + tl.arange(0, N // 2)[None, :]
            gated = gate(tl.reshape(product, (M, N // 2, 2)), False)
            tl.store(out + pairs[:, None] * (WIDTH // 2) + at, gated, (places < count)[:, None] & (at < WIDTH // 2))
        else:
            at = n + tl.arange(0, N)[None, :]
            tl.store(out + pairs[:, None] * WIDTH + at, product, (places < count)[:, None] & (at < WIDTH))


def _choose_tile(pairs_an_expert: float, x: Tensor, in_blocks: bool) -> tuple[int, int, int, int, int]:
    """Rows, columns, depth, warps and stages. Tuned on an H100; other GPUs have less shared memory."""
    depth, many = 128 // x.itemsize, pairs_an_expert > 64
    if in_blocks:  # a second accumulator leaves registers only for half a tile
        return (128, 64, depth, 4, 4) if many else (64, 128, depth, 4, 4)
    if x.itemsize <= 2 and x.is_cuda and torch.cuda.get_device_capability(x.device) == (9, 0):
        return (128, 256, depth, 8, 4) if many else (64, 256, depth, 4, 4)
    return 64, 128, depth, 4, 3


def grouped_product(
    x: Matrix, weight: Matrix, counts: Tensor | None, members: Tensor | None, pairs: int, gated: bool = False
) -> Tensor:
    """Each pair's row of x by its expert's weight. x has a row for each pair, or for each token.

    members: [experts, tokens] each expert's pairs, and counts: how many. Without them all rows take the one weight.
    """
    (left, left_scales), (right, scales) = apart(like_weight(x, weight)), apart(weight)
    num_scales = 0 if scales is None else scales.shape[-1]
    (experts, tokens), (width, depth) = (1, pairs) if members is None else members.shape, right.shape[-2:]
    m, n, k, warps, stages = _choose_tile(pairs / experts, left, num_scales > 1)
    out = left.new_empty(pairs, width // 2 if gated else width, dtype=x.dtype)
    _grouped_product[(min((pairs - 1) // m + experts, pairs) * triton.cdiv(width, n),)](
        left, left_scales, right, scales, out, counts, members, tokens,
        experts, pairs // len(left), gated, width, depth, num_scales,
        triton.next_power_of_2(experts), m, n, k, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out


def product(x: Matrix, weight: Matrix, bias: Tensor | None = None) -> Tensor:
    x = like_weight(x, weight)
    if isinstance(x, Tensor) or isinstance(weight, Tensor):
        return F.linear(apart(x)[0], apart(weight)[0], bias)
    (tokens, depth), operands = x.shape, (x.values, weight.values.T)
    in_cublas = x.values.is_cuda and x.dtype == torch.bfloat16
    if in_cublas and not weight.in_blocks:
        return torch._scaled_mm(*operands, x.scales, weight.scales.T, bias, out_dtype=x.dtype, use_fast_accum=True)
    if in_cublas and tokens % 4 == depth % FP8_BLOCK == 0 and _cublas_has_blocks(x.values.device):
        by_block = x.scales.T.repeat(depth // FP8_BLOCK, 1).T
        out = torch._scaled_mm(*operands, by_block, weight.scales.T, out_dtype=x.dtype)
    else:
        out = grouped_product(x, weight, None, None, tokens)
    return out if bias is None else out.add_(bias)


def add_product(stream: Tensor, x: Tensor, weight: Tensor) -> None:
    stream.addmm_(x, weight.T)  # which saves a pass over memory


def _cublas_has_blocks(device: torch.device) -> bool:
    version = tuple(map(int, (torch.version.cuda or "0").split(".")))
    return torch.cuda.get_device_capability(device) == (9, 0) and version >= (12, 9)
