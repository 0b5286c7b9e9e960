"""How many of lookup's guesses each row verifies in a step."""

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.step import MAX_DRAFTS, MAX_MATCH, Limits

Longs = NDArray[np.int64]

MEMORY = 0.98  # of the counts, from one step to the next
CAUTION = 1.2  # a draft must be worth this many times its cost, since both are estimates


class DraftPolicy:
    """Drafts as far as the chance of acceptance pays for the extra token.

    Lookup guesses for every row, drafted or not, so its hit rate is known without trying. The rate is kept by the
    match length that the host knew when it planned, which is a step older than the guesses themselves.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._hits = np.zeros(MAX_MATCH + 1)
        self._tries = np.zeros(MAX_MATCH + 1)

    def choose(self, matches: Longs, private_lengths: Longs) -> Longs:
        if not self._limits.speculate or not len(matches):
            return np.zeros_like(matches)
        # In computed tokens: an accepted draft saves the row a step, with its reads and its share of the rest.
        saving = 1 + self._limits.read_cost * private_lengths + self._limits.step_cost / len(matches)
        rate = (self._hits + 0.1) / (self._tries + 2)
        # The j-th draft is accepted with chance rate ** j.
        drafts = np.log(saving / CAUTION) / -np.log(rate)[matches]
        return drafts.clip(0, MAX_DRAFTS).astype(np.int64)

    def observe(self, matches: Longs, num_drafts: Longs, hits: Longs) -> None:
        self._hits = MEMORY * self._hits + np.bincount(matches, hits, MAX_MATCH + 1)
        self._tries = MEMORY * self._tries + np.bincount(matches, hits + (hits <= num_drafts), MAX_MATCH + 1)
