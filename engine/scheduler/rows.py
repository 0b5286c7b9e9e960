"""Samples, and the columns that describe the running ones."""

from dataclasses import dataclass, fields
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.constraints.guide import GrammarGuide, Guide
from batchgen.engine.request import Logprobs, Sampling
from batchgen.engine.scheduler.radix import Node
from batchgen.engine.step import Longs

POOLINGS = (None, "last", "mean", "weightedmean")


class Guided(IntEnum):
    NO = 0
    THINKING = 1  # its grammar waits; it takes no drafts, since one might run past the end of the thinking
    MASKED = 2  # it draws its next token under its grammar's mask
    AHEAD = 3  # it has settled tokens to take, or may yet begin to think


@dataclass(slots=True, eq=False)
class Sample:
    """One completion of one prompt, from its submission to its result."""

    request_id: int
    number: int
    seed: int
    sampling: Sampling
    leaf: Node  # where its known tokens ended when it last began to wait
    prompt_length: int
    max_length: int  # prompt included
    new_tokens: int = 0  # what it added to the tree
    serial: int = -1  # of its latest row
    num_cached: int = 0  # of its tokens, when that row started
    stopped: bool = False  # by the caller
    guide: Guide | None = None
    logprobs: Logprobs | None = None  # from before its latest preemption
    embedding: NDArray[np.float32] | None = None  # the sum so far

    @property
    def can_stop(self) -> bool:
        return bool(self.sampling.stop_token_ids) or self.sampling.watched

    @property
    def is_given(self) -> bool:
        """Whether the caller gave its whole output."""
        return type(self.guide) is Guide

    @property
    def guided(self) -> Guided:
        if not isinstance(self.guide, GrammarGuide):
            return Guided.AHEAD if self.guide else Guided.NO
        if self.guide.thinking:
            return Guided.THINKING
        return Guided.AHEAD if self.guide.ahead or self.guide.may_think else Guided.MASKED

    @property
    def num_edits(self) -> int:
        sampling = self.sampling
        return len(sampling.logit_bias) + (len(sampling.stop_token_ids) if sampling.min_tokens else 0)


class Ticket(NamedTuple):
    """For each row that draws in a step, what is needed to read the outcome."""

    serial: Longs
    first_draw: Longs
    num_draws: Longs
    match: Longs  # as known when the step was planned, or -1 if lookup has no guess for the row


@dataclass(slots=True)
class Rows:
    """The running samples in order of admission, which keeps those under one node together."""

    serial: Longs  # ascending, and never used again
    row: Longs  # on the device
    table: Longs  # where its run starts
    header: Longs  # entries of logit edits before that
    capacity: Longs  # of both together
    allocated: Longs  # entries of its run that have a slot
    in_tree: Longs  # how many of those, from the first, the tree owns
    shared: Longs  # how many, from the first, equal those of the row before
    prompt_length: Longs
    max_length: Longs
    length: Longs  # tokens that the host knows
    unfed: Longs  # known tokens that no step has taken yet; 0 once it decodes
    can_stop: Longs  # 1 if it may end before max_length
    watched: Longs
    guided: Longs  # of Guided
    given: Longs  # 1 if the caller gave its whole output
    edits: Longs  # 1 if it has penalties or logit edits
    logprobs: Longs  # 0 for none, else one more than the likeliest tokens wanted
    pooling: Longs  # into POOLINGS
    pending: Longs  # the most tokens that uncollected steps can add
    match: Longs  # the kind of lookup's latest match
    course: Longs  # rows with the same one have the same grammar and output so far, and so the same mask

    @classmethod
    def none(cls) -> "Rows":
        return cls(*np.empty((len(fields(cls)), 0), np.int64))

    def __len__(self) -> int:
        return len(self.serial)

    def select(self, indices: Longs) -> "Rows":
        """The rows at these ascending indices. Two that become neighbours share the least that any between did."""
        selected = Rows(*(getattr(self, column.name)[indices] for column in fields(self)))
        if len(indices):
            selected.shared[1:] = np.minimum.reduceat(self.shared[: indices[-1] + 1], indices[:-1] + 1)
            selected.shared[0] = 0
        return selected

    def extend(self, new: "Rows") -> None:
        for name in (column.name for column in fields(self)):
            setattr(self, name, np.concatenate([getattr(self, name), getattr(new, name)]))

    def find(self, serials: Longs) -> tuple[Longs, Longs]:
        """Which of these rows still run, and their indices."""
        indices = self.serial.searchsorted(serials)
        found = np.flatnonzero(indices < len(self))
        found = found[self.serial[indices[found]] == serials[found]]
        return found, indices[found]
