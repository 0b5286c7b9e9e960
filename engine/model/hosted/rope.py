"""Fixes RoPE that changes with a sequence's length at the form it has for the job's whole context.

transformers takes that length from the largest position in the batch. A token's keys would then depend on its batch
mates, and a cached prefix on the row that first computed it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def fix_rope(decoder: nn.Module, context: int) -> None:
    for module in decoder.modules():
        kinds = str(getattr(module, "rope_type", ""))  # one, or one for each layer type
        if "dynamic" in kinds or "longrope" in kinds:
            module.forward = _Table(module.forward, context)


class _Table:
    def __init__(self, compute: Callable[..., Any], context: int) -> None:
        self._compute, self._context = compute, context
        self._tables: dict[str | None, Any] = {}  # cosines and sines, or one complex tensor, each [1, context, dim]

    def __call__(self, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
        if layer_type not in self._tables:
            positions = torch.arange(self._context, device=x.device)[None]
            self._tables[layer_type] = self._compute(x, positions, *([layer_type] if layer_type else []))
        table = self._tables[layer_type]
        return table[0, position_ids] if isinstance(table, Tensor) else tuple(part[0, position_ids] for part in table)
