"""Which checkpoints the decoder runs. Imports no torch, so a job can ask before it loads anything."""

from collections.abc import Mapping
from typing import Any

from batchgen.engine.request import EngineError

FAMILIES = ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe")
ARCHITECTURES = tuple(family + head for head in ("ForCausalLM", "Model") for family in FAMILIES)  # a Model only embeds
# The kinds left out change with the sequence's length, which would tie a cached prefix to one row.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
REQUIRED = (
    "model_type",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "vocab_size",
    "max_position_embeddings",
)


def check_supported(config: Mapping[str, Any]) -> None:
    """Refuse, by name, whatever in a config.json the decoder would not compute as transformers does."""
    architecture = (config.get("architectures") or [config.get("model_type", "unnamed")])[0]
    if architecture not in ARCHITECTURES:
        raise EngineError(f"the architecture {architecture} is not supported; use a {', '.join(FAMILIES)} model")
    if quantization := config.get("quantization_config"):
        method = quantization.get("quant_method", "unnamed")
        raise EngineError(f"checkpoints quantised with {method} are not supported; use the unquantised model")
    rope = rope_settings(config)
    features = {
        "RoPE scaling": (rope["rope_type"], ROPE_TYPES),
        "partial_rotary_factor": (rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1)), (1,)),
        "RoPE mscale_all_dim": (rope.get("mscale_all_dim"), (None, 0)),
        "hidden_act": (config.get("hidden_act", "silu"), ("silu",)),
        "use_sliding_window": (bool(config.get("use_sliding_window")), (False,)),
        "sliding_window": (_window(config), (None,)),
        "mlp_only_layers": (config.get("mlp_only_layers") or [], ([],)),
        "decoder_sparse_step": (config.get("decoder_sparse_step", 1), (1,)),
        "is_causal": (config.get("is_causal", True), (True,)),
        "mlp_bias": (bool(config.get("mlp_bias")), (False,)),
    }
    for name, (value, supported) in features.items():
        if value not in supported:
            raise EngineError(f"{architecture} with {name} = {value} is not supported")
    if missing := [key for key in REQUIRED if key not in config]:
        raise EngineError(f"the model's config.json has no {missing[0]}")


def _window(config: Mapping[str, Any]) -> int | None:
    """Qwen's configs name a window that they do not use."""
    family = config.get("model_type")
    window = config.get("sliding_window", 4096 if family == "mistral" else None)
    hides_tokens = window and window < config.get("max_position_embeddings", 0)
    return window if family in ("mistral", "mixtral") and hides_tokens else None


def rope_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """In the current layout, whichever the config has."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return {
        "rope_type": rope.get("type", "default"),
        "rope_theta": config.get("rope_theta", 1e6 if config.get("model_type") == "mixtral" else 1e4),
        "original_max_position_embeddings": config.get("max_position_embeddings"),
        **rope,
    }
