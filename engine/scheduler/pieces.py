"""Into how many pieces the spans of one launch are split, so that the device shares their items out evenly."""

import numpy as np

from batchgen.engine.step import Longs

MIN_PIECE = 256
ITEM_COST = 128  # in keys: starting an item, and merging its part
SPLITS = np.array([1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32, 48, 64, 96, 128, 192])  # of the longest span


def count_pieces(num_tiles: Longs, num_keys: Longs, splittable: Longs, parallel_items: float) -> Longs:
    """Only the first `splittable` of a span's keys can be split off."""
    pieces, at = np.ones_like(num_tiles), np.flatnonzero(splittable >= 2 * MIN_PIECE)
    if not len(at):
        return pieces
    work = num_tiles @ (num_keys + ITEM_COST)
    tiles, length, longest = num_tiles[at], splittable[at], splittable.max()
    choices = -(-length * SPLITS[longest >= SPLITS * MIN_PIECE, None] // longest)  # [choices, spans]
    costs, items = length / choices + ITEM_COST, choices * tiles
    # A launch takes as long as its work, if spread evenly. But long items come in rounds, however empty the last is.
    even = (work + (items - tiles).sum(1) * ITEM_COST) / parallel_items
    long = items * (2 * costs > costs.max(1, keepdims=True))
    rounds = np.ceil(long.sum(1) / parallel_items) * (long * costs).sum(1) / long.sum(1)
    pieces[at] = choices[np.maximum(even, np.maximum(rounds, costs.max(1))).argmin()]
    return pieces
