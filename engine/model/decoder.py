"""The decoder of every family, in two halves so that only sampled tokens pay for the end of the last layer."""

from collections.abc import Callable
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from batchgen.engine.kernels.arguments import Batch
from batchgen.engine.model.group import ALONE, Group
from batchgen.engine.model.weights import Layer, Weights


class Decoder:
    def __init__(self, weights: Weights, rope: Tensor, kernels: ModuleType, group: Group) -> None:
        self.shape = weights.shape  # of this rank's slice
        self.group = group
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
        self._embed(ids, stream)
        tapped = {}
        for index, (layer, layer_cache) in enumerate(zip(self.weights.layers, cache, strict=True)):
            if index in taps:
                tapped[index] = stream.clone()
            normed = kernels.rms_norm(stream, layer.attention_norm, shape.eps)
            qkv = F.linear(normed, layer.qkv, layer.qkv_bias).unflatten(1, (-1, shape.head_dim))
            kernels.rope_and_store(qkv, layer_cache, self.rope, layer.qk_norms, shape.eps, batch)
            attend(qkv[:, : shape.heads], layer_cache)
            if layer is not self.weights.layers[-1]:
                finish_layer(kernels, layer, stream, batch.parts[: len(ids)], shape.eps, self.group)
        return [tapped[index] for index in taps]

    def finish(self, stream: Tensor, attention: Tensor) -> Tensor:
        """The final states, [draws, hidden], of tokens picked from what `forward` left."""
        finish_layer(self.kernels, self.weights.layers[-1], stream, attention, self.shape.eps, self.group)
        states: Tensor = self.kernels.rms_norm(stream, self.weights.norm, self.shape.eps)
        return states

    def logits(self, states: Tensor) -> Tensor:
        logits = F.linear(states, self.weights.head)
        return logits if len(self.weights.head) == self.shape.vocab else self.group.side_by_side(logits)

    def _embed(self, ids: Tensor, stream: Tensor) -> None:
        held = len(self.weights.embedding)
        if held == self.shape.vocab:
            torch.index_select(self.weights.embedding, 0, ids, out=stream)
        else:
            stream[:] = torch.where((ids // held == self.group.rank)[:, None], self.weights.embedding[ids % held], 0)
            self.group.sum(stream)


def finish_layer(
    kernels: ModuleType, layer: Layer, stream: Tensor, attention: Tensor, eps: float, group: Group = ALONE
) -> None:
    """All that follows attention, in place. Each product adds itself to the stream, which saves a pass over memory."""
    if layer.out_bias is not None:
        stream += layer.out_bias
    group.begin_sum(stream)
    stream.addmm_(attention.flatten(1), layer.out.T)
    group.sum(stream)
    normed = kernels.rms_norm(stream, layer.mlp_norm, eps)
    group.begin_sum(stream)
    if layer.routing:
        kernels.add_experts(stream, normed, layer.routing, layer.gate_up, layer.down)
    else:
        stream.addmm_(kernels.gated_product(normed, layer.gate_up), layer.down.T)
    group.sum(stream)
