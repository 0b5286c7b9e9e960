"""Builds transformers' model, and gives memory to the parts that text passes through."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
)

from batchgen.engine.model.hosted.config import Unsupported, is_remote


def auto_class(config: Any) -> Any:
    """A multimodal model is built whole, so that its tensors keep their published names."""
    causal = is_remote(config) or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and (_is_multimodal(config) or not causal):
        return AutoModelForImageTextToText
    if not causal:
        raise Unsupported("it is not a causal language model")
    return AutoModelForCausalLM


def build_skeleton(config: Any, dtype: torch.dtype) -> Any:
    """On the meta device."""
    with torch.device("meta"):
        model = auto_class(config).from_config(
            config, dtype=dtype, attn_implementation="eager", trust_remote_code=is_remote(config)
        )
    for name, module in bodies(model)[-1].named_modules():
        if isinstance(module, nn.Conv1d | nn.RNNBase):
            raise Unsupported(f"its {name} is a {type(module).__name__}, in which tokens mix outside attention")
    for part in model.modules():
        # The other implementations wait for the device, or copy an expert for each token.
        if isinstance(part, PreTrainedModel) and part._can_set_experts_implementation():
            part.config._experts_implementation = "grouped_mm"
    return model.eval().requires_grad_(False)


def bodies(model: Any) -> list[Any]:
    """The models within `model` that end before the output head, from the outermost to the text decoder itself."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    found = [part for part in parts if embedding in part.modules() and head not in part.modules()]
    if not found or head is None:
        raise Unsupported("it is not a decoder followed by an output head")
    return found


def allocate(model: Any, device: torch.device) -> None:
    """The weights are random. Towers stay on the meta device."""
    precisions = model._get_dtype_plan(model.dtype)  # some tensors stay in float32
    generator = torch.Generator(device).manual_seed(0)
    made: dict[Tensor, nn.Parameter] = {}  # tied weights stay one tensor
    text = {*bodies(model)[-1].modules(), *model.get_output_embeddings().modules()}
    for path, module in model.named_modules():
        is_tower = module._is_hf_initialized = _is_multimodal(model.config) and module not in text
        if is_tower:
            continue
        for name, empty in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if empty not in made:
                kept = (kind for key, kind in precisions.items() if re.search(key.replace("*", ".*"), f"{path}.{name}"))
                weight = torch.zeros_like(empty, device=device, dtype=next(kept, empty.dtype))
                if weight.is_floating_point():
                    mean, spread = (0, weight.shape[-1] ** -0.5) if weight.ndim > 1 else ("bias" not in name, 0.02)
                    weight.normal_(mean, spread, generator=generator)
                made[empty] = nn.Parameter(weight, requires_grad=False)
                made[empty]._is_hf_initialized = True  # type: ignore[attr-defined]
            setattr(module, name, made[empty])
        for name, empty in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            # If the family's code fails to fill a buffer that no checkpoint holds, the probe will see NaN.
            computed = name in module._non_persistent_buffers_set and empty.is_floating_point()
            setattr(module, name, torch.full_like(empty, torch.nan if computed else 0, device=device))
    model.initialize_weights()  # all that it has left to fill are the buffers


def _is_multimodal(config: Any) -> bool:
    return config.get_text_config() is not config
