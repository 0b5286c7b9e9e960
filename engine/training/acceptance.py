"""How many of a head's likeliest drafts the examples bear out."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from batchgen.engine.speculation.head import Head
from batchgen.engine.step import MAX_DRAFTS
from batchgen.engine.training.target import States
from batchgen.engine.training.unroll import ahead, chain_starts, unroll


@dataclass(frozen=True)
class Acceptance:
    rows: int
    by_position: list[float]  # the share of first drafts accepted, then of second drafts after an accepted first...
    tokens_a_step: list[float]  # with one draft a step, with two...


@torch.no_grad()
def measure_acceptance(head: Head, batches: Sequence[States]) -> Acceptance:
    runs = [row for batch in batches for row in _runs(head, batch)]
    walks = [[hits for row in runs for hits in _walk(row, drafts)] for drafts in range(1, MAX_DRAFTS + 1)]
    reached = np.bincount(walks[-1], minlength=MAX_DRAFTS + 1)[::-1].cumsum()[::-1]
    by_position = reached[1:] / np.maximum(reached[:-1], 1)
    return Acceptance(len(runs), by_position.tolist(), [sum(map(len, runs)) / len(walk) for walk in walks])


def _runs(head: Head, batch: States) -> list[list[int]]:
    """For each row, and each of its output tokens but the last: how many drafts in a row are right after it."""
    starts, right = chain_starts(batch), []
    for turn, logits in enumerate(unroll(head, batch, MAX_DRAFTS)):
        drafts = logits.argmax(-1) if head.target_ids is None else head.target_ids[logits.argmax(-1)]
        right.append((drafts == ahead(batch.ids, starts, turn + 1)) & ahead(batch.is_output, starts, turn + 1))
    runs = torch.stack(right).cumprod(0).sum(0).cpu()
    counted = (ahead(batch.is_output, starts, 0) & ahead(batch.is_output, starts, 1)).cpu()
    return [row[mask].tolist() for row, mask in zip(runs, counted, strict=True)]


def _walk(runs: list[int], drafts: int) -> list[int]:
    """The accepted drafts of each step. Steps start where a draft failed, so a mean over all tokens would flatter."""
    steps, position = [], 0
    while position < len(runs):
        steps.append(min(runs[position], drafts))
        position += steps[-1] + 1
    return steps
