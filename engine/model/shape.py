"""A model's sizes and RoPE table, from its transformers config."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    eps: float
    tied: bool
    qkv_bias: bool
    out_bias: bool
    qk_norm: bool

    @classmethod
    def of(cls, config: Any) -> "Shape":
        bias = getattr(config, "attention_bias", False) and config.model_type != "qwen2"
        return cls(
            layers=config.num_hidden_layers,
            hidden=config.hidden_size,
            inner=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
            vocab=config.vocab_size,
            eps=config.rms_norm_eps,
            tied=config.tie_word_embeddings,
            qkv_bias=bias or config.model_type == "qwen2",
            out_bias=bias,
            qk_norm=config.model_type == "qwen3",
        )

    @property
    def kv_size(self) -> int:
        """Numbers in one slot, over all layers."""
        return self.layers * self.kv_heads * 2 * self.head_dim

    @property
    def matrix_size(self) -> int:
        """Weights that a sampled token is multiplied by."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        return self.hidden * (self.layers * (attention + 3 * self.inner) + self.vocab)


def rope_table(config: Any, head_dim: int, positions: int, device: torch.device) -> Tensor:
    """[positions, head_dim] in float32: the cosines, then the sines."""
    kind = config.rope_parameters["rope_type"]
    if kind == "default":  # the one kind that transformers keeps in each model's own file
        frequencies, gain = 1 / config.rope_parameters["rope_theta"] ** (torch.arange(0, head_dim, 2) / head_dim), 1.0
    else:
        frequencies, gain = ROPE_INIT_FUNCTIONS[kind](config)
    angles = torch.arange(positions, device=device)[:, None] * frequencies.to(device)
    return torch.cat([angles.cos(), angles.sin()], 1) * gain
