"""A model's sizes, from its config.json."""

from dataclasses import dataclass, replace
from typing import Any

from batchgen.engine.request import EngineError


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    inner: int  # of the MLP, or of each expert
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    eps: float
    tied: bool
    qkv_bias: bool
    out_bias: bool
    qk_norm: bool
    experts: int = 0
    chosen_experts: int = 0  # for each token
    normalize_experts: bool = False  # the chosen ones' shares add up to 1

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Shape":
        """Where a key is missing, the default is that of transformers."""
        family, hidden, heads = config["model_type"], config["hidden_size"], config["num_attention_heads"]
        bias = bool(config.get("attention_bias")) and family in ("llama", "qwen3", "qwen3_moe")
        experts = {"mixtral": (8, 2), "qwen3_moe": (128, 8)}.get(family)
        return cls(
            layers=config["num_hidden_layers"],
            hidden=hidden,
            inner=config.get("moe_intermediate_size", 768) if family == "qwen3_moe" else config["intermediate_size"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_dim=config.get("head_dim") or (128 if family == "qwen3" else hidden // heads),
            vocab=config["vocab_size"],
            eps=config.get("rms_norm_eps", 1e-5 if family == "mixtral" else 1e-6),
            tied=config.get("tie_word_embeddings", False),
            qkv_bias=bias or family == "qwen2",
            out_bias=bias,
            qk_norm=family in ("qwen3", "qwen3_moe"),
            experts=config.get("num_experts", config.get("num_local_experts", experts[0])) if experts else 0,
            chosen_experts=config.get("num_experts_per_tok", experts[1]) if experts else 0,
            normalize_experts=config.get("norm_topk_prob", family == "mixtral"),
        )

    @property
    def kv_size(self) -> int:
        """Numbers in one slot, over all layers."""
        return self.layers * self.kv_heads * 2 * self.head_dim

    def split(self, ranks: int) -> "Shape":
        """What one of `ranks` holds. With more ranks than KV heads, several hold the same one."""
        if self.heads % ranks or self.inner % ranks or (self.kv_heads % ranks and ranks % self.kv_heads):
            raise EngineError(
                f"--tensor-parallel {ranks} does not divide a model with {self.heads} heads, {self.kv_heads} KV heads "
                f"and an MLP of {self.inner}"
            )
        return replace(
            self, heads=self.heads // ranks, kv_heads=max(self.kv_heads // ranks, 1), inner=self.inner // ranks
        )
