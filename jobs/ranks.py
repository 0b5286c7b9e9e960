"""Tensor parallelism: the engine's process is rank 0, and starts a process for each of the others.

Those are workers like itself that are never given a request. They only repeat its runner's calls.
"""

import os
import sys
import threading
from functools import partial
from typing import TYPE_CHECKING, Any

from batchgen.engine.model.families import beyond_fused
from batchgen.engine.model.shape import Shape
from batchgen.engine.request import EngineError, EngineOptions
from batchgen.jobs.engine_process import EngineProcess
from batchgen.pipeline.errors import UsageError

if TYPE_CHECKING:
    from batchgen.engine.loop import Loop


def check_split(size: int, config: dict[str, Any]) -> None:
    """Refuses a model that cannot be split, before any process starts."""
    if reason := beyond_fused(config):
        raise UsageError(f"--tensor-parallel needs the fused decoder, which does not take {reason}; leave it out")
    shape = Shape.of(config)
    try:
        shape.split(size)
    except EngineError as error:
        raise UsageError(str(error)) from None


def start_ranks(size: int, options: EngineOptions) -> "Loop":
    if sys.platform != "linux":
        raise EngineError("--tensor-parallel needs Linux")
    # A file with no name leaves nothing behind, however this process ends.
    place = f"/proc/{os.getpid()}/fd/{os.memfd_create('ranks')}"
    others = [EngineProcess(options, partial(_start_rank, rank, size, place)) for rank in range(1, size)]
    for rank, process in enumerate(others, 1):
        process.start()
        threading.Thread(target=_watch, args=(rank, process), daemon=True).start()

    def mirror(name: str, *arguments: Any) -> None:
        for process in others:
            process.tell(_repeat, name, *arguments)

    return _start_rank(0, size, place, options, mirror=mirror)


def _start_rank(rank: int, size: int, place: str, options: EngineOptions, **leading: Any) -> "Loop":
    from batchgen.engine.model.group import Group
    from batchgen.engine.start import start_engine

    return start_engine(options, Group(rank, size, place, **leading))


def _repeat(loop: "Loop", name: str, *arguments: Any) -> None:
    getattr(loop.device, name)(*arguments)


def _watch(rank: int, process: EngineProcess) -> None:
    """Rank 0 may be waiting for the lost rank inside a collective, where no exception would reach it."""
    try:
        while True:
            process.receive(60)
    except EngineError as error:
        print(f"batchgen: rank {rank}: {error}", file=sys.stderr, flush=True)
        os._exit(1)
