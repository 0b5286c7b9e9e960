"""Turns `--gpus`, `--ray` and `--tensor-parallel` into one handle on the engines that they ask for."""

import importlib.util
import os
import subprocess
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile

from batchgen.engine.request import EngineOptions
from batchgen.jobs import worker
from batchgen.jobs.dispatcher import EnginePool
from batchgen.jobs.engine_process import EngineProcess
from batchgen.jobs.plan import Plan
from batchgen.jobs.ranks import check_split, start_ranks
from batchgen.jobs.ray_engines import ray_engines
from batchgen.pipeline.errors import UsageError


def make_engines(plan: Plan, start: worker.StartEngine | None = None) -> EngineProcess:
    """Starts nothing yet."""
    options, engine, ranks = plan.options, plan.engine, plan.options.tensor_parallel
    gpus = options.gpus if isinstance(options.gpus, int) else None
    if gpus and gpus % ranks:
        raise UsageError(f"--gpus {gpus} counts all GPUs, so it must be a multiple of --tensor-parallel {ranks}.")
    if ranks > 1:
        check_split(ranks, plan.model.config)
    start = partial(start_ranks, ranks) if ranks > 1 else start or worker.start_engine
    if options.gpus is None and options.ray is None:
        return EngineProcess(engine, start)

    if engine.device not in ("auto", "cuda", "cpu"):
        raise UsageError(
            f"--device {engine.device} does not go with --gpus or --ray. Choose GPUs with CUDA_VISIBLE_DEVICES."
        )
    if engine.device == "auto":
        engine = replace(engine, device="cuda")  # an engine that cannot see its GPU must not go on with the CPU
    count = gpus and gpus // ranks
    if options.ray:
        if not importlib.util.find_spec("ray"):
            raise UsageError("--ray needs Ray. In batchgen's clone, run: pip install '.[ray]'")
        return EnginePool(engine, partial(ray_engines, options.ray, count, ranks, start))

    variables = _sharing_cores(count or 1) if engine.device == "cpu" else _sharing_gpus(count, ranks)
    if len(variables) == 1:
        return EngineProcess(engine, start, variables[0])
    return EnginePool(engine, partial(_local_engines, variables, start))


def _local_engines(
    variables: Sequence[dict[str, str]], start: worker.StartEngine, options: EngineOptions
) -> list[EngineProcess]:
    return [EngineProcess(options, start, own) for own in variables]


def _sharing_cores(count: int) -> list[dict[str, str]]:
    import psutil

    threads = max((psutil.cpu_count(logical=False) or 1) // count, 1)
    return [{"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads))}] * count


def _sharing_gpus(count: int | None, ranks: int) -> list[dict[str, str]]:
    names = _visible_gpus()
    count = count or max(len(names) // ranks, 1)
    if count * ranks > len(names):
        raise UsageError(
            f"--gpus needs {count * ranks} and finds {len(names)}, by CUDA_VISIBLE_DEVICES or else nvidia-smi. "
            "For engines on the CPU, add --device cpu."
        )
    return [{"CUDA_VISIBLE_DEVICES": ",".join(names[n * ranks : (n + 1) * ranks])} for n in range(count)]


def _visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES takes them: numbers or UUIDs. Asking torch would delay every engine by its import."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = (name.strip() for name in listed.split(","))
        return list(takewhile(lambda name: name.isdecimal() or name.startswith(("GPU-", "MIG-")), names))
    try:
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()
    except (OSError, subprocess.CalledProcessError):
        return []
