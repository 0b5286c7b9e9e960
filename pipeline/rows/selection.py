"""Finds the records that lack a result. That needs no tokenizer, so a run with nothing to do never loads one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from batchgen.pipeline.input.block import Block
from batchgen.pipeline.rows.own_settings import Resolved, SettingsReader
from batchgen.pipeline.rows.prompt_cells import Prompt

_all_samples = lru_cache(64)(range)  # rows that share one object also share its pickle


class Done(Protocol):
    """The results that earlier runs committed."""

    def counts(self, source: str, rows: NDArray[np.integer]) -> NDArray[np.int64]: ...

    def missing(self, source: str, row: int, n: int) -> list[int]: ...


@dataclass(frozen=True)
class Selection:
    """The records of a block that lack a result."""

    block: Block
    indices: list[int]
    samples: Sequence[Sequence[int]]  # [indices]
    settings: list[Resolved]  # [records]
    lines: dict[int, list[Prompt]]  # by index, the prompts of OpenAI Batch lines
    results: int  # that all the records give


def select(block: Block, reader: SettingsReader, done: Done | None = None, limit: int | None = None) -> Selection:
    """Of the first `limit` records."""
    settings, lines = reader.read(block)
    settings = settings[:limit]
    wanted = np.array([row.n for row, _ in settings], np.int64)
    rows = block.first_row + np.arange(len(wanted))
    have = done.counts(block.source, rows) if done else np.zeros_like(wanted)
    indices = np.flatnonzero(have < wanted)
    samples = [
        done.missing(block.source, row, n) if done and begun else _all_samples(n)
        for row, n, begun in zip(*(column[indices].tolist() for column in (rows, wanted, have)), strict=True)
    ]
    return Selection(block, indices.tolist(), samples, settings, lines, int(wanted.sum()))
