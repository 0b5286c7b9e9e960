"""A tiny model of each family that the fused decoder takes. Each entry saves one to a folder and returns it."""

from functools import partial

from transformers import AutoConfig, AutoModelForImageTextToText

from tests.engine.tiny import SIZES, save_model, save_tiny_model

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"rope_theta": 1e4, "original_max_position_embeddings": 128}
EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
GEMMA = {"head_dim": 32, "sliding_window": 19, "query_pre_attn_scalar": 20}
GEMMA3 = GEMMA | {
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4},
    },
}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
}
VISION = {"hidden_size": 16, "intermediate_size": 16}
VISION_OF = {
    "gemma3": VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 16},
    "mistral3": VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8},
    "qwen3_5": VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 4},
}


def save_nested(folder, family, **text):
    vision = VISION_OF[family.removesuffix("_moe")]
    config = AutoConfig.for_model(family, text_config=SIZES | text, vision_config=vision, mm_tokens_per_image=4)
    return save_model(folder, config, AutoModelForImageTextToText)


def tiny(family, **overrides):
    return partial(save_tiny_model, family=family, **overrides)


FUSED = {
    "llama": tiny("llama"),
    "llama3": tiny("llama", rope_parameters=LLAMA3 | ORIGINAL, attention_bias=True, num_key_value_heads=4),
    "mistral": tiny("mistral", sliding_window=50, head_dim=32),
    "mistral_small": partial(save_nested, family="mistral3", model_type="mistral", head_dim=32, sliding_window=None),
    "mixtral": tiny("mixtral", num_local_experts=4),
    "phi3": tiny("phi3", sliding_window=33, partial_rotary_factor=0.75, pad_token_id=0),
    "qwen2": tiny("qwen2", tie_word_embeddings=True, num_key_value_heads=1),
    "qwen3": tiny("qwen3", head_dim=24, rope_parameters={"rope_type": "yarn", "factor": 4.0} | ORIGINAL),
    "qwen3_moe": tiny("qwen3_moe", **EXPERTS),
    "gemma2": tiny("gemma2", attn_logit_softcapping=1.5, final_logit_softcapping=4.0, **GEMMA),
    "gemma3_text": tiny("gemma3_text", tie_word_embeddings=False, **GEMMA3),
    "gemma3": partial(save_nested, family="gemma3", **GEMMA3),
    "qwen3_5_text": tiny("qwen3_5_text", **HYBRID | {"layer_types": HYBRID["layer_types"][::-1]}),
    "qwen3_5": partial(save_nested, family="qwen3_5", **HYBRID),
    "qwen3_5_moe": partial(save_nested, family="qwen3_5_moe", shared_expert_intermediate_size=64, **HYBRID | EXPERTS),
}
