"""Copies of a hybrid's recurrent state at the tree's branch points, and the segments that take rows past them.

Cached keys are of use to such a model only up to a snapshot, so a row computes all that follows the last one on its
path. A node's snapshot is the state before its last token, since a row must compute a token to draw after it.
"""

from collections import OrderedDict

import numpy as np

from batchgen.engine.scheduler.radix import Node
from batchgen.engine.scheduler.ragged import pack, starts_of
from batchgen.engine.scheduler.rows import Rows, Sample
from batchgen.engine.step import NUM_LEVELS, Ints, Limits, Longs, Segment

# In tokens saved: what pays for writing a state and reading it again, and for ending a step early.
WORTH_A_SNAPSHOT, WORTH_A_STEP = 16, 256


class Snapshots:
    def __init__(self, limits: Limits) -> None:
        self._states: OrderedDict[Node, int] = OrderedDict()  # the least lately used first
        self._free = list(range(limits.max_rows + 1, limits.max_rows + 1 + limits.num_snapshots))
        self._capacity = limits.num_snapshots
        self._levels: dict[int, int] = {}  # the snapshots that this step uses, and from which level they can be read
        self._fed: list[tuple[int, int, int, int, int, int]] = []  # the row's index, then as Segment within the row
        self._missed = 0  # what the snapshots that this step had no level for would have saved

    @property
    def has_room(self) -> bool:
        """Whether one more row of this step could read a snapshot and take those that pay."""
        return not self._levels or (len(self._levels) + 2 <= self._capacity and self._missed < WORTH_A_STEP)

    def find(self, sample: Sample) -> tuple[int, int]:
        """The position from which a starting sample must be computed, and the state there."""
        for node in sample.leaf.upward():
            if node.end <= sample.num_cached and node in self._states:
                self._states.move_to_end(node)
                self._levels.setdefault(self._states[node], 0)
                return node.end - 1, self._states[node]
        return 0, 0

    def feed(self, index: int, own: int, sample: Sample, start: int, count: int, source: int) -> None:
        """The row at `index`, whose state is `own`, takes `count` tokens from the position `start` and a state."""
        path, done, level = sample.leaf.upward()[::-1], 0, self._levels.get(source, 0)
        for node, below in zip(path, [*path[1:], None], strict=True):
            stop = node.end - 1 - start
            if not done <= stop < count or node in self._states:
                continue
            # Even if nothing waits, rows have parted at a branch before, and a conversation goes on from its end.
            likely = len(node.children) > 1 or (not below and sample.sampling.cache_output)
            saved = max(node.num_waiting - bool(below and below.num_waiting), likely) * self._spared_by(node)
            if level == NUM_LEVELS - 1:
                self._missed += saved
            elif saved >= WORTH_A_SNAPSHOT and (target := self._take(node, saved)):
                self._fed.append((index, done, stop - done, source, target, level))
                level, source, done = level + 1, target, stop
                self._levels[target] = level
        self._fed.append((index, done, count - done, source, own, level))

    def take_segments(self, rows: Rows, num_tokens: Longs) -> Ints:
        """The step's: those that `feed` made, and one for each other row that has tokens."""
        fed = np.array(self._fed, np.int64).reshape(-1, 1 + len(Segment))
        first_tokens, decodes = starts_of(num_tokens), num_tokens > 0
        decodes[fed[:, 0]] = False
        fed[:, 1] += first_tokens[fed[:, 0]]
        decoded = pack(first_tokens[decodes], num_tokens[decodes], rows.row[decodes], rows.row[decodes], 0)
        segments = np.concatenate([decoded, fed[:, 1:].astype(np.int32)])
        self._fed, self._levels, self._missed = [], {}, 0
        return segments[np.lexsort((-segments[:, Segment.NUM_TOKENS], segments[:, Segment.LEVEL]))]

    def _spared_by(self, node: Node) -> int:
        """The tokens that a row need not compute thanks to this node's snapshot."""
        return node.end - next((above.end for above in node.upward()[1:] if above in self._states), 1)

    def _take(self, node: Node, saved: int) -> int | None:
        """A snapshot that rows wait for gives way only to one that saves more than it costs to compute it again."""
        if not self._free:
            unused = [held for held, state in self._states.items() if state not in self._levels]
            victim = next((held for held in unused if not held.num_waiting), None)
            victim = victim or min(unused, key=self._spared_by, default=None)
            if not victim or (victim.num_waiting and self._spared_by(victim) > saved):
                return None
            self._free.append(self._states.pop(victim))
        state = self._states[node] = self._free.pop()
        return state
