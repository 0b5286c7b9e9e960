"""Copies a checkpoint into transformers' model, a tensor at a time, by transformers' own rules for names and layouts.

`from_pretrained` would need accelerate to reach a GPU, and makes new tensors where CUDA graphs need the old ones.
"""

import re
from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from batchgen.engine.kernels.arguments import Matrix, Quantized
from batchgen.engine.model import fp8
from batchgen.engine.model.hosted.build import bodies
from batchgen.engine.model.stored import DERIVED, are_equal, map_tensors
from batchgen.engine.request import EngineError

META = torch.device("meta")
UNUSED = (
    r"(^|\.)mtp[._]",  # prediction heads
    r"(\.position_ids|\.attn\.(masked_)?bias)$",  # computed, though older checkpoints hold them
    r"^model\.((vision|audio)_tower|embed_(vision|audio))\.",  # of Gemma 3n
    DERIVED,
)


def load_weights(model: Any, files: list[Path]) -> bool:
    """Returns whether they include the output head. Those that do not fit raise EngineError and change nothing."""
    targets = _targets(model)
    has_head = _check(model, targets, stored_layouts(model, files))
    if _is_wrongly_tied(model, files):
        raise EngineError("the output head differs from the embedding, to which the loaded model ties it")
    for name, source in _converted(model, map_tensors(files), model.get_input_embeddings().weight.device):
        fp8.copy(targets[name], source)
    return has_head


def untie_if_stored_apart(model: Any, files: list[Path]) -> None:
    """Mistral Small 3.1, for one, has a head of its own, and a config that ties it by default."""
    if _is_wrongly_tied(model, files):
        head = model.get_output_embeddings()
        head.weight = nn.Parameter(torch.empty_like(head.weight), requires_grad=False)


def stored_layouts(model: Any, files: list[Path]) -> dict[str, Matrix]:
    """Without their values, under their names in the model."""
    return dict(_converted(model, map_tensors(files), META))


def _targets(model: Any) -> dict[str, Matrix]:
    weights = ((f"{name}.weight", getattr(part, "weight", None)) for name, part in model.named_modules())
    return {name: x for name, x in weights if isinstance(x, Quantized)} | dict(model.state_dict(keep_vars=True))


def _is_wrongly_tied(model: Any, files: list[Path]) -> bool:
    embedding = model.get_input_embeddings().weight
    if model.get_output_embeddings().weight is not embedding:
        return False
    names = {name for name, target in _targets(model).items() if target is embedding}
    alike = {key: x for key, x in map_tensors(files).items() if x.shape == embedding.shape}  # nothing to merge
    found = [x for name, x in _converted(model, alike, torch.device("cpu")) if name in names]
    return not all(are_equal(found[0], other) for other in found[1:])


def _converted(model: Any, stored: dict[str, Matrix], device: torch.device) -> Iterator[tuple[str, Matrix]]:
    """Each tensor that the model needs, under its name there. Some are merged from several, such as the experts."""
    targets, rules, unused = _targets(model), get_model_conversion_mapping(model), _unused(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    merged: dict[str, Any] = {}
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, targets)
        if name not in targets:
            name, pattern = rename_source_key(key, [], [], model.base_model_prefix, targets)
        if name not in targets:
            if not unused.search(key):
                raise EngineError(f"the checkpoint holds the tensor {key}, which its architecture does not use")
        elif _is_left_out(targets[name]):
            continue
        elif pattern is None:
            yield name, fp8.moved(stored[key], device)
        else:
            if name not in merged:
                merged[name] = deepcopy(by_pattern[pattern])
            merged[name].add_tensor(name, key, pattern, partial(fp8.plain, stored[key], device))
    for first in list(merged):
        try:
            results = merged.pop(first).convert(first, model=model, config=model.config)
        except torch.OutOfMemoryError:
            raise
        except (ValueError, RuntimeError, LookupError) as error:
            raise EngineError(f"the checkpoint's tensors do not make up {first}: {error}") from error
        yield from ((name, tensor[0] if isinstance(tensor, list) else tensor) for name, tensor in results.items())


def _is_left_out(target: Matrix) -> bool:
    return isinstance(target, Tensor) and target.is_meta


def _unused(model: Any) -> re.Pattern[str]:
    named = (getattr(part, "_keys_to_ignore_on_load_unexpected", None) or () for part in model.modules())
    text = model.config.get_text_config()
    predicting = range(getattr(text, "num_nextn_predict_layers", None) or 0)  # stored as further layers
    layers = [rf"layers\.{text.num_hidden_layers + layer}\." for layer in predicting]
    return re.compile("|".join([*UNUSED, *layers, *(pattern for patterns in named for pattern in patterns)]))


def _check(model: Any, targets: dict[str, Matrix], found: dict[str, Matrix]) -> bool:
    for name, source in found.items():
        target = targets[name]
        if source.shape != target.shape:
            raise EngineError(f"the tensor {name} is {list(source.shape)}; config.json implies {list(target.shape)}")
        if isinstance(source, Quantized) and isinstance(target, Quantized) and source.in_blocks > target.in_blocks:
            raise EngineError(f"the tensor {name} is in FP8 blocks, and the one that it would replace is not")
    filled = {id(targets[name]) for name in found}  # a tied tensor has several names
    missing = [name for name, target in targets.items() if id(target) not in filled and not _is_left_out(target)]
    body = set(map(id, _targets(bodies(model)[-1]).values()))
    if missing and filled != body:
        raise EngineError(f"the model's weights lack {len(missing)} tensors, such as {missing[0]}")
    return not missing
