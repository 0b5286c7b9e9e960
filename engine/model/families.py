"""The families that the fused decoder takes, and what their configs mean."""

import re
from collections.abc import Mapping
from typing import Any

from batchgen.engine.request import EngineError

Config = Mapping[str, Any]

_GEMMA = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_GEMMA_TRAITS = {"attention_bias", "windows", "centered_norms", "post_norms", "gelu", "scaled_embedding", "logit_cap"}
_QWEN3_5 = {"head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4}
_QWEN3_5_TRAITS = {"attention_bias", "qk_norm", "centered_norms", "attention_gate", "partial_rope", "delta"}
# By model_type: a pattern for the stem of its architectures' names, its traits, and transformers' defaults for keys
# that published configs leave out.
FAMILIES: dict[str, tuple[str, set[str], Config]] = {
    "llama": ("Llama", {"attention_bias"}, {}),
    "mistral": ("Mistral3?", {"windows"}, {"sliding_window": 4096}),
    "mixtral": (
        "Mixtral",
        {"windows", "experts", "normalized_experts"},
        {"num_local_experts": 8, "num_experts_per_tok": 2, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
    ),
    "phi3": ("Phi3", {"windows", "partial_rope"}, {"rms_norm_eps": 1e-5}),
    "qwen2": ("Qwen2", {"qkv_bias"}, {}),
    "qwen3": ("Qwen3", {"attention_bias", "qk_norm"}, {"head_dim": 128}),
    "qwen3_moe": ("Qwen3Moe", {"attention_bias", "qk_norm", "experts"}, {}),
    "qwen3_5_text": ("Qwen3_5", _QWEN3_5_TRAITS, _QWEN3_5),
    "qwen3_5_moe_text": (
        "Qwen3_5Moe",
        _QWEN3_5_TRAITS | {"experts", "normalized_experts", "shared_expert"},
        _QWEN3_5,
    ),
    "gemma2": (
        "Gemma2",
        _GEMMA_TRAITS | {"score_cap"},
        _GEMMA | {"sliding_window_pattern": 2, "attn_logit_softcapping": 50, "final_logit_softcapping": 30},
    ),
    "gemma3_text": (
        "Gemma3",
        _GEMMA_TRAITS | {"qk_norm"},
        _GEMMA
        | {"vocab_size": 262208, "max_position_embeddings": 131072}
        | {"sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
    ),
}
ENDINGS = ("ForCausalLM", "ForConditionalGeneration", "Model", "TextModel")  # the last two only embed
ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # the others change with a sequence's length
ROPE_KEYS = {"llama3": {"low_freq_factor", "high_freq_factor"}}  # those that have no default


def architecture_of(config: Config) -> str:
    return str((config.get("architectures") or [config.get("model_type", "unnamed")])[0])


def text_config(config: Config) -> dict[str, Any]:
    """The text model's own keys, out of a multimodal config if it is one, with its family's defaults."""
    text = dict(config)
    if nested := config.get("text_config"):
        outer = {key: config[key] for key in ("tie_word_embeddings",) if key in config}
        text = {"model_type": f"{config.get('model_type')}_text", **nested, **outer}
    return {**FAMILIES.get(text.get("model_type", ""), ("", set(), {}))[2], **text}


def traits_of(text: Config) -> set[str]:
    return FAMILIES[text["model_type"]][1]


def layer_types(text: Config) -> list[str]:
    traits, count = traits_of(text), text["num_hidden_layers"]
    if "delta" in traits:
        other, period = "linear_attention", text["full_attention_interval"]
    elif "sliding_window_pattern" in FAMILIES[text["model_type"]][2]:
        other, period = "sliding_attention", text["sliding_window_pattern"]
    else:
        return ["sliding_attention" if "windows" in traits and text.get("sliding_window") else "full_attention"] * count
    return text.get("layer_types") or [other if (index + 1) % period else "full_attention" for index in range(count)]


def check_takes_drafts(config: Config) -> None:
    if not beyond_fused(config) and "linear_attention" in layer_types(text_config(config)):
        raise EngineError("a draft head cannot be used with a hybrid model, whose state cannot take back a draft")


def beyond_fused(config: Config) -> str | None:
    """What in a config.json the fused decoder would not compute as transformers does, if anything."""
    text, architecture = text_config(config), architecture_of(config)
    if text.get("model_type") not in FAMILIES:
        return f"model_type = {text.get('model_type')}"
    stem, traits, _ = FAMILIES[text["model_type"]]
    if not any(re.fullmatch(stem + ending, architecture) for ending in ENDINGS):
        return f"the architecture {architecture}"
    required = ["hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size", "max_position_embeddings"]
    required += ["intermediate_size"] * ("experts" not in traits)
    if missing := [key for key in required if key not in text]:
        return f"no {missing[0]}"
    key, activation = ("hidden_activation", "gelu_pytorch_tanh") if "gelu" in traits else ("hidden_act", "silu")
    kinds = set(layer_types(text))
    full, sliding = {"full_attention"}, {"sliding_attention"}
    mixes = (full, full | {"linear_attention"}) if "delta" in traits else (full, sliding, full | sliding)
    features: list[tuple[str, Any, Any]] = [
        (key, text.get(key, activation), (activation,)),
        ("layer_types", text.get("layer_types"), (None, layer_types(text))),
        ("layers of the types", kinds, mixes),
        ("use_sliding_window", bool(text.get("use_sliding_window")), (False,)),
        ("use_bidirectional_attention", bool(text.get("use_bidirectional_attention")), (False,)),
        ("is_causal", text.get("is_causal", True), (True,)),
        ("mlp_only_layers", text.get("mlp_only_layers") or [], ([],)),
        ("decoder_sparse_step", text.get("decoder_sparse_step", 1), (1,)),
        ("mlp_bias", bool(text.get("mlp_bias")), (False,)),
    ]
    for rope in (rope_settings(text, kind) for kind in kinds):
        part = rope["partial_rotary_factor"]
        features += [
            ("RoPE scaling", rope["rope_type"], ROPE_TYPES),
            ("LongRoPE", "long_factor" in rope, (False,)),  # Phi-3 has called it yarn too
            ("missing RoPE settings", sorted(ROPE_KEYS.get(rope["rope_type"], set()) - rope.keys()), ([],)),
            ("RoPE mscale_all_dim", rope.get("mscale_all_dim"), (None, 0)),
            ("partial_rotary_factor", part, (part if "partial_rope" in traits else 1,)),
        ]
    return next((f"{name} = {value}" for name, value, supported in features if value not in supported), None)


def rope_settings(text: Config, layer_type: str = "full_attention") -> dict[str, Any]:
    """In the current layout, whichever the config has."""
    rope, theta = text.get("rope_scaling") or text.get("rope_parameters") or {}, text.get("rope_theta", 1e4)
    if text.get("model_type") == "gemma3_text":  # each type of layer has its own
        rope = (text.get("rope_parameters") or {}).get(layer_type) or {}
        if layer_type == "full_attention":
            rope = rope | (text.get("rope_scaling") or {})
        else:
            theta = text["rope_local_base_freq"]
    return {
        "rope_type": rope.get("type", "default"),
        "rope_theta": theta,
        "original_max_position_embeddings": text.get("max_position_embeddings"),
        "partial_rotary_factor": text.get("partial_rotary_factor") or 1,
        **rope,
        **{key: text[key] for key in ["original_max_position_embeddings"] if text.get(key)},
    }
