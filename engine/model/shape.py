"""The sizes and features of a model that the fused decoder takes, from its config.json."""

from dataclasses import dataclass, replace

from batchgen.engine.attention.heads import DeltaHeads, Heads
from batchgen.engine.model.families import Config, layer_types, text_config, traits_of
from batchgen.engine.request import EngineError


@dataclass(frozen=True)
class Shape:
    layer_types: tuple[str, ...]
    hidden: int
    inner: int  # of the MLP, or of each expert
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    eps: float
    tied: bool
    score_scale: float
    window: int  # of the sliding layers
    score_cap: float  # 0 for none
    logit_cap: float
    qkv_bias: bool
    out_bias: bool
    qk_norm: bool
    attention_gate: bool  # a sigmoid of a fourth projection scales attention's result
    centered_norms: bool  # a checkpoint holds their weights less 1
    post_norms: bool  # on what attention and the MLP add to the stream
    gelu: bool  # in place of SiLU
    scaled_embedding: bool  # by the root of `hidden`
    experts: int
    chosen_experts: int  # for each token
    normalize_experts: bool  # the chosen ones' shares add up to 1
    shared_inner: int  # of an expert that every token takes
    delta: DeltaHeads | None

    @classmethod
    def of(cls, config: Config) -> "Shape":
        text = text_config(config)
        try:
            return cls._of(text, traits_of(text))
        except KeyError as error:
            raise EngineError(f"the model's config.json has no {error.args[0]}") from None

    @classmethod
    def _of(cls, text: Config, traits: set[str]) -> "Shape":
        hidden, heads, kinds = text["hidden_size"], text["num_attention_heads"], tuple(layer_types(text))
        head_dim = text.get("head_dim") or hidden // heads
        bias, experts = "attention_bias" in traits and bool(text.get("attention_bias")), "experts" in traits
        delta = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
        return cls(
            layer_types=kinds,
            hidden=hidden,
            inner=(experts and text.get("moe_intermediate_size")) or text["intermediate_size"],
            heads=heads,
            kv_heads=text.get("num_key_value_heads") or heads,
            head_dim=head_dim,
            vocab=text["vocab_size"],
            eps=float(text.get("rms_norm_eps", 1e-6)),
            tied=text.get("tie_word_embeddings", False),
            score_scale=(text["query_pre_attn_scalar"] if "post_norms" in traits else head_dim) ** -0.5,
            window=text.get("sliding_window") or 0,
            score_cap=("score_cap" in traits and text.get("attn_logit_softcapping")) or 0,
            logit_cap=("logit_cap" in traits and text.get("final_logit_softcapping")) or 0,
            qkv_bias=bias or "qkv_bias" in traits,
            out_bias=bias,
            qk_norm="qk_norm" in traits,
            attention_gate="attention_gate" in traits,
            centered_norms="centered_norms" in traits,
            post_norms="post_norms" in traits,
            gelu="gelu" in traits,
            scaled_embedding="scaled_embedding" in traits,
            experts=(text.get("num_experts") or text["num_local_experts"]) if experts else 0,
            chosen_experts=text["num_experts_per_tok"] if experts else 0,
            normalize_experts="normalized_experts" in traits or bool(text.get("norm_topk_prob")),
            shared_inner=text["shared_expert_intermediate_size"] if "shared_expert" in traits else 0,
            delta=DeltaHeads(*(text[f"linear_{key}"] for key in delta)) if "linear_attention" in kinds else None,
        )

    def attention_heads(self, max_context: int) -> tuple[Heads, ...]:
        """Of each layer that attends."""
        full = Heads(self.heads, self.kv_heads, self.head_dim, self.score_scale, cap=self.score_cap)
        sliding = replace(full, window=self.window) if self.window < max_context else full
        kinds = [kind for kind in self.layer_types if kind != "linear_attention"]
        return tuple(sliding if kind == "sliding_attention" else full for kind in kinds)

    def split(self, ranks: int) -> "Shape":
        """What one of `ranks` holds. With more ranks than KV heads, several hold the same one."""
        delta = self.delta
        whole = [self.heads, self.inner, self.shared_inner, delta.key_count if delta else 0]
        if any(count % ranks for count in whole) or (self.kv_heads % ranks and ranks % self.kv_heads):
            raise EngineError(
                f"--tensor-parallel {ranks} does not divide a model with {self.heads} heads, {self.kv_heads} KV heads "
                f"{f'and {delta.key_count} linear key heads ' if delta else ''}and an MLP of {self.inner}"
            )
        return replace(
            self,
            heads=self.heads // ranks,
            kv_heads=max(self.kv_heads // ranks, 1),
            inner=self.inner // ranks,
            shared_inner=self.shared_inner // ranks,
            delta=delta and replace(delta, key_count=delta.key_count // ranks, value_count=delta.value_count // ranks),
        )
