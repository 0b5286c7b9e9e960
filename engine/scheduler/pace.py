"""How many tokens a step should hold.

A job takes at least as many steps as its longest row has tokens. If all prompts were computed at once, the last
hundreds of those steps would carry a few rows each and wait on memory. Spreading the prompts over them keeps every
step at a size where matrix products are efficient, and ends the job sooner.
"""

from bisect import bisect_left

from batchgen.engine.scheduler.queue import Queue
from batchgen.engine.scheduler.rows import Rows


def choose_step_size(rows: Rows, queue: Queue, num_decoding: int, full_sizes: tuple[int, ...]) -> int:
    if not len(rows) or not queue:
        return full_sizes[-1]
    remaining = rows.max_length - rows.length
    steps_left = int(remaining.max())
    upcoming = queue.peek()
    if upcoming.max_length - upcoming.leaf.end >= steps_left:  # every step that it waits makes the job longer
        return full_sizes[-1]
    tokens_left = queue.num_tokens + int(remaining.sum()) + int(rows.unfed[-1])
    wanted = max(tokens_left // steps_left, num_decoding)
    return full_sizes[min(bisect_left(full_sizes, wanted), len(full_sizes) - 1)]
