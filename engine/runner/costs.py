"""Measures what the draft policy weighs, on steps of padding."""

import time
from collections.abc import Callable
from functools import partial

import torch

from batchgen.engine.runner.runner import Runner
from batchgen.engine.step import Costs


def measure_costs(runner: Runner) -> Costs:
    table, slot_bytes = runner.buffers.table, runner.attention.slot_bytes
    few, many, repeats = (8, 2048, 2) if table.is_cuda else (1, 32, 1)

    def seconds(run: Callable[[], object]) -> float:
        times = []
        for _ in range(repeats):
            start = time.perf_counter()
            run()
            if table.is_cuda:
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        return min(times)

    def line(*halves: Callable[[int], None]) -> tuple[float, float]:
        """The seconds of an empty step, and of each token."""
        short, long = (sum(seconds(partial(half, size)) for half in halves) for size in (few, many))
        return short, max(long - short, long / 20) / (many - few)

    step, token = line(runner.forward_graphs.run, runner.draw_graphs.run)
    read = seconds(table.max) / table.nbytes * slot_bytes
    if not (drafter := runner.drafter):
        return Costs(step / token, read / token)
    drafter.rewind()
    draft_step, draft_token = line(drafter.graphs.run)
    share = drafter.attention.slot_bytes / slot_bytes
    return Costs(step / token, read / token, draft_step / token, draft_token / token, share)
