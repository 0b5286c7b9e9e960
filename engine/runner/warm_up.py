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
    smallest, *_, largest = graph_sizes(limits.full_sizes[-1])
    free = np.full(largest, FREE, np.int32)
    masks = np.zeros((1, -(-limits.vocab_size // 32)), np.int32)
    logprobs = min(MAX_LOGPROBS, limits.vocab_size)
    extras = Extras(free, free, masks, True, logprobs, np.ones(largest, np.float32), np.arange(largest, dtype=np.int32))

    def plain(size: int) -> None:
        runner.forward(size)
        runner.draw(size)
        if runner.drafter:
            runner.drafter.draft(min(size, limits.max_rows))

    with compile_cache():
        plain(smallest)
        # Graphs have memory of their own, apart from what runs outside them.
        in_graphs = _memory_of(lambda: plain(largest))
        outside = _memory_of(lambda: runner.draw(largest, extras))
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
