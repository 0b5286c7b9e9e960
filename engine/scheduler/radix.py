"""The radix tree of every prompt that waits, runs or is still cached.

Waiting prompts are in the tree too, so it knows which cached tokens will be wanted again.
"""

from collections import OrderedDict

from batchgen.engine.scheduler.runs import Run, common_length, new_run
from batchgen.engine.scheduler.slots import SlotPool

MAX_UNWANTED = 1 << 16  # nodes; millions would take gigabytes, and make each visit a miss in the CPU's cache
EMPTY = new_run()  # nodes can share it, since their runs are only ever replaced


class Node:
    """A run of tokens. Its slots cover the start of the run, and it has any only if its ancestors are whole."""

    __slots__ = ("children", "end", "first", "num_running", "num_waiting", "parent", "queue", "rank", "slots", "tokens")

    def __init__(self, parent: "Node | None", tokens: Run, slots: Run = EMPTY) -> None:
        self.parent = parent
        self.tokens = tokens
        self.first = tokens[0] if parent else -1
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
        self.root = Node(None, EMPTY)
        self.pool = SlotPool(num_slots)
        # Nodes with slots that no running row reads, oldest first, which puts children before their parents.
        self._unwanted: OrderedDict[Node, None] = OrderedDict()
        self._wanted: OrderedDict[Node, None] = OrderedDict()
        self._num_idle_slots = 0

    @property
    def num_available(self) -> int:
        """Slots that are free or that eviction would free."""
        return self.pool.num_free + self._num_idle_slots

    def insert(self, tokens: Run) -> tuple[Node, int]:
        """Return the node at which the tokens end, and how many are new to the tree."""
        node, length = self.root, len(tokens)
        while (start := node.end) < length:
            child = node.children.get(tokens[start])
            if child is None:
                return Node(node, tokens[start:]), length - start
            piece = tokens[start : child.end]
            node = child if piece == child.tokens else self._split(child, common_length(piece, child.tokens))
        return node, 0

    def want(self, leaf: Node, count: int) -> None:
        """Count samples as waiting at this node. Every `insert` is followed by this or by `prune`."""
        node, moved = leaf, False
        while node.parent and (count or moved):
            node.num_waiting, count = node.num_waiting + count, not node.num_waiting
            if moved := not node.num_running and bool(node.slots):
                self._mark_idle(node)
            node = node.parent

    def prune(self, leaf: Node) -> None:
        """Drop the nodes up from here that hold nothing, and that nothing waits for."""
        for node in leaf.upward():
            if not node.slots:
                self._shorten(node, 0)

    def cost_of(self, leaf: Node) -> tuple[int, int]:
        """The tokens that running this prompt would compute, and the available slots that it would take up."""
        node, cached = leaf, 0
        while node.parent and not node.num_running:
            node, cached = node.parent, cached + len(node.slots)
        return leaf.end - node.end - cached, leaf.end - node.end

    def acquire(self, leaf: Node, new_slots: Run, new_tokens: Run) -> None:
        """Turn a waiting sample into a running one, giving a slot to each token that lacks one.

        Those slots and tokens are added to the two runs.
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
            if node.slots:
                del self._wanted[node]
                self._num_idle_slots -= len(node.slots)
            started.append(node)
            node = node.parent
        for node in reversed(started):
            if (had := len(node.slots)) < len(node.tokens):
                slots = self.allocate(len(node.tokens) - had)
                new_slots += slots
                new_tokens += node.tokens[had:] if had else node.tokens
                node.slots = node.slots + slots if had else slots

    def release(self, leaf: Node, num_computed: int) -> None:
        """A sample stops running. Slots that it was given and never filled are freed."""
        node = leaf
        while node.parent:
            node.num_running -= 1
            if node.num_running:
                break
            if node.end > num_computed:
                self._shorten(node, max(0, num_computed - node.end + len(node.tokens)))
            if node.slots:
                self._num_idle_slots += len(node.slots)
                (self._wanted if node.num_waiting else self._unwanted)[node] = None
            node = node.parent
        while len(self._unwanted) > MAX_UNWANTED:
            self._evict(self._unwanted, self._num_idle_slots)

    def adopt(self, leaf: Node, below: Node, slots: Run) -> None:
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
                node.slots = node.slots + own[len(node.slots) :]
        for node in path:
            if not node.num_running and node.slots:
                self._mark_idle(node)

    def allocate(self, count: int) -> Run:
        """Take slots, evicting no more than it must. The caller has checked `num_available`."""
        while (short := count - self.pool.num_free) > 0:
            self._evict(self._unwanted or self._wanted, short)
        return self.pool.take(count)

    def dismantle(self) -> None:
        """Parents and children point at each other, which would leave a dropped tree to the garbage collector."""
        nodes = [self.root]
        for node in nodes:
            nodes += node.children.values()
            node.children.clear()

    def _evict(self, idle: OrderedDict[Node, None], most: int) -> None:
        node = next(iter(idle))
        kept = len(node.slots) - most if len(node.slots) > most else 0
        self._num_idle_slots -= len(node.slots) - kept
        self._shorten(node, kept)
        if not kept:
            del idle[node]

    def _shorten(self, node: Node, num_slots: int) -> None:
        """A node that is left with no slots leaves the tree, unless a sample waits for it."""
        if num_slots:
            self.pool.give(node.slots[num_slots:])
            node.slots = node.slots[:num_slots]
            return
        self.pool.give(node.slots)
        node.slots = EMPTY
        if not node.num_waiting and node.parent:
            del node.parent.children[node.first]

    def _mark_idle(self, node: Node) -> None:
        self._unwanted.pop(node, None)
        idle = self._wanted if node.num_waiting else self._unwanted
        idle[node] = None
        idle.move_to_end(node)

    def _split(self, node: Node, at: int) -> Node:
        """Move a node's first tokens into a new parent. The lower half stays the object that samples point at."""
        upper = Node(node.parent, node.tokens[:at], node.slots[:at])
        upper.num_running, upper.num_waiting = node.num_running > 0, node.num_waiting > 0
        node.parent, node.tokens, node.slots = upper, node.tokens[at:], node.slots[at:]
        node.first = node.tokens[0]
        upper.children[node.first] = node
        upper.rank, upper.queue = node.rank, [(node.rank, 0, node.first)]
        if not node.slots:
            self._unwanted.pop(node, None)
            self._wanted.pop(node, None)
            if not node.num_waiting:
                upper.children.clear()
        return upper
