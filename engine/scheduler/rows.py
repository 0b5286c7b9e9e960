"""Samples, and the columns that describe the running ones."""

from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np

from batchgen.engine.request import Sampling
from batchgen.engine.scheduler.radix import Node
from batchgen.engine.scheduler.ragged import Longs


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
    stopped: bool = False  # by the caller

    @property
    def can_stop(self) -> bool:
        return bool(self.sampling.stop_token_ids) or self.sampling.watched


class Row(NamedTuple):
    """One entry of each column of `Rows`."""

    serial: int
    row: int
    table: int
    capacity: int
    allocated: int
    in_tree: int
    shared: int
    prompt_length: int
    max_length: int
    length: int
    unfed: int
    can_stop: int
    watched: int
    pending: int = 0
    match: int = 0


@dataclass(slots=True)
class Rows:
    """The running samples in order of admission, which keeps those under one node together."""

    serial: Longs  # ascending, and never used again
    row: Longs  # on the device
    table: Longs  # where its run starts
    capacity: Longs  # of its run
    allocated: Longs  # entries of its run that have a slot
    in_tree: Longs  # how many of those, from the first, the tree owns
    shared: Longs  # how many, from the first, equal those of the row before
    prompt_length: Longs
    max_length: Longs
    length: Longs  # tokens that the host knows
    unfed: Longs  # known tokens that no step has taken yet; 0 once it decodes
    can_stop: Longs  # 1 if it may end before max_length
    watched: Longs
    pending: Longs  # the most tokens that uncollected steps can add
    match: Longs  # the length of lookup's latest match

    @classmethod
    def of(cls, rows: list[Row]) -> "Rows":
        return cls(*np.array(rows, np.int64).reshape(-1, len(Row._fields)).T.copy())

    def __len__(self) -> int:
        return len(self.serial)

    def select(self, indices: Longs) -> "Rows":
        """The rows at these ascending indices. Two that become neighbours share the least that any between did."""
        selected = Rows(*(getattr(self, column.name)[indices] for column in fields(self)))
        if len(indices):
            selected.shared[1:] = np.minimum.reduceat(self.shared[: indices[-1] + 1], indices[:-1] + 1)
            selected.shared[0] = 0
        return selected

    def extend(self, rows: list[Row]) -> None:
        new = Rows.of(rows)
        for name in Row._fields:
            setattr(self, name, np.concatenate([getattr(self, name), getattr(new, name)]))

    def find(self, serials: Longs) -> tuple[Longs, Longs]:
        """Which of these rows still run, and their indices."""
        indices = self.serial.searchsorted(serials)
        found = np.flatnonzero(indices < len(self))
        found = found[self.serial[indices[found]] == serials[found]]
        return found, indices[found]
