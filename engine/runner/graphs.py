"""CUDA graphs of a function of one size."""

import warnings
from bisect import bisect_left
from collections.abc import Callable
from typing import Any

import torch


def graph_sizes(limit: int) -> list[int]:
    """Close enough that padding costs little more than the matrix kernels' own tiles do."""
    small = [8, 32, 64, 128, 192, 256, 320, 384, 512, 640, 768, 1024, 1152]
    return [*small, *range(1280, 3072, 256), *range(3072, 6144, 512), *range(6144, limit + 1, 1024)]


class Graphs:
    """Runs `function(size)`, through the next larger graph once they are captured."""

    def __init__(self, function: Callable[[int], object]) -> None:
        self._function = function
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._sizes: list[int] = []

    def capture(self, sizes: list[int], pool: Any) -> None:
        if self._waits_for_device(sizes[0]):  # as some of transformers' model code does
            return
        for size in reversed(sizes):  # the smaller graphs fit in the memory of the largest
            # Not torch.cuda.graph, which waits for the device and empties the allocator's cache each time.
            graph = self._graphs[size] = torch.cuda.CUDAGraph()
            graph.capture_begin(pool=pool)
            self._function(size)
            graph.capture_end()
        self._sizes = sizes

    def _waits_for_device(self, size: int) -> bool:
        with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            self._function(size)
        except RuntimeError as error:
            if "synchroniz" not in str(error):
                raise
            return True
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return False

    def padded(self, size: int) -> int:
        return self._sizes[bisect_left(self._sizes, size)] if self._sizes else size

    def run(self, padded_size: int) -> None:
        self._graphs[padded_size].replay() if self._graphs else self._function(padded_size)
