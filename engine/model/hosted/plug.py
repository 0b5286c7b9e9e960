"""Where transformers' attention interface meets the engine's attention."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from batchgen.engine.attention.attention import Attention
from batchgen.engine.attention.heads import Heads
from batchgen.engine.kernels.arguments import Batch

# transformers builds no mask for an implementation that has no mask function.
IMPLEMENTATION = "batchgen"


class Plug:
    """Every module of a model holds the same one, since not every family hands its keywords down to attention."""

    attend: Callable[..., Tensor]  # for the pass under way

    def __init__(self, model: Any) -> None:
        for module in model.modules():
            module.batchgen_plug = self


def call_plug(module: Any, *arguments: Any, **options: Any) -> tuple[Tensor, None]:
    return module.batchgen_plug.attend(*arguments, **options), None


AttentionInterface.register(IMPLEMENTATION, call_plug)


class StepAttention:
    """One step's calls. They are told apart by their order, as a module may attend twice or serve several layers."""

    def __init__(self, layers: tuple[Heads, ...], attention: Attention, batch: Batch, kernels: ModuleType) -> None:
        self._layers, self._attention, self._batch, self._kernels = enumerate(layers), attention, batch, kernels

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, *_: Any, s_aux: Tensor | None = None, **__: Any) -> Tensor:
        """From [1, heads or kv heads, tokens, dim] to [1, tokens, heads, the dim of v]."""
        layer, heads = next(self._layers)
        given = [x[0].transpose(0, 1) for x in ((q, k, v) if heads.reads is None else (q,))]
        padded = [x if x.shape[2] == heads.dim else F.pad(x, (0, heads.dim - x.shape[2])) for x in given]
        qkv = torch.cat(padded, 1).to(self._attention.last_result.dtype).contiguous()
        if heads.reads is None:
            self._kernels.rope_and_store(qkv, self._attention.caches[layer], None, None, 0.0, self._batch)
        result = self._attention(layer, qkv[:, : heads.count], self._batch, s_aux)
        # A copy, because the family may still hold it at the next call.
        return result[None, :, :, : v.shape[3]].to(v.dtype, copy=True, memory_format=torch.contiguous_format)
