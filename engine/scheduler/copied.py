"""Which spans of attention go to the kernel that works on copies, and what is copied for them."""

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.scheduler.ragged import expand, starts_of
from batchgen.engine.step import Copying, Ints, Longs


def choose_copied(num_tokens: Longs, num_keys: Longs, copying: Copying | None) -> NDArray[np.bool_]:
    if not copying:
        return np.zeros(len(num_keys), bool)
    worth = (num_tokens >= copying.min_tokens) & (copying.min_keys <= num_keys) & (num_keys <= copying.max_keys)
    return worth & ((whole_blocks(num_keys, copying) * worth).cumsum() <= copying.max_keys)


def copied_entries(table: Longs, start: Longs, end: Longs, copying: Copying) -> tuple[Ints, Longs]:
    """`CopiedSpans.entries` for these spans, and what stands for their `table` there."""
    padded = whole_blocks(end - start, copying)
    span, place = expand(padded)
    entries = np.minimum((table + start)[span] + place, (table + end - 1)[span])
    return entries.astype(np.int32), starts_of(padded) - start


def whole_blocks(num_keys: Longs, copying: Copying) -> Longs:
    return -(-num_keys // copying.block) * copying.block
