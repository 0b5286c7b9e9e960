"""Rows of activations on their way into FP8. `twins` states what that means."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchgen.engine.kernels.arguments import FP8, FP8_MAX, Matrix, Quantized

LARGEST = tl.constexpr(FP8_MAX)


def empty_rows(like: Tensor, width: int, in_fp8: bool) -> tuple[Matrix, Tensor, Tensor | None]:
    """A kernel's result, and the first two arguments of `store_row` for it."""
    values = like.new_empty(len(like), width, dtype=FP8 if in_fp8 else None)
    scales = like.new_empty(len(like), 1, dtype=torch.float32) if in_fp8 else None
    return values if scales is None else Quantized(values, scales, like.dtype), values, scales


@triton.jit
def store_row(out, scales, row, columns, values, WIDTH: tl.constexpr):
    """With `scales`, the values must be the whole row, and zero beyond it."""
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(values)), 1e-12) / LARGEST
        tl.store(scales + row, scale)
        values *= 1 / scale
    tl.store(out + row.to(tl.int64) * WIDTH + columns, values, columns < WIDTH)


@triton.jit
def _quantize(x, out, scales, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row.to(tl.int64) * WIDTH + columns, columns < WIDTH, 0).to(tl.float32)
    store_row(out, scales, row, columns, values, WIDTH)


def quantize(x: Tensor) -> Quantized:
    out, values, scales = empty_rows(x, x.shape[1], True)
    block = triton.next_power_of_2(x.shape[1])
    _quantize[(len(x),)](x, values, scales, x.shape[1], block, num_warps=min(max(block // 1024, 1), 16))
    assert isinstance(out, Quantized)
    return out


def like_weight(x: Matrix, weight: Matrix) -> Matrix:
    return quantize(x) if isinstance(x, Tensor) and isinstance(weight, Quantized) else x


def apart(matrix: Matrix) -> tuple[Tensor, Tensor | None]:
    """Its values, and its scales if it has any."""
    return (matrix, None) if isinstance(matrix, Tensor) else (matrix.values, matrix.scales)
