"""Turns a step's rows into attention items, reading each shared prefix once for all the rows under it."""

from typing import NamedTuple

import numpy as np

from batchgen.engine.scheduler.copied import choose_copied, copied_entries, whole_blocks
from batchgen.engine.scheduler.pieces import count_pieces
from batchgen.engine.scheduler.ragged import expand, pack, starts_of
from batchgen.engine.step import OWN_PART, CopiedSpans, Ints, Limits, Longs

MIN_SHARED = 32  # a shorter span costs more to merge than to read again


class Queries(NamedTuple):
    """The rows that have tokens in the step, in the order of those tokens."""

    num_tokens: Longs
    table: Longs
    first: Longs  # the first token's position is at least this
    end: Longs  # and the last one's is below this
    shared: Longs


class Spans(NamedTuple):
    """Neighbouring rows, and positions that they all attend to."""

    first_row: Longs
    num_rows: Longs
    start: Longs
    end: Longs
    level: Longs  # how many shared spans come before this one


class Work(NamedTuple):
    items: Ints
    copied: CopiedSpans | None
    chunks: Ints
    num_parts: Longs  # [rows] for each of the row's tokens, besides its own


def plan_attention(queries: Queries, limits: Limits, min_chunk: int | None) -> Work:
    num_tokens = queries.num_tokens
    first_token = starts_of(num_tokens)
    size, copying = limits.item_tokens, limits.copying
    alone = num_tokens >= 4 * size  # a row that fills its own items gains nothing from company
    is_chunk = (num_tokens >= 16 * size) & (num_tokens * queries.end >= (min_chunk or np.inf))
    if copying:  # but each would copy a long prefix
        prefix = np.maximum(queries.shared, np.roll(queries.shared, -1))
        alone &= is_chunk | (prefix < np.maximum(num_tokens, copying.min_keys))
    levels, covered = _shared_levels(queries, alone, limits.max_parts // 2)
    own = np.flatnonzero(~is_chunk)
    levels.append(Spans(own, np.ones_like(own), covered[own], queries.end[own], np.full_like(own, len(levels))))
    spans = Spans(*map(np.concatenate, zip(*levels, strict=True)))
    is_own = spans.level == len(levels) - 1

    last_row = spans.first_row + spans.num_rows - 1
    span_tokens = first_token[last_row] + num_tokens[last_row] - first_token[spans.first_row]
    num_keys = spans.end - spans.start
    # Where drafts leave a row's end unknown, its last slots may hold anything.
    is_known = ~is_own | (queries.first + num_tokens == queries.end)[spans.first_row]
    is_copied = choose_copied(span_tokens * is_known, num_keys, copying)
    num_tiles = -(-span_tokens // size)

    # Only positions before a row's first token can be split off: every query sees all of those.
    length = np.where(is_own, queries.first[spans.first_row], spans.end) - spans.start
    seen = num_keys - is_own * span_tokens // 2  # by the average tile
    pieces = count_pieces(num_tiles * ~is_copied, seen, length * ~is_copied, limits.parallel_items)
    piece_length = length // pieces
    if copying and len(at := np.flatnonzero(is_copied & (length > 0))):
        wanted = count_pieces(num_tiles * is_copied, seen, length * is_copied, limits.parallel_items)
        piece_length[at] = whole_blocks(-(-length[at] // wanted[at]), copying)
        pieces[at] = -(-length[at] // piece_length[at])
    if ((pieces - is_own) * span_tokens).sum() > limits.max_parts:
        pieces[:] = 1

    num_parts = np.zeros_like(num_tokens)
    first_part = np.zeros_like(pieces)
    for level in range(len(levels)):
        at = np.flatnonzero(spans.level == level)
        first_part[at] = num_parts[spans.first_row[at]]
        span, member = expand(spans.num_rows[at])
        num_parts[spans.first_row[at][span] + member] += (pieces - is_own)[at][span]

    span, place = expand(pieces * num_tiles)  # [items]
    piece, nth_tile = place // num_tiles[span], place % num_tiles[span]
    row, is_last = spans.first_row[span], piece == pieces[span] - 1
    skipped = nth_tile * size
    count = np.minimum(size, span_tokens[span] - skipped)
    start = spans.start[span] + piece * piece_length[span]
    later_tokens = np.where(is_own[span], span_tokens[span] - skipped - count, 0)
    end = np.where(is_last, spans.end[span] - later_tokens, start + piece_length[span])
    part = np.where(is_last & is_own[span], OWN_PART, first_part[span] + piece)
    table, copied = queries.table[spans.first_row], None
    if copying:
        at = np.flatnonzero(is_copied)
        entries, table[at] = copied_entries(table[at], spans.start[at], spans.end[at], copying)
    items = pack(first_token[row] + skipped, count, table[span], start, end, part)
    # Long items start first. Sixteen-bit keys get NumPy's radix sort.
    order = np.maximum((start - end) >> 4, -(1 << 15)).astype(np.int16).argsort(kind="stable")
    if copying:
        in_copy = is_copied[span][order]
        copied, order = CopiedSpans(entries, items[order[in_copy]]), order[~in_copy]

    chunks = pack(
        first_token[is_chunk], num_tokens[is_chunk], queries.table[is_chunk], 0, queries.end[is_chunk], OWN_PART
    )
    return Work(items[order], copied, chunks, num_parts)


def _shared_levels(queries: Queries, alone: np.ndarray, max_parts: int) -> tuple[list[Spans], Longs]:
    """Groups of neighbours, outermost first, and for each row how many positions its groups cover."""
    visible = np.where(alone, 0, queries.first)
    # links[i] joins row i - 1 to row i; the first and the last join nothing.
    links = np.zeros(len(visible) + 1, np.int64)
    links[1:-1] = np.minimum(queries.shared[1:], np.minimum(visible[:-1], visible[1:]))
    covered = np.zeros_like(visible)
    gain = np.zeros_like(links)
    levels: list[Spans] = []
    while True:
        gain[1:-1] = links[1:-1] - np.maximum(covered[:-1], covered[1:])
        joined = gain >= MIN_SHARED
        if not joined.any():
            break
        # Links far shorter than the others are passed over, or a few odd rows would cut every group short.
        joined &= gain >= gain[joined].mean() / 8
        first_row, last_row = np.flatnonzero(joined[1:] != joined[:-1]).reshape(-1, 2).T
        end = np.minimum.reduceat(np.where(joined, links, links.max()), first_row + 1)
        group, member = expand(last_row - first_row + 1)
        members = first_row[group] + member
        max_parts -= int(queries.num_tokens[members].sum())
        if max_parts < 0:
            break
        levels.append(
            Spans(first_row, last_row - first_row + 1, covered[first_row], end, np.full_like(end, len(levels)))
        )
        covered[members] = end[group]
    return levels, covered
