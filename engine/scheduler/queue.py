"""The order in which waiting samples start.

Depth first through the radix tree, so that a prefix is wanted for one stretch of time and its rows run side by side.
Among siblings, cached ones go first, before they are evicted, and then long ones, so that the job's tail is short.
"""

import heapq
from itertools import count

from batchgen.engine.scheduler.radix import Node, RadixTree
from batchgen.engine.scheduler.rows import Sample

CACHED = 1 << 40


class Queue:
    def __init__(self, tree: RadixTree) -> None:
        self._tree = tree
        self._samples: dict[Node, list[Sample]] = {}
        self._cursor = tree.root
        self._arrivals = count()
        self.num_tokens = 0  # that the waiting samples compute at most

    def __bool__(self) -> bool:
        return bool(self._samples)

    def push(self, samples: list[Sample]) -> None:
        """Add samples that wait at one node and are equally long."""
        leaf, steps = samples[0].leaf, samples[0].max_length - samples[0].leaf.end
        node = leaf
        while node.parent:
            rank = -steps - (CACHED if node.slots else 0)
            if node.num_waiting and rank >= node.rank:
                break
            node.rank = rank
            heapq.heappush(node.parent.queue, (rank, next(self._arrivals), node.first))
            node = node.parent
        self._tree.want(leaf, len(samples))
        self._samples.setdefault(leaf, []).extend(reversed(samples))
        self.num_tokens += sum(map(_tokens_to_compute, samples))

    def peek(self) -> Sample:
        """The next sample. The queue is not empty."""
        node = self._cursor
        while node.parent and not node.num_waiting:
            node = node.parent
        while node not in self._samples:
            rank, _, token = node.queue[0]
            child = node.children.get(token)
            if child and child.num_waiting and child.rank == rank:
                node = child
            else:
                heapq.heappop(node.queue)
        return self._samples[node][-1]

    def pop(self, sample: Sample) -> None:
        """Remove the sample that `peek` gave. The caller acquires its node."""
        self._cursor = sample.leaf
        self._samples[sample.leaf].pop()
        if not self._samples[sample.leaf]:
            del self._samples[sample.leaf]
        self.num_tokens -= _tokens_to_compute(sample)


def _tokens_to_compute(sample: Sample) -> int:
    return sample.new_tokens + sample.max_length - sample.leaf.end - 1
