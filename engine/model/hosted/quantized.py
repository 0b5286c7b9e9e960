"""FP8 for the linear layers of transformers' model, through the engine's own product."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from batchgen.engine.kernels.arguments import Matrix, Quantized
from batchgen.engine.model import fp8
from batchgen.engine.model.hosted.config import Unsupported
from batchgen.engine.model.hosted.halves import Halves, decoder_layers


def set_aside_linears(halves: Halves) -> dict[str, nn.Linear]:
    """Those that may be in FP8, by their weight's name. For the probe, all of one shape share a weight."""
    layers = decoder_layers(halves.decoder)
    if any("expert" in name for name, _ in layers.named_parameters()):
        raise Unsupported("in FP8, experts run only in the fused decoder; use the unquantised model")
    plain = {part for part in layers.modules() if type(part) is nn.Linear}
    linears = {
        f"{name}.weight": part
        for name, part in halves.model.named_modules()
        if part in plain and not any(side % fp8.ALIGNMENT for side in part.weight.shape)
    }
    if not linears:
        raise Unsupported("it has no linear layers that can be in FP8")
    shared: dict[torch.Size, Tensor] = {}
    for linear in linears.values():
        linear.weight = shared.setdefault(linear.weight.shape, linear.weight)
    return linears


def give_weights(linears: dict[str, Any], stored: dict[str, Matrix], quantize: bool, kernels: ModuleType) -> None:
    """Each gets its own: in FP8 with `quantize`, or if it is so in the checkpoint."""
    for name, linear in linears.items():
        weight, source = linear.weight, stored.get(name)
        del linear.weight
        if quantize or isinstance(source, Quantized):
            in_blocks = isinstance(source, Quantized) and source.in_blocks
            linear.weight = replace(fp8.empty_fp8(weight.shape, in_blocks, weight.device), dtype=weight.dtype)
            linear.forward = partial(_forward, kernels.product, linear)
            fp8.copy(linear.weight, weight)
        else:
            linear.weight = nn.Parameter(weight.clone(), requires_grad=False)


def _forward(product: Callable[..., Tensor], linear: nn.Linear, x: Tensor) -> Tensor:
    return product(x.flatten(0, -2).contiguous(), linear.weight, linear.bias).unflatten(0, x.shape[:-1])
