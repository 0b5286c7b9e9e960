"""The tensors of safetensors files, under the names that they have there. They stay mapped, not read."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from batchgen.engine.kernels.arguments import FP8, Matrix
from batchgen.engine.model.fp8 import with_scales
from batchgen.engine.request import EngineError

# RoPE follows from the config. Activations are scaled for each token, and KV memory not at all.
DERIVED = r"\.(inv_freq|(input|output|activation|q|k|v|kv)_scale)$"


def map_tensors(files: list[Path]) -> dict[str, Matrix]:
    """An FP8 tensor comes with its scales."""
    stored: dict[str, Any] = {}
    for path in files:
        try:
            with safe_open(path, "pt") as file:
                stored |= {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise EngineError(f"cannot read the weights in {path}: {error}") from error
    for key in [key for key, x in stored.items() if x.dtype == FP8 or (x.itemsize == 1 and key.endswith("weight"))]:
        scales = stored.pop(f"{key}_scale_inv", stored.pop(f"{key}_scale", None))
        stored[key] = with_scales(key, stored[key], scales)
    return stored


def are_equal(embedding: Matrix, head: Matrix) -> bool:
    """If a checkpoint's two differ, transformers does not tie them, whatever the config says."""
    if isinstance(embedding, Tensor) and isinstance(head, Tensor):
        return embedding is head or torch.equal(embedding, head)
    return embedding is head
