"""Refuses a model that cannot fit its device, before its weights download. On a CPU, it would be killed unexplained."""

import psutil
import torch

from batchgen.engine.request import EngineError

GB = 10**9


def check_room(num_weights: int, device: torch.device, dtype: torch.dtype, in_fp8: bool, can_split: bool) -> None:
    on_gpu, needed = device.type == "cuda", num_weights * (1 if in_fp8 else dtype.itemsize)
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else psutil.virtual_memory().available
    if needed > free:
        ways = ["--dtype bfloat16"] if dtype == torch.float32 and not in_fp8 else []
        ways += ["--quantize fp8"] * (on_gpu and not in_fp8) + ["--tensor-parallel"] * (on_gpu and can_split)
        raise EngineError(
            f"the model's weights need at least {needed / GB:.1f} GB, and {device} has {free / GB:.1f} GB free; "
            f"use {' or '.join([*ways, 'a smaller model'])}"
        )
