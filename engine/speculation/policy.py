"""How many drafts each row verifies in a step."""

import numpy as np

from batchgen.engine.step import MAX_DRAFTS, NUM_MATCH_KINDS, Limits, Longs, is_full_match

MEMORY = 0.98  # of the counts, from one step to the next
CAUTION = 1.15  # drafts are taken to cost this many times what was measured, so that a doubtful gain is left alone
LENGTHS = np.arange(MAX_DRAFTS + 1, dtype=np.float32)


class DraftPolicy:
    """Gives each row the number of drafts at which its expected cost for a token is least.

    The chance that a draft is accepted is kept by the kind of match that lookup had when the step was planned, which
    is a step older than the drafts themselves. Lookup guesses for every row, drafted or not, so its rate is known
    without trying. A head's is not: its counts fade toward a hopeful prior, which makes it try again now and then.
    """

    def __init__(self, limits: Limits) -> None:
        self._costs = limits.costs
        self._has_head = limits.draft_item_tokens > 0
        self._hits = np.zeros(NUM_MATCH_KINDS)
        self._tries = np.zeros(NUM_MATCH_KINDS)

    def choose(self, matches: Longs, private_lengths: Longs) -> tuple[Longs, int]:
        """Each row's drafts, and how many passes the head makes for them."""
        if not len(matches):
            return matches, 0
        costs, rate = self._costs, (self._hits + (1.5 if self._has_head else 0.1)) / (self._tries + 2)
        expected_tokens = (rate[:, None].astype(np.float32) ** LENGTHS).cumsum(1)[matches]  # [rows, lengths]
        reads = costs.read * private_lengths.astype(np.float32)
        plain = 1 + reads + costs.step / len(matches)
        draft = CAUTION * (1 + costs.draft_token + costs.draft_share * reads + costs.draft_step / len(matches))
        drafts = ((plain[:, None] + draft[:, None] * LENGTHS) / expected_tokens).argmin(1)
        if not self._has_head:
            return drafts, 0
        # All the rows make every pass together, so there are only as many as a good share of them wants.
        needs_head = (drafts > 0) & ~is_full_match(matches)
        passes = int(np.quantile(drafts[needs_head], 0.6)) if needs_head.any() else 0
        return np.where(needs_head, np.minimum(drafts, passes), drafts), passes

    def observe(self, matches: Longs, num_drafts: Longs, hits: Longs) -> None:
        checked = num_drafts if self._has_head else num_drafts + 1
        hits = np.minimum(hits, checked)
        self._hits = MEMORY * self._hits + np.bincount(matches, hits, NUM_MATCH_KINDS)
        self._tries = MEMORY * self._tries + np.bincount(matches, hits + (hits < checked), NUM_MATCH_KINDS)
