"""Gets a runner on a GPU ready. Its inputs are still zeros, which make steps of nothing but padding."""

from collections.abc import Callable

import numpy as np
import torch

from batchgen.engine.runner.compile_cache import compile_cache
from batchgen.engine.runner.graphs import graph_sizes
from batchgen.engine.runner.runner import Runner
from batchgen.engine.step import FREE, Extras

MAX_LOGPROBS = 20


def warm_up(runner: Runner) -> int:
    """Compile the kernels, and return the memory that the largest steps need."""
    limits = runner.limits
    largest, masks = limits.full_sizes[-1], np.zeros((1, -(-limits.vocab_size // 32)), np.int32)

    def plain(size: int) -> None:
        runner.forward(size)
        runner.draw(size)
        if runner.drafter:
            runner.drafter.draft(min(size, limits.max_rows))

    def with_extras(size: int) -> None:
        free, logprobs = np.full(size, FREE, np.int32), min(MAX_LOGPROBS, limits.vocab_size)
        pooling = np.ones(size, np.float32), np.arange(size, dtype=np.int32)
        runner.draw(size, Extras(free, free, masks, True, logprobs, *pooling))

    with compile_cache(runner.model.group.rank):
        for size in (8, 2048):  # thin and full steps use different kernels
            plain(size)
        with_extras(8)
    # Graphs have memory of their own, apart from what runs outside them.
    in_graphs, outside = _memory_of(lambda: plain(largest)), _memory_of(lambda: with_extras(largest))
    return in_graphs + max(in_graphs, outside) + limits.max_rows * masks.nbytes


def capture_graphs(runner: Runner) -> None:
    sizes, pool = graph_sizes(runner.limits.full_sizes[-1]), torch.cuda.graph_pool_handle()
    runner.forward_graphs.capture(sizes, pool)
    runner.draw_graphs.capture(sizes, pool)
    if runner.drafter:
        runner.drafter.graphs.capture(graph_sizes(runner.limits.max_rows), pool)


def _memory_of(run: Callable[[], object]) -> int:
    run()
    torch.cuda.synchronize()
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    return reserved - torch.cuda.memory_reserved()
