"""The fused decoder, in two halves so that only sampled tokens pay for the end of the last layer."""

from itertools import count
from pathlib import Path
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from batchgen.engine.attention.attention import Attention
from batchgen.engine.attention.recurrence import Recurrence
from batchgen.engine.kernels.arguments import Batch, Matrix, Quantized, Update
from batchgen.engine.model.checkpoint import read_checkpoint
from batchgen.engine.model.families import Config, architecture_of, text_config
from batchgen.engine.model.files import fetch_weights
from batchgen.engine.model.group import ALONE, Group
from batchgen.engine.model.layer import Layer
from batchgen.engine.model.quantization import quantization_of
from batchgen.engine.model.room import check_room
from batchgen.engine.model.rope import rope_table
from batchgen.engine.model.shape import Shape
from batchgen.engine.model.weights import Weights
from batchgen.engine.request import EngineOptions


class Decoder:
    """A `Model`."""

    def __init__(self, options: EngineOptions, config: Config, like: Tensor, kernels: ModuleType, group: Group) -> None:
        self.kernels, self.group = kernels, group
        self._whole, text = Shape.of(config), text_config(config)
        self._only_embeds = architecture_of(config).endswith("Model")
        in_fp8 = bool(options.quantize or quantization_of(config))
        num_weights = Weights(self._whole, like.to("meta"), group).count_most()
        check_room(num_weights, like.device, like.dtype, in_fp8, can_split=True)
        checkpoint = None if options.random_weights else read_checkpoint(fetch_weights(options), self._whole)
        self.weights = Weights(self._whole, like, group, bool(options.quantize), checkpoint)
        self.weights.randomize() if checkpoint is None else self.weights.load(checkpoint, self._only_embeds)
        self.has_output_head = self.weights.has_head
        self.embedding, self.output = self.weights.embedding, self.weights.head
        self.shape = shape = self.weights.shape  # of this rank's slice
        self.hidden, self.vocab = shape.hidden, shape.vocab
        self._embedding_scale = torch.tensor(shape.hidden**0.5).to(like.dtype).item()  # rounded as in training
        self.max_context: int = options.max_context or text["max_position_embeddings"]
        self.heads = shape.attention_heads(self.max_context)
        delta_layers = shape.layer_types.count("linear_attention")
        self.recurrence = Recurrence(shape.delta, delta_layers, like, kernels) if shape.delta else None
        self._ropes = {
            kind: rope_table(text, shape.head_dim, self.max_context, like.device, kind)
            for kind in {*shape.layer_types} - {"linear_attention"}
        }

    def load(self, files: list[Path]) -> None:
        self.weights.load(read_checkpoint(files, self._whole), self._only_embeds)
        self.has_output_head = self.weights.has_head

    def forward(
        self, ids: Tensor, stream: Tensor, batch: Batch, attention: Attention, taps: tuple[int, ...]
    ) -> list[Tensor]:
        shape, kernels, layers = self.shape, self.kernels, self.weights.layers
        self._embed(ids, stream)
        attending, recurring, tapped, update = count(), count(), {}, None
        for index, (layer, kind) in enumerate(zip(layers, shape.layer_types, strict=True)):
            in_fp8 = isinstance(layer.qkv, Quantized) and not layer.delta
            normed = kernels.rms_norm(stream, layer.attention_norm, shape.eps, update, in_fp8)
            if index in taps:
                tapped[index] = stream.clone()
            qkv = kernels.product(normed, layer.qkv, layer.qkv_bias)
            if layer.delta:
                mixed = self._recur(next(recurring), layer, normed, qkv)
            else:
                mixed = self._attend(next(attending), layer, qkv, self._ropes[kind], batch, attention)
            if layer is not layers[-1] or layer.delta:
                update = finish_layer(kernels, layer, stream, mixed, shape, self.group)
        if layers[-1].delta and update:
            stream += update.values
        return [tapped[index] for index in taps]

    def finish(self, stream: Tensor, attended: Tensor) -> Tensor:
        last = self.weights.layers[-1]
        update = None if last.delta else finish_layer(self.kernels, last, stream, attended, self.shape, self.group)
        states: Tensor = self.kernels.rms_norm(stream, self.weights.norm, self.shape.eps, update)
        return states

    def logits(self, states: Tensor) -> Tensor:
        logits: Tensor = self.kernels.product(states, self.output)
        if cap := self.shape.logit_cap:
            logits.div_(cap).tanh_().mul_(cap)
        return logits if len(self.output) == self.vocab else self.group.side_by_side(logits)

    def _embed(self, ids: Tensor, stream: Tensor) -> None:
        held = len(self.embedding)
        if held == self.vocab:
            torch.index_select(self.embedding, 0, ids, out=stream)
        else:
            stream[:] = torch.where((ids // held == self.group.rank)[:, None], self.embedding[ids % held], 0)
            self.group.sum(stream)
        if self.shape.scaled_embedding:
            stream *= self._embedding_scale

    def _attend(self, nth: int, layer: Layer, qkv: Tensor, rope: Tensor, batch: Batch, attention: Attention) -> Tensor:
        shape = self.shape
        qkv, own = qkv.unflatten(1, (-1, shape.head_dim)), shape.heads + 2 * shape.kv_heads
        self.kernels.rope_and_store(qkv[:, :own], attention.caches[nth], rope, layer.qk_norms, shape.eps, batch)
        attended = attention(nth, qkv[:, : shape.heads], batch)
        return attended.mul_(qkv[:, own:].sigmoid()) if shape.attention_gate else attended

    def _recur(self, nth: int, layer: Layer, normed: Tensor, qkv: Tensor) -> Tensor:
        delta, recurrence = layer.delta, self.recurrence
        assert delta and recurrence
        written, fading = F.linear(normed, delta.rates).float().chunk(2, 1)
        log_kept = F.softplus(fading + delta.fade_bias) * -delta.log_fade_scale.exp()
        channels = len(delta.convolution)
        read = recurrence(nth, qkv[:, :channels], delta.convolution, log_kept, written.sigmoid())
        mixed: Tensor = self.kernels.gated_norm(read, qkv[:, channels:], delta.norm, self.shape.eps)
        return mixed


def finish_layer(
    kernels: ModuleType, layer: Layer, stream: Tensor, mixed: Tensor, shape: Shape, group: Group = ALONE
) -> Update | None:
    """All that follows attention. Returns what the next norm has yet to add to the stream."""

    def add(x: Tensor, weight: Matrix, nth: int, bias: Tensor | None = None) -> Update | None:
        if isinstance(weight, Tensor) and layer.post_norms is None:
            if bias is not None:
                stream.add_(bias)
            group.begin_sum(stream)
            kernels.add_product(stream, x, weight)
            group.sum(stream)
            return None
        values = kernels.product(x, weight, None if group.rank else bias)
        group.sum(values)
        return Update(values, None if layer.post_norms is None else layer.post_norms[nth])

    update = add(mixed.flatten(1), layer.out, 0, layer.out_bias)
    in_fp8 = isinstance(layer.gate_up, Quantized) and not layer.routing
    normed = kernels.rms_norm(stream, layer.mlp_norm, shape.eps, update, in_fp8)
    if not layer.routing:
        return add(kernels.gated_product(normed, layer.gate_up, shape.gelu), layer.down, 1)
    group.begin_sum(stream)
    kernels.add_experts(stream, normed, layer.routing, layer.gate_up, layer.down)
    if shared := layer.shared:
        output = kernels.product(kernels.gated_product(normed, shared.gate_up), shared.down)
        stream.addcmul_(output, F.linear(normed, shared.share).sigmoid())
    group.sum(stream)
    return None
