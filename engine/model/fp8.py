"""Weights in FP8: making room for them, reading them from a checkpoint, and filling them."""

import torch
from torch import Tensor

from batchgen.engine.kernels import twins
from batchgen.engine.kernels.arguments import FP8, Matrix, Quantized
from batchgen.engine.request import FP8_BLOCK, EngineError

ALIGNMENT = 16  # of a matrix's sides, for the FP8 products


def check_device(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        raise EngineError(f"FP8 needs an Ada or Hopper GPU or a newer one, not {torch.cuda.get_device_name(device)}")


def empty_fp8(size: tuple[int, ...], in_blocks: bool, device: torch.device) -> Quantized:
    check_device(device)
    *experts, rows, columns = size
    if rows % ALIGNMENT or columns % ALIGNMENT:
        raise EngineError(f"FP8 needs matrices whose sides are multiples of {ALIGNMENT}, not {rows} by {columns}")
    scales = torch.empty(*experts, -(-columns // FP8_BLOCK) if in_blocks else 1, rows, device=device).mT
    return Quantized(torch.empty(size, dtype=FP8, device=device), scales)


def with_scales(name: str, values: Tensor, scales: Tensor | None) -> Quantized:
    """A checkpoint has a scale for the whole matrix, for each row or for each block. Here each row gets its own."""
    if values.dtype != FP8 or values.ndim < 2 or scales is None:
        raise EngineError(f"the tensor {name} is {values.dtype}, which needs to be {FP8} and to have scales")
    if not scales.is_floating_point():
        raise EngineError(f"the scales of {name} are {scales.dtype}, a format that is not supported")
    *experts, rows, columns = values.shape
    scales = scales.float()
    if scales.shape == (*experts, -(-rows // FP8_BLOCK), -(-columns // FP8_BLOCK)):
        return Quantized(values, scales.repeat_interleave(FP8_BLOCK, -2)[..., :rows, :])
    if scales.numel() != 1 and scales.shape != (*experts, rows, 1):
        raise EngineError(f"the scales of {name} are {list(scales.shape)}: not for each row, nor for each block")
    return Quantized(values, scales.expand(*experts, rows, 1))


def cut(matrix: Quantized, rows: slice, columns: slice) -> Quantized:
    """The columns start at a block's edge."""
    blocks = slice(columns.start // FP8_BLOCK, -(-columns.stop // FP8_BLOCK)) if matrix.in_blocks else slice(None)
    return Quantized(matrix.values[rows, columns], matrix.scales[rows, blocks])


def moved(x: Matrix, device: torch.device) -> Matrix:
    return x.to(device) if isinstance(x, Tensor) else Quantized(x.values.to(device), x.scales.to(device))


def plain(x: Matrix, device: torch.device) -> Tensor:
    x = moved(x, device)
    return x if isinstance(x, Tensor) else twins.dequantize(x)


def copy(target: Matrix, source: Matrix) -> None:
    """Converts on the way if only one of them is in FP8."""
    if isinstance(target, Tensor):
        target.copy_(source if isinstance(source, Tensor) else plain(source, target.device))
        return
    if isinstance(source, Tensor):
        source = twins.quantize(source.to(target.values.device))
    target.values.copy_(source.values)
    target.scales.copy_(source.scales)
