"""A model's config as transformers reads it, and what can be refused from that alone."""

from typing import Any

from transformers import AutoConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from batchgen.engine.model.families import Config
from batchgen.engine.request import EngineError, EngineOptions

LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention", "attention")
# A checkpoint whose architecture ends in Model may lack the output head, and then only embeds.
ARCHITECTURE_ENDINGS = ("ForCausalLM", "ForConditionalGeneration", "Model", "Decoder")
CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions", "seq_length")


class Unsupported(Exception):
    """Why a model cannot run rightly, as a clause that follows its name."""


def load_config(options: EngineOptions, published: Config) -> Any:
    """Where transformers has the family, its code is used, because a repository's own is as a rule older."""
    kind = published.get("model_type")
    remote = kind not in CONFIG_MAPPING_NAMES
    if remote and "AutoConfig" not in published.get("auto_map", {}):
        raise Unsupported(f"the installed transformers does not know the model type {kind}")
    if remote and not options.trust_remote_code:
        raise EngineError(
            f"the model type {kind} needs the code in the model's own repository; "
            "to run that code, pass --trust-remote-code"
        )
    config = AutoConfig.from_pretrained(options.model, revision=options.revision, trust_remote_code=remote)
    if kind == "gemma3n":  # its vision tower cannot be built without timm, and its text model takes the same tensors
        config = config.text_config
    for part in (config, config.get_text_config()):
        for name in ("output_router_logits", "output_hidden_states", "output_attentions"):
            if getattr(part, name, False):
                setattr(part, name, False)
    # DBRX is published with its RoPE base among the attention's settings, where transformers no longer looks.
    if "rope_parameters" not in published and (theta := published.get("attn_config", {}).get("rope_theta")):
        config.rope_parameters["rope_theta"] = theta
    return config


def is_remote(config: Any) -> bool:
    return not type(config).__module__.startswith("transformers.")


def check_config(config: Any) -> None:
    text = config.get_text_config()
    if config.is_encoder_decoder or getattr(text, "add_cross_attention", False):
        raise Unsupported("it is an encoder-decoder")
    if not all(name.endswith(ARCHITECTURE_ENDINGS) for name in config.architectures or []):
        raise Unsupported("it is not a causal language model")
    kinds = getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None) or []
    if unknown := sorted(set(kinds) - set(LAYER_TYPES)):
        raise Unsupported(f"it has layers of the type {unknown[0]}, in which tokens mix outside plain attention")


def choose_context(text: Any, asked: int | None) -> int:
    """By default, the longest at which every token is computed as transformers would."""
    trained = next((length for key in CONTEXT_KEYS if (length := getattr(text, key, 0) or 0) > 0), None)
    rope = getattr(text, "rope_parameters", None) or {}
    kinds = [each for each in (rope, *rope.values()) if isinstance(each, dict)]  # it may be given by layer type
    short = [each["original_max_position_embeddings"] for each in kinds if each.get("rope_type") == "longrope"]
    context = asked or min(short, default=trained)
    if not context:
        raise Unsupported("its config names no context length; give --max-context")
    if trained and context > trained and not rope:
        raise Unsupported(f"it has only {trained} positions; lower --max-context")
    if "chunked_attention" in (getattr(text, "layer_types", None) or []) and context > text.attention_chunk_size:
        raise Unsupported(f"it attends in chunks, so it runs only with --max-context below {text.attention_chunk_size}")
    if getattr(text, "attn_temperature_tuning", False):
        if context >= text.floor_scale:
            raise Unsupported(f"its attention temperature is run only with --max-context below {text.floor_scale}")
        # It is 1 at these positions, but transformers would take a token's place in the step for its position.
        text.attn_temperature_tuning = False
    return int(context)
