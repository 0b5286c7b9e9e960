"""Tiny random models that run through transformers' own code. Each entry saves one to a folder, and returns it."""

from functools import partial

from transformers import AutoConfig, AutoModelForImageTextToText

from tests.engine.tiny import SIZES, save_model

WINDOW = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1 + pair / 8 for pair in range(8)],
    "long_factor": [1.0 + pair for pair in range(8)],
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 32}
MINISTRAL3 = SIZES | {"model_type": "ministral3", "head_dim": 16}
MINISTRAL3["rope_parameters"] = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
GEMMA4 = SIZES | {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "sliding_window": 20,
    "layer_types": WINDOW["layer_types"] * 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": 96,
    "hidden_size_per_layer_input": 8,
    "final_logit_softcapping": 3.0,
    "tie_word_embeddings": False,
}


def save_text(family, folder, **overrides):
    return save_model(folder, AutoConfig.for_model(family, **SIZES | {"pad_token_id": None} | overrides))


def save_nested(family, folder, **parts):
    return save_model(folder, AutoConfig.for_model(family, **parts), AutoModelForImageTextToText)


def save_dbrx(folder):
    attention = {"kv_n_heads": 2, "clip_qkv": 2.0, "rope_theta": 1e4}
    experts = {"hidden_size": 64, "ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2}
    sizes = {"d_model": 64, "n_heads": 4, "n_layers": 2, "max_seq_len": 512, "vocab_size": 96}
    model = save_model(folder, AutoConfig.for_model("dbrx", attn_config=attention, ffn_config=experts, **sizes))
    for block in model.transformer.blocks:  # by their names, these were taken for norms
        for weight in block.norm_attn_norm.attn.parameters():
            weight.data -= 1
    model.save_pretrained(folder)
    return model


FAMILIES = {
    "cohere": partial(save_text, "cohere", use_qk_norm=True, tie_word_embeddings=False),
    "cohere2": partial(save_text, "cohere2", **WINDOW),
    "dbrx": save_dbrx,
    "deepseek_v3": partial(
        save_text,
        "deepseek_v3",
        **{"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "first_k_dense_replace": 1},
        **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16, "moe_intermediate_size": 32},
        **{"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1},
    ),
    "gemma2": partial(
        save_text, "gemma2", head_dim=16, attn_logit_softcapping=0.5, tie_word_embeddings=False, **WINDOW
    ),
    "gemma3": partial(save_text, "gemma3_text", head_dim=32, tie_word_embeddings=False, **WINDOW),
    "gemma4": partial(
        save_nested,
        "gemma4",
        text_config=GEMMA4,
        vision_config=TOWER | {"num_key_value_heads": 2, "position_embedding_size": 16},
        tie_word_embeddings=False,
    ),
    "gpt_oss": partial(save_text, "gpt_oss", head_dim=16, num_local_experts=4, num_experts_per_tok=2, **WINDOW),
    "mistral": partial(save_text, "mistral", sliding_window=20),
    "mistral3": partial(
        save_nested, "mistral3", text_config=MINISTRAL3, vision_config=TOWER, tie_word_embeddings=False
    ),
    "olmo": partial(save_text, "olmo", clip_qkv=2.0),
    "olmo2": partial(save_text, "olmo2"),
    "olmo3": partial(save_text, "olmo3", **WINDOW),
    "phi3": partial(
        save_text, "phi3", rope_parameters=LONGROPE, original_max_position_embeddings=256, sliding_window=20
    ),
    # Its window is in its mask, and not among the arguments of its attention.
    "qwen2_moe": partial(
        save_text,
        "qwen2_moe",
        **{"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
        **{"use_sliding_window": True, **WINDOW},
    ),
}
