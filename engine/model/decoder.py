"""The Llama, Qwen2 and Qwen3 decoder, in two halves so that only sampled tokens pay for the end of the last layer."""

from collections.abc import Callable
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from batchgen.engine.kernels.arguments import Batch
from batchgen.engine.model.shape import Shape
from batchgen.engine.model.weights import Layer, Weights


class Decoder:
    def __init__(self, shape: Shape, weights: Weights, rope: Tensor, kernels: ModuleType) -> None:
        self.shape = shape
        self.weights = weights
        self.rope = rope
        self.kernels = kernels

    def forward(
        self,
        ids: Tensor,
        stream: Tensor,
        cache: Tensor,
        batch: Batch,
        attend: Callable[[Tensor, Tensor], None],
        taps: tuple[int, ...],
    ) -> list[Tensor]:
        """Run up to the last layer's attention, which is left in `batch.parts`. Returns the input of each of `taps`.

        ids: [tokens]; stream: [tokens, hidden], overwritten with the residual stream;
        cache: [layers, slots, kv heads, 2, head_dim].
        """
        shape, kernels = self.shape, self.kernels
        torch.index_select(self.weights.embedding, 0, ids, out=stream)
        tapped = {}
        for index, (layer, layer_cache) in enumerate(zip(self.weights.layers, cache, strict=True)):
            if index in taps:
                tapped[index] = stream.clone()
            normed = kernels.rms_norm(stream, layer.attention_norm, shape.eps)
            qkv = F.linear(normed, layer.qkv, layer.qkv_bias).unflatten(1, (-1, shape.head_dim))
            kernels.rope_and_store(qkv, layer_cache, self.rope, layer.qk_norms, shape.eps, batch)
            attend(qkv[:, : shape.heads], layer_cache)
            if layer is not self.weights.layers[-1]:
                finish_layer(kernels, layer, stream, batch.parts[: len(ids)], shape.eps)
        return [tapped[index] for index in taps]

    def finish(self, stream: Tensor, attention: Tensor) -> Tensor:
        """The final states, [draws, hidden], of tokens picked from what `forward` left."""
        finish_layer(self.kernels, self.weights.layers[-1], stream, attention, self.shape.eps)
        states: Tensor = self.kernels.rms_norm(stream, self.weights.norm, self.shape.eps)
        return states

    def logits(self, states: Tensor) -> Tensor:
        return F.linear(states, self.weights.head)


def finish_layer(kernels: ModuleType, layer: Layer, stream: Tensor, attention: Tensor, eps: float) -> None:
    """All that follows attention, in place. Each product adds itself to the stream, which saves a pass over memory."""
    stream.addmm_(attention.flatten(1), layer.out.T)
    if layer.out_bias is not None:
        stream += layer.out_bias
    stream.addmm_(kernels.gated_product(kernels.rms_norm(stream, layer.mlp_norm, eps), layer.gate_up), layer.down.T)
