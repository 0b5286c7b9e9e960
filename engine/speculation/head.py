"""An EAGLE head: one decoder layer that reads a token together with the target's state at the token before it."""

from dataclasses import dataclass
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from batchgen.engine.model.layer import Layer
from batchgen.engine.model.shape import Shape


@dataclass(frozen=True)
class Head:
    """H is the hidden size. EAGLE-1 has no taps, and of all the norms only its layer's `mlp_norm`."""

    shape: Shape  # of one layer; `vocab` counts the tokens that it can draft
    rope: Tensor
    taps: tuple[int, ...]  # the target's layers whose input it reads; with none, it reads the target's final state
    embedding: Tensor  # [target vocabulary, H]
    fc: Tensor  # [H, taps * H], or for EAGLE-1 [H, 2H] over the embedding and the state
    layer: Layer  # `qkv` takes 2H in EAGLE-3, the embedding first, and `attention_norm` is the embedding's
    output: Tensor  # [draft vocabulary, H]
    target_ids: Tensor | None = None  # [draft vocabulary] int32, if the vocabulary is not the target's
    fc_bias: Tensor | None = None
    joint_tap_norm: Tensor | None = None  # [taps * H]
    tap_norms: Tensor | None = None  # [taps, H]
    state_norm: Tensor | None = None
    output_norm: Tensor | None = None
    norm_before_residual: bool = False
    passes_on_normed: bool = False  # the next draft reads the state after `output_norm`

    def features(self, kernels: ModuleType, tapped: list[Tensor]) -> Tensor:
        """The target's state, [tokens, H], from its taps."""
        if self.joint_tap_norm is not None:
            joint = kernels.rms_norm(torch.cat(tapped, -1), self.joint_tap_norm, self.shape.eps)
            tapped = [tap.contiguous() for tap in joint.chunk(len(tapped), -1)]
        if self.tap_norms is not None:
            tapped = [kernels.rms_norm(*pair, self.shape.eps) for pair in zip(tapped, self.tap_norms, strict=True)]
        return F.linear(torch.cat(tapped, -1), self.fc, self.fc_bias)

    def enter(self, kernels: ModuleType, ids: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The queries, keys and values, [tokens, heads + 2 * kv heads, head_dim], and the residual stream."""
        x, eps = F.embedding(ids, self.embedding), self.shape.eps
        if self.taps:
            normed = kernels.rms_norm(state, self.state_norm, eps)
            x = torch.cat([kernels.rms_norm(x, self.layer.attention_norm, eps), normed], -1)
            stream = normed if self.norm_before_residual else state
        else:
            x = stream = F.linear(torch.cat([x, state], -1), self.fc, self.fc_bias)
        return kernels.product(x, self.layer.qkv, self.layer.qkv_bias).unflatten(-1, (-1, self.shape.head_dim)), stream

    def leave(self, kernels: ModuleType, stream: Tensor) -> tuple[Tensor, Tensor]:
        """From the stream after the layer: the logits, and the state that the next draft reads."""
        normed = stream if self.output_norm is None else kernels.rms_norm(stream, self.output_norm, self.shape.eps)
        return F.linear(normed, self.output), normed if self.passes_on_normed else stream
