"""A layer's norms and matrix products."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batchgen.engine.kernels.arguments import (
    FP8,
    FP8_MAX,
    Matrix,
    Quantized,
    Routing,
    Update,
)
from batchgen.engine.request import FP8_BLOCK


def quantize(x: Tensor) -> Quantized:
    """With one scale for each row, so that rows do not affect each other."""
    scales = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / FP8_MAX
    return Quantized((x / scales).clamp(-FP8_MAX, FP8_MAX).to(FP8), scales, x.dtype)


def dequantize(x: Quantized) -> Tensor:
    scales = x.scales.repeat_interleave(FP8_BLOCK, -1)[..., : x.shape[-1]] if x.in_blocks else x.scales
    return x.values.float() * scales


def rms_norm(x: Tensor, weight: Tensor, eps: float, update: Update | None = None, in_fp8: bool = False) -> Any:
    """[tokens, width] to the same. The update is first added to x, in place."""
    if update:
        x += update.values if update.norm is None else rms_norm(update.values, update.norm, eps)
    normed = F.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)
    return quantize(normed) if in_fp8 else normed


def product(x: Matrix, weight: Matrix, bias: Tensor | None = None) -> Tensor:
    """[tokens, depth] by [width, depth] to [tokens, width]. If the weight is in FP8, so is x, or it becomes so."""
    if isinstance(weight, Tensor):
        assert isinstance(x, Tensor)
        in_training = x.requires_grad or weight.requires_grad
        if x.is_cpu and x.dtype == torch.float32 and not in_training and torch.backends.mkldnn.is_available():
            # oneDNN's, as torch.compile calls it. On AMD's processors it is twice as fast as F.linear's MKL.
            return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")  # type: ignore[no-any-return]
        return F.linear(x, weight, bias)
    x = quantize(x) if isinstance(x, Tensor) else x
    return F.linear(dequantize(x), dequantize(weight), None if bias is None else bias.float()).to(x.dtype)


def add_product(stream: Tensor, x: Tensor, weight: Tensor) -> None:
    stream += product(x, weight)


def gated_product(x: Matrix, weight: Matrix, gelu: bool = False) -> Tensor:
    """[tokens, hidden] to silu(gate) * up, [tokens, inner]. Gate and up alternate in weight, [2 * inner, hidden]."""
    gate, up = product(x, weight).unflatten(1, (-1, 2)).float().unbind(2)
    return ((F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)) * up).to(x.dtype)


def add_experts(stream: Tensor, x: Tensor, routing: Routing, gate_up: Matrix, down: Matrix) -> None:
    """Add to the stream each token's likeliest experts' outputs, by their shares. The weights lead with the expert."""
    shares, chosen = F.linear(x, routing.weight).float().softmax(1).sort(descending=True, stable=True)
    shares, chosen = shares[:, : routing.top_k], chosen[:, : routing.top_k]
    shares = shares / shares.sum(1, keepdim=True) if routing.normalize else shares
    total = stream.float()
    for expert in chosen.unique().tolist():
        tokens, nth = (chosen == expert).nonzero().T
        total[tokens] += shares[tokens, nth, None] * product(gated_product(x[tokens], gate_up[expert]), down[expert])
    stream.copy_(total)
