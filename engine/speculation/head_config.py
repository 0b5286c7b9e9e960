"""What an EAGLE head's config.json says, in any of the published layouts, and whether the head fits the target."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from batchgen.engine.model.families import Config, beyond_fused, text_config
from batchgen.engine.model.files import fetch, read_json
from batchgen.engine.model.quantization import quantization_of
from batchgen.engine.model.shape import Shape
from batchgen.engine.request import EngineError, EngineOptions

LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
# What a head must know of its target, with the names that older families have for it.
TARGET_KEYS = {
    "hidden_size": ("n_embd", "d_model"),
    "num_attention_heads": ("n_head", "n_heads"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "vocab_size": (),
}


@dataclass(frozen=True)
class HeadConfig:
    name: str  # a folder or a name on the Hub
    layer: dict[str, Any]  # a config in the format of transformers, which has the head's own RoPE
    shape: Shape  # `vocab` counts the tokens that it can draft
    taps: tuple[int, ...]  # none in EAGLE-1
    norm_before_residual: bool
    norm_output: bool
    fc_norm: bool
    norm_before_fc: bool


def read_head_config(name: str, target_name: str, target: Config) -> HeadConfig:
    try:
        config = read_json(fetch(EngineOptions(name), ["config.json"]) / "config.json")
        head = parse_head_config(name, config, target)
        _check_verifier(config, target_name)  # last, since its advice helps only a head that fits otherwise
        return head
    except EngineError as error:
        raise EngineError(f"{name} cannot draft for {target_name}: {error}") from error
    except (AttributeError, TypeError, ValueError, ArithmeticError) as error:
        raise EngineError(f"the config.json of the draft head {name} has a value of the wrong kind: {error}") from error


def target_config(config: Config) -> dict[str, Any]:
    """The text model's, in which every one of TARGET_KEYS is found."""
    text = text_config(config)
    for usual, others in TARGET_KEYS.items():
        if not (found := [text[key] for key in (usual, *others) if text.get(key)]):
            raise EngineError(f"a draft head needs the model's {usual}, which its config.json does not give")
        text[usual] = found[0]
    return text


def parse_head_config(name: str, config: dict[str, Any], target: Config) -> HeadConfig:
    target = target_config(target)
    kind = config.get("speculators_model_type")
    if kind not in (None, "eagle", "eagle3"):
        raise EngineError(f"speculators of the type {kind} are not supported; use an EAGLE-1 or EAGLE-3 head")
    # The original code and SpecForge build a Llama layer, whatever family the config names.
    layer = config.get("transformer_layer_config", {}) if kind else config | {"model_type": "llama"}
    flags = config | (config.get("eagle_config") or {})
    _check_features(layer, flags)
    shape = Shape.of(layer)
    sizes = {
        "hidden_size": (shape.hidden, target["hidden_size"]),
        "target_hidden_size": (flags.get("target_hidden_size") or shape.hidden, target["hidden_size"]),
        "vocab_size": (shape.vocab, target["vocab_size"]),
    }
    for key, (own, wanted) in sizes.items():
        if own != wanted:
            raise EngineError(f"it was made for another model: its {key} is {own}, and the model's is {wanted}")

    is_eagle3 = kind == "eagle3" or "draft_vocab_size" in config or "eagle3" in str(config.get("architectures")).lower()
    vocab = int(config.get("draft_vocab_size") or shape.vocab)
    return HeadConfig(
        name=name,
        layer=layer,
        shape=replace(shape, vocab=vocab, qkv_bias=bool(layer.get("qkv_bias", shape.qkv_bias))),
        taps=_taps(config, target["num_hidden_layers"]) if is_eagle3 else (),
        norm_before_residual=bool(flags.get("norm_before_residual")),
        norm_output=bool(flags.get("norm_output")),
        fc_norm=bool(flags.get("fc_norm")),
        norm_before_fc=bool(flags.get("norm_before_fc")),
    )


def _check_features(layer: dict[str, Any], flags: dict[str, Any]) -> None:
    features = {
        "num_hidden_layers": (layer.get("num_hidden_layers"), (1,)),
        "model_type": (layer.get("model_type"), ("llama", "qwen2", "qwen3")),
        "layer_types": (layer.get("layer_types"), (None, ["full_attention"])),
        "layernorms": (bool(flags.get("layernorms")), (False,)),
        "use_aux_hidden_state": (flags.get("use_aux_hidden_state", True), (True,)),
        "parallel_drafting": (bool(flags.get("parallel_drafting")), (False,)),
        "logit_scale": (flags.get("logit_scale"), (None, 1)),
    }
    for key, (value, supported) in features.items():
        if value not in supported:
            raise EngineError(f"it has {key} = {value}; only EAGLE heads with {key} = {supported[-1]} are supported")
    # Heads go by many names of architecture. What they compute is in the other keys and in their tensors.
    if reason := beyond_fused(layer | {"architectures": ["LlamaModel"], "model_type": "llama"}):
        raise EngineError(f"it has {reason}, which is not supported")
    if quantization := quantization_of(flags):
        raise EngineError(f"it is quantised with {quantization.get('quant_method')}; use the unquantised head")


def _taps(config: dict[str, Any], num_layers: int) -> tuple[int, ...]:
    outputs = (config.get("eagle_config") or {}).get(LAYER_IDS) or []  # SpecForge names layers by their output
    taps = config.get(LAYER_IDS) or [index + 1 for index in outputs] or [2, num_layers // 2, num_layers - 3]
    if taps != [index for index in range(num_layers) if index in taps]:
        raise EngineError(
            f"it reads the input of the layers {taps}, which must rise and lie among the model's 0 to {num_layers - 1}"
        )
    return tuple(taps)


def _check_verifier(config: dict[str, Any], target_name: str) -> None:
    """Only two names on the Hub can disagree: a folder may hold any model, and a mirror has another owner."""
    verifier = config.get("speculators_config", {}).get("verifier", {}).get("name_or_path") or ""
    names = verifier, target_name
    if all(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not Path(name).is_dir() for name in names):
        shorter, longer = sorted((name.partition("/")[2].lower() for name in names), key=len)
        if not longer.endswith(shorter):  # as Meta-Llama-3.1-8B does with Llama-3.1-8B
            raise EngineError(f"it was made for {verifier}; to use it all the same, give the model as a folder")
