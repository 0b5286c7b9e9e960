"""Where each tensor of an EAGLE checkpoint goes in a Head. Names are those of speculators' EAGLE-3 layout."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from batchgen.engine.model.checkpoint import HEAD
from batchgen.engine.model.files import INDEX, SINGLE, fetch, fetch_weights
from batchgen.engine.model.layer import empty_layer, layer_tensors
from batchgen.engine.model.model import Model
from batchgen.engine.model.rope import rope_table
from batchgen.engine.model.weights import EMBEDDING
from batchgen.engine.request import EngineError, EngineOptions
from batchgen.engine.speculation.head import Head
from batchgen.engine.speculation.head_config import HeadConfig

PICKLED = "pytorch_model.bin"
# The original EAGLE-3 and SpecForge, then speculators' EAGLE-1.
OTHER_PREFIXES = {"midlayer": "layers.0", "transformer": "layers.0", "fusion_fc": "fc"}


def empty_head(config: HeadConfig, embedding: Tensor, output: Tensor, positions: int) -> Head:
    """Its own tensors are like `output`, and hold no values yet."""
    shape, taps, empty = config.shape, len(config.taps), output.new_empty
    return Head(
        shape=shape,
        rope=rope_table(config.layer, shape.head_dim, positions, output.device),
        taps=config.taps,
        embedding=embedding,
        fc=empty(shape.hidden, (taps or 2) * shape.hidden),
        layer=empty_layer(shape, "full_attention", (2 if taps else 1) * shape.hidden, output),
        output=output,
        joint_tap_norm=empty(taps * shape.hidden) if config.norm_before_fc else None,
        tap_norms=empty(taps, shape.hidden) if config.fc_norm else None,
        state_norm=empty(shape.hidden) if taps else None,
        output_norm=empty(shape.hidden) if taps else None,
        norm_before_residual=config.norm_before_residual,
        passes_on_normed=config.norm_output,
    )


def load_head(config: HeadConfig, target: Model) -> Head:
    stored, vocab = _read_tensors(config.name), config.shape.vocab
    head = empty_head(config, target.embedding, target.output, target.max_context)
    # What a checkpoint may leave out gets a place of its own only if it is there, or if the target has no equal.
    is_reduced, empty = vocab != target.vocab, target.embedding.new_empty
    if HEAD in stored or is_reduced:
        head = replace(head, output=empty(vocab, head.shape.hidden))
    if "fc.bias" in stored:
        head = replace(head, fc_bias=empty(head.shape.hidden))
    destinations = _head_tensors(head)
    if head.output is target.output:
        del destinations[HEAD]
    if EMBEDDING in stored:
        destinations[EMBEDDING] = torch.empty_like(target.embedding)
    if "d2t" in stored or is_reduced:
        destinations["d2t"] = empty(vocab, dtype=torch.int32)
    _copy(config.name, stored, destinations)

    # A stored embedding is as a rule the target's, rounded to another precision.
    if EMBEDDING in stored and not torch.allclose(destinations[EMBEDDING], target.embedding, rtol=0, atol=1e-6):
        head = replace(head, embedding=destinations[EMBEDDING])
    if "d2t" in destinations:
        ids = destinations["d2t"] + torch.arange(vocab, dtype=torch.int32, device=head.fc.device)
        if ids.min() < 0 or ids.max() >= target.vocab:
            raise EngineError(f"the d2t of the draft head {config.name} names tokens that the model does not have")
        head = replace(head, target_ids=ids)
    return head


def save_head(head: Head, config: dict[str, Any], folder: Path) -> None:
    """An EAGLE-3 head that shares the target's embedding, in speculators' layout."""
    tensors = _head_tensors(head)
    if head.target_ids is not None:
        ids = head.target_ids.long().cpu()
        tensors["d2t"] = ids - torch.arange(len(ids))
        tensors["t2d"] = torch.isin(torch.arange(len(head.embedding)), ids)
    copies = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    (folder / SINGLE).write_bytes(save(copies, {"format": "pt"}))


def _head_tensors(head: Head) -> dict[str, Tensor]:
    named = {
        "fc.weight": head.fc,
        "fc.bias": head.fc_bias,
        "input_norm.weight": head.joint_tap_norm,
        "layers.0.hidden_norm.weight": head.state_norm,
        "norm.weight": head.output_norm,
        HEAD: head.output,
        **{f"layers.0.{name}": tensor for name, tensor in layer_tensors(head.shape, head.layer).items()},
    }
    if head.tap_norms is not None:
        named |= {f"fc_norm.{index}.weight": norm for index, norm in enumerate(head.tap_norms)}
    if not head.taps:
        del named["layers.0.input_layernorm.weight"]
    return {name: tensor for name, tensor in named.items() if isinstance(tensor, Tensor)}


def _read_tensors(name: str) -> dict[str, Tensor]:
    source = EngineOptions(name)
    folder = fetch(source, [INDEX, SINGLE])
    try:
        if (folder / SINGLE).exists() or (folder / INDEX).exists():
            stored = {key: tensor for path in fetch_weights(source) for key, tensor in load_file(path).items()}
        elif (path := fetch(source, [PICKLED]) / PICKLED).exists():
            stored = torch.load(path, map_location="cpu", weights_only=True)
        else:
            raise EngineError(f"the draft head {name} has neither {SINGLE} nor {PICKLED}")
    except EngineError:
        raise
    except Exception as error:  # torch's unpickler fails on other bytes in many ways
        is_described = isinstance(error, SafetensorError | OSError | RuntimeError)
        cause = error if is_described else "they are not plain tensors"
        raise EngineError(f"cannot read the weights of the draft head {name}: {cause}") from error
    if not isinstance(stored, dict) or not all(isinstance(tensor, Tensor) for tensor in stored.values()):
        raise EngineError(f"the {PICKLED} of the draft head {name} holds something other than named tensors")
    renamed = {}
    for key, tensor in stored.items():
        prefix, dot, rest = key.removeprefix("model.").partition(".")
        if prefix != "t2d" and not rest.endswith("inv_freq"):  # these follow from d2t and from the config
            renamed[OTHER_PREFIXES.get(prefix, prefix) + dot + rest] = tensor
    return renamed


def _copy(name: str, stored: dict[str, Tensor], destinations: dict[str, Tensor]) -> None:
    if unused := stored.keys() - destinations.keys():
        raise EngineError(f"the draft head {name} has the tensor {min(unused)}, which its config.json has no use for")
    if missing := destinations.keys() - stored.keys():
        raise EngineError(f"the draft head {name} lacks the tensor {min(missing)}")
    for key, tensor in stored.items():
        if (size := list(tensor.shape)) != (expected := list(destinations[key].shape)):
            raise EngineError(
                f"the tensor {key} of the draft head {name} is {size}, but config.json implies {expected}"
            )
        destinations[key].copy_(tensor)
