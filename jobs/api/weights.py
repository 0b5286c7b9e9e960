"""A state dict as a folder, which is how weights reach the engine's process."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from batchgen.engine.model.files import INDEX
from batchgen.pipeline.errors import BatchgenError


def save_state_dict(tensors: Mapping[str, Any], folder: Path) -> None:
    """A file for each tensor: host memory holds one at a time, and tied weights may share their storage."""
    import torch
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    files = {}
    for number, (name, tensor) in enumerate(tensors.items()):
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
            raise TypeError(f"A state dict maps names to torch tensors, but {name!r} is a {type(tensor).__name__}.")
        files[name] = f"{number}.safetensors"
        try:
            save_file({name: tensor.detach().cpu().contiguous()}, folder / files[name])
        except SafetensorError as error:
            raise BatchgenError(f"Cannot write to {folder}: {error}. Set TMPDIR to a folder with room.") from None
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))
