"""Splits a job's seconds by what the GPU was doing."""

import re
import warnings
from collections import defaultdict

import torch
from torch.profiler import DeviceType, ProfilerActivity

from batchgen.engine.loop import Loop
from batchgen.engine.request import EngineError
from batchgen.engine.runner.runner import Runner

# By the kernel's name; the first that matches counts.
KINDS = {
    "attention": r"^_attend|^_copy|^_merge|^_recur|^_convolve|^chunk_|flashinfer|PrefillWithKVCache",
    "matrix_products": r"^_gated_product|^_grouped_product|nvjet|gemm|gemv|cutlass|splitK",
    "sampling": r"^_sample|^_edit_logits|^_summarize_blocks|^_look_up",
    "small_kernels": r"",
}


def start_profile(loop: Loop) -> None:
    if not (isinstance(loop.device, Runner) and loop.device.buffers.device.type == "cuda"):
        raise EngineError("--profile times GPU kernels, and this engine runs on the CPU")
    loop.device.profile = torch.profiler.profile(activities=[ProfilerActivity.CUDA])
    with warnings.catch_warnings(action="ignore"):  # that it keeps no events from one profile to the next
        loop.device.profile.start()


def split_seconds(loop: Loop, began_ns: int, ended_ns: int) -> dict[str, float]:
    """The parts add up to the job, whose bounds are wall-clock times."""
    assert isinstance(loop.device, Runner)
    profile, loop.device.profile = loop.device.profile, None
    profile.stop()
    events = profile.profiler.kineto_results.events()
    kernels = sorted((e.start_ns(), e.end_ns(), e.name()) for e in events if e.device_type() == DeviceType.CUDA)
    by_name: dict[str, int] = defaultdict(int)
    first = now = kernels[0][0] if kernels else ended_ns
    for start, end, name in kernels:
        by_name[name] += max(end - max(start, now), 0)
        now = max(now, end)
    split = dict.fromkeys(KINDS, 0)
    for name, spent in by_name.items():
        split[next(kind for kind, pattern in KINDS.items() if re.search(pattern, name))] += spent
    split |= {"gpu_idle": now - first - sum(by_name.values()), "reading": first - began_ns, "tail": ended_ns - now}
    return {kind: spent / 1e9 for kind, spent in split.items()}
