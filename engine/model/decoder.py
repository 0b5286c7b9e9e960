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
        self, ids: Tensor, stream: Tensor, cache: Tensor, batch: Batch, attend: Callable[[Tensor, Tensor], None]
    ) -> None:
        """Run up to the last layer's attention, which is left in `batch.parts`.

        ids: [tokens]; stream: [tokens, hidden], overwritten with the residual stream;
        cache: [layers, slots, kv heads, 2, head_dim].
        """
        shape, kernels = self.shape, self.kernels
        torch.index_select(self.weights.embedding, 0, ids, out=stream)
        for layer, layer_cache in zip(self.weights.layers, cache, strict=True):
            normed = kernels.rms_norm(stream, layer.attention_norm, shape.eps)
            qkv = F.linear(normed, layer.qkv, layer.qkv_bias).unflatten(1, (-1, shape.head_dim))
            kernels.rope_and_store(qkv, layer_cache, self.rope, layer.qk_norms, shape.eps, batch)
            attend(qkv[:, : shape.heads], layer_cache)
            if layer is not self.weights.layers[-1]:
                self._finish_layer(layer, stream, batch.parts[: len(ids)])

    def finish(self, stream: Tensor, attention: Tensor) -> Tensor:
        """The final states, [draws, hidden], of tokens picked from what `forward` left."""
        self._finish_layer(self.weights.layers[-1], stream, attention)
        states: Tensor = self.kernels.rms_norm(stream, self.weights.norm, self.shape.eps)
        return states

    def logits(self, states: Tensor) -> Tensor:
        return F.linear(states, self.weights.head)

    def _finish_layer(self, layer: Layer, stream: Tensor, attention: Tensor) -> None:
        # Each product adds itself to the stream, which saves a pass over memory.
        stream.addmm_(attention.flatten(1), layer.out.T)
        if layer.out_bias is not None:
            stream += layer.out_bias
        normed = self.kernels.rms_norm(stream, layer.mlp_norm, self.shape.eps)
        stream.addmm_(self.kernels.gated_product(normed, layer.gate_up), layer.down.T)
