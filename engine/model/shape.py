"""A model's sizes, from its config.json."""

from dataclasses import dataclass
from typing import Any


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
    def of(cls, config: dict[str, Any]) -> "Shape":
        """Where a key is missing, the default is that of transformers."""
        family, hidden, heads = config["model_type"], config["hidden_size"], config["num_attention_heads"]
        bias = bool(config.get("attention_bias")) and family != "qwen2"
        return cls(
            layers=config["num_hidden_layers"],
            hidden=hidden,
            inner=config["intermediate_size"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_dim=config.get("head_dim") or (128 if family == "qwen3" else hidden // heads),
            vocab=config["vocab_size"],
            eps=config.get("rms_norm_eps", 1e-6),
            tied=config.get("tie_word_embeddings", False),
            qkv_bias=bias or family == "qwen2",
            out_bias=bias,
            qk_norm=family == "qwen3",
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
