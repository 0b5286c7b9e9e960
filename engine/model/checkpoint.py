"""A checkpoint's tensors under one set of names, whichever family saved them."""

import re
from collections.abc import Iterator
from pathlib import Path

from batchgen.engine.kernels.arguments import Matrix
from batchgen.engine.model.shape import Shape
from batchgen.engine.model.stored import DERIVED, are_equal, map_tensors
from batchgen.engine.request import EngineError

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
WRAPPERS = ("model", "language_model")
NOT_TEXT = ("visual", "vision_tower", "multi_modal_projector", "mtp")
MIXTRAL_NAMES = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


def read_checkpoint(files: list[Path], shape: Shape) -> dict[str, Matrix]:
    """Each projection, and each expert, comes as a tensor of its own. A tied head is the embedding itself."""
    tensors: dict[str, Matrix] = {}
    for key, matrix in map_tensors(files).items():
        try:
            tensors |= dict(_pieces(name, matrix, shape)) if (name := _our_name(key)) else {}
        except (RuntimeError, IndexError):
            raise EngineError(f"the tensor {key} is {list(matrix.shape)}, which config.json does not imply") from None
    pair = [tensors[name] for name in (EMBEDDING, HEAD) if name in tensors]
    if shape.tied and pair and are_equal(pair[0], pair[-1]):
        tensors[EMBEDDING] = tensors[HEAD] = pair[0]
    return tensors


def _our_name(stored: str) -> str | None:
    parts = stored.split(".")
    while len(parts) > 1 and parts[0] in WRAPPERS:
        del parts[0]
    if parts[0] in NOT_TEXT or re.search(DERIVED, stored):
        return None
    return ".".join(MIXTRAL_NAMES.get(part, part) for part in parts)


def _pieces(name: str, tensor: Matrix, shape: Shape) -> Iterator[tuple[str, Matrix]]:
    if ".experts." in name and len(tensor.shape) == 3:
        mlp, _, projection = name.removesuffix(".weight").rpartition(".")
        for expert in range(tensor.shape[0]):
            yield from _pieces(f"{mlp}.{expert}.{projection}.weight", tensor[expert], shape)
        return
    *_, module, _ = ["", *name.split(".")]
    q_width, kv_width = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    if module == "q_proj" and shape.attention_gate:  # each head's queries are followed by its gate
        by_head = tensor.unflatten(0, (shape.heads, 2, shape.head_dim))
        yield name, by_head[:, 0].flatten(0, 1)
        yield name.replace("q_proj", "g_proj"), by_head[:, 1].flatten(0, 1)
        return
    splits = {
        "qkv_proj": {"q_proj": q_width, "k_proj": kv_width, "v_proj": kv_width},
        "gate_up_proj": {"gate_proj": shape.inner, "up_proj": shape.inner},
    }
    if shape.delta:
        for whole, stem in (("in_proj_qkv", "in_proj"), ("conv1d", "conv1d")):
            splits[whole] = {f"{stem}_{x}": width for x, width in zip("qkv", shape.delta.widths, strict=True)}
    if parts := splits.get(module):
        yield from zip([name.replace(module, part) for part in parts], tensor.split(list(parts.values())), strict=True)
    else:
        yield name, tensor
