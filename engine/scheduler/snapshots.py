"""Copies of a hybrid's recurrent state at the tree's branch points, and the segments that take rows past them.

Cached keys are of use to such a model only up to a snapshot, so a row computes all that follows the last one on its
path. A node's snapshot is the state before its last token, since a row must compute a token to draw after it.
"""

from collections import OrderedDict

import numpy as np

from batchgen.engine.scheduler.radix import Node
from batchgen.engine.scheduler.ragged import pack, starts_of
from batchgen.engine.scheduler.rows import Rows
from batchgen.engine.step import NUM_LEVELS, Ints, Limits, Longs, Segment

MIN_SAVED = 16  # tokens; writing a state and reading it again costs as much as a few


class Snapshots:
    def __init__(self, limits: Limits) -> None:
        self._states: OrderedDict[Node, int] = OrderedDict()  # the least lately used first
        self._free = list(range(limits.max_rows + 1, limits.max_rows + 1 + limits.num_snapshots))
        self._capacity = limits.num_snapshots
        self._levels: dict[int, int] = {}  # the snapshots that this step uses, and from which level they can be read
        self._fed: list[tuple[int, int, int, int, int, int]] = []  # the row's index, then as Segment within the row

    @property
    def has_room(self) -> bool:
        """Whether one more row of this step could read a snapshot and take another."""
        return not self._levels or len(self._levels) + 2 <= self._capacity

    def find(self, leaf: Node, num_cached: int) -> tuple[int, int]:
        """The position from which a prompt that has this many tokens cached must be computed, and the state there."""
        for node in leaf.upward():
            if node.end <= num_cached and node in self._states:
                self._states.move_to_end(node)
                self._levels.setdefault(self._states[node], 0)
                return node.end - 1, self._states[node]
        return 0, 0

    def feed(self, index: int, own: int, leaf: Node, start: int, count: int, source: int) -> None:
        """The row at `index`, whose state is `own`, takes `count` tokens from the position `start` and a state."""
        path, done = leaf.upward()[::-1], 0
        level = self._levels.get(source, 0)
        last = max((node.end - 1 for node in path if node in self._states and node.end - 1 <= start), default=0)
        for node, below in zip(path, [*path[1:], None], strict=True):
            stop = node.end - 1 - start
            # A branch that nothing waits for has been taken before, and may well be again.
            users = max(node.num_waiting - (below.num_waiting if below else 0), len(node.children) > 1)
            pays = done <= stop < count and users * (node.end - 1 - last) >= MIN_SAVED and node not in self._states
            if pays and level < NUM_LEVELS - 1 and (target := self._take(node)):
                self._fed.append((index, done, stop - done, source, target, level))
                level, source, done, last = level + 1, target, stop, node.end - 1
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
        self._fed, self._levels = [], {}
        return segments[np.lexsort((-segments[:, Segment.NUM_TOKENS], segments[:, Segment.LEVEL]))]

    def _take(self, node: Node) -> int | None:
        if not self._free:
            unused = [held for held, state in self._states.items() if state not in self._levels]
            if not unused:
                return None
            self._free.append(self._states.pop(next((held for held in unused if not held.num_waiting), unused[0])))
        state = self._states[node] = self._free.pop()
        return state
