"""The radix tree of every prompt that waits, runs or is still cached.

Waiting prompts are in the tree too, so it knows which cached tokens will be wanted again.
"""

from collections import OrderedDict

import numpy as np

from batchgen.engine.scheduler.ragged import common_length
from batchgen.engine.scheduler.slots import NO_SLOTS, SlotPool
from batchgen.engine.step import Ints

MAX_UNWANTED = 1 << 16  # nodes; with millions, each of Python's full garbage collections would stall the GPU


class Node:
    """A run of tokens. Its slots cover the start of the run, and it has any only if its ancestors are whole."""

    __slots__ = ("children", "end", "first", "num_running", "num_waiting", "parent", "queue", "rank", "slots", "tokens")

    def __init__(self, parent: "Node | None", tokens: Ints, slots: Ints = NO_SLOTS) -> None:
        self.parent = parent
        self.tokens = tokens
        self.first: int = tokens.item(0) if parent else -1
        self.slots = slots
        self.end: int = len(tokens) + (parent.end if parent else 0)
        self.children: dict[int, Node] = {}  # by first token
        # The samples here, and the children with any below. Most changes then stop a node or two above the leaf.
        self.num_running = 0
        self.num_waiting = 0
        self.rank = 0  # among its siblings; the lowest goes first
        self.queue: list[tuple[int, int, int]] = []  # a heap of the children's rank, arrival and first token
        if parent:
            parent.children[self.first] = self

    def upward(self, beyond: int = 0) -> list["Node"]:
        """This node and its ancestors, as far as they end beyond so many tokens. The root is never among them."""
        path, node = [], self
        while node.parent and node.end > beyond:
            path.append(node)
            node = node.parent
        return path


def common_end(a: Node, b: Node) -> int:
    """How many tokens the texts that end at two nodes share."""
    while a is not b:
        if a.end < b.end:
            a, b = b, a
        assert a.parent
        a = a.parent
    return a.end


class RadixTree:
    def __init__(self, num_slots: int) -> None:
        self.root = Node(None, NO_SLOTS)
        self.pool = SlotPool(num_slots)
        # Nodes with slots that no running row reads, oldest first, which puts children before their parents.
        self._unwanted: OrderedDict[Node, None] = OrderedDict()
        self._wanted: OrderedDict[Node, None] = OrderedDict()
        self._num_idle_slots = 0

    @property
    def num_available(self) -> int:
        """Slots that are free or that eviction would free."""
        return self.pool.num_free + self._num_idle_slots

    def insert(self, tokens: Ints, below: Node) -> tuple[Node, int]:
        """Return the node at which `tokens`, continuing from `below`, end, and how many are new to the tree."""
        node = below
        while len(tokens):
            child = node.children.get(tokens.item(0))
            if child is None:
                return Node(node, tokens.copy()), len(tokens)  # a view would keep the whole batch alive
            common = common_length(child.tokens, tokens)
            node = child if common == len(child.tokens) else self._split(child, common)
            tokens = tokens[common:]
        return node, 0

    def want(self, leaf: Node, count: int) -> None:
        """Count samples as waiting at this node. Every `insert` is followed by this or by `prune`."""
        node, moved = leaf, False
        while node.parent and (count or moved):
            node.num_waiting, count = node.num_waiting + count, int(not node.num_waiting)
            if moved := not node.num_running and len(node.slots) > 0:
                self._mark_idle(node)
            node = node.parent

    def prune(self, leaf: Node) -> None:
        """Drop the nodes up from here that hold nothing, and that nothing waits for."""
        for node in leaf.upward():
            if not len(node.slots):
                self._shorten(node, 0)

    def cost_of(self, leaf: Node) -> tuple[int, int]:
        """The tokens that running this prompt would compute, and the available slots that it would take up."""
        node, cached = leaf, 0
        while node.parent and not node.num_running:
            node, cached = node.parent, cached + len(node.slots)
        return leaf.end - node.end - cached, leaf.end - node.end

    def acquire(self, leaf: Node, filled: list[tuple[Ints, Ints]]) -> None:
        """Turn a waiting sample into a running one, giving a slot to each token that lacks one.

        The new slots, with their tokens, are added to `filled`.
        """
        node, started = leaf, []
        while node.parent:
            node.num_waiting -= 1
            if node.num_waiting:
                break
            node = node.parent
        node = leaf
        while node.parent:
            node.num_running += 1
            if node.num_running > 1:
                break
            if len(node.slots):
                del self._wanted[node]
                self._num_idle_slots -= len(node.slots)
            started.append(node)
            node = node.parent
        for node in reversed(started):
            if (had := len(node.slots)) < len(node.tokens):
                slots = self.allocate(len(node.tokens) - had)
                filled.append((slots, node.tokens[had:]))
                node.slots = np.concatenate([node.slots, slots]) if had else slots

    def release(self, leaf: Node, num_computed: int) -> None:
        """A sample stops running. Slots that it was given and never filled are freed."""
        node = leaf
        while node.parent:
            node.num_running -= 1
            if node.num_running:
                break
            if node.end > num_computed:
                self._shorten(node, max(0, num_computed - node.end + len(node.tokens)))
            if len(node.slots):
                self._num_idle_slots += len(node.slots)
                self._mark_idle(node)
            node = node.parent
        while len(self._unwanted) > MAX_UNWANTED:
            self._evict(self._unwanted, self._num_idle_slots)

    def adopt(self, leaf: Node, below: Node, slots: Ints) -> None:
        """Keep a running row's computed tokens from `below` to `leaf`, unless they are cached.

        Nothing is kept below a node that another running row holds, since that row may not have computed it yet.
        """
        keeping, path = True, leaf.upward(below.end)
        for node in reversed(path):
            own, slots = slots[: len(node.tokens)], slots[len(node.tokens) :]
            keeping = keeping and not node.num_running
            self.pool.give(own[: len(node.slots)] if keeping else own)
            if keeping and len(own) > len(node.slots):
                self._num_idle_slots += len(own) - len(node.slots)
                node.slots = np.concatenate([node.slots, own[len(node.slots) :]])
        for node in path:
            if not node.num_running and len(node.slots):
                self._mark_idle(node)

    def allocate(self, count: int) -> Ints:
        """Take slots, evicting no more than it must. The caller has checked `num_available`."""
        while (short := count - self.pool.num_free) > 0:
            self._evict(self._unwanted or self._wanted, short)
        return self.pool.take(count)

    def _evict(self, idle: OrderedDict[Node, None], most: int) -> None:
        node = next(iter(idle))
        kept = max(len(node.slots) - most, 0)
        self._num_idle_slots -= len(node.slots) - kept
        self._shorten(node, kept)
        if not kept:
            del idle[node]

    def _shorten(self, node: Node, num_slots: int) -> None:
        """A node that is left with no slots leaves the tree, unless a sample waits for it."""
        self.pool.give(node.slots[num_slots:])
        node.slots = node.slots[:num_slots]
        if not num_slots and not node.num_waiting and node.parent:
            del node.parent.children[node.first]

    def _mark_idle(self, node: Node) -> None:
        self._unwanted.pop(node, None)
        idle = self._wanted if node.num_waiting else self._unwanted
        idle[node] = None
        idle.move_to_end(node)

    def _split(self, node: Node, at: int) -> Node:
        """Move a node's first tokens into a new parent. The lower half stays the object that samples point at."""
        upper = Node(node.parent, node.tokens[:at], node.slots[:at])
        upper.num_running, upper.num_waiting = min(node.num_running, 1), min(node.num_waiting, 1)
        node.parent, node.tokens, node.slots = upper, node.tokens[at:], node.slots[at:]
        node.first = node.tokens.item(0)
        upper.children[node.first] = node
        upper.rank, upper.queue = node.rank, [(node.rank, 0, node.first)]
        if not len(node.slots):
            self._unwanted.pop(node, None)
            self._wanted.pop(node, None)
            if not node.num_waiting:
                upper.children.clear()
        return upper
