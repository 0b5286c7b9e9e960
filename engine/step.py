"""Where the scheduler and the runner meet: what the device can hold, a step's plan, and its outcome.

A *slot* holds one token and its keys and values. The *table* is one flat array in which each running row has a
run of entries, one for each position, naming that position's slot. Before the run lie the row's logit edits.
Row 0, slot 0 and the table's first two entries belong to nobody, so that zeros pad any array of a plan harmlessly.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.request import Logprobs

Ints = NDArray[np.int32]
Longs = NDArray[np.int64]

RESERVED_ENTRIES = 2
MAX_DRAFTS = 7
MAX_MATCH = 8  # lookup compares this many of a row's last tokens with its earlier text
NUM_MATCH_KINDS = 2 * (MAX_MATCH + 1)  # a match's length in the row's own text, or that much more in other outputs
NOT_FINITE = -1  # sampled in place of a token when the logits hold NaN or infinity
OWN_PART = -1
NUM_LEVELS = 4  # of a step's segments
FREE = -1  # in place of a given token or of a mask


class Token(IntEnum):
    """Columns of `Plan.tokens`. Only the device knows how many drafts were accepted, so positions are relative."""

    ROW = 0
    OFFSET = 1  # from the row's last known token: negative within a prompt, positive for a draft
    TABLE = 2  # where the row's run starts
    FIRST_PART = 3  # where the token's attention over shared or split spans is kept until the merge
    NUM_PARTS = 4
    GIVEN = 5  # for a draft: its token, or FREE for lookup's guess


class Item(IntEnum):
    """Columns of `Plan.items`: neighbouring tokens that attend to one span of positions, each up to its own."""

    FIRST_TOKEN = 0
    NUM_TOKENS = 1
    TABLE = 2
    START = 3
    END = 4
    PART = 5  # which of each token's parts this is, or OWN_PART for the span that ends at the token


class Draw(IntEnum):
    """Columns of `Plan.draws`. A row draws once after its last known token and once after each draft."""

    TOKEN = 0  # index into the step's tokens; the samples of one prompt share theirs
    ROW = 1
    OFFSET = 2
    TABLE = 3
    NUM_DRAFTS = 4
    SURE = 5  # 1 for a row with a guide, whose drafts are given tokens and always accepted


class Segment(IntEnum):
    """Columns of `Plan.segments`: neighbouring tokens of one row, which take a recurrent state to another.

    State 0 is that before any token. The device rows' states come next, by row, and then the snapshots.
    """

    FIRST_TOKEN = 0
    NUM_TOKENS = 1
    SOURCE = 2
    TARGET = 3
    LEVEL = 4  # above that of the step's segment that writes its source, if there is one


class DraftRow(IntEnum):
    """Columns of `Drafting.rows`."""

    ROW = 0
    TABLE = 1
    FIRST_PART = 2
    NUM_PARTS = 3
    NUM_DRAFTS = 4  # at least 1


def is_full_match(kinds: Any) -> Any:
    """Whether a match is as long as lookup can see, which makes its guess better than a draft head's."""
    return kinds % (MAX_MATCH + 1) == MAX_MATCH


# A row's state on the device. Every field has four bytes, so that a row also reads as int32s.
ROW_STATE = np.dtype(
    [("last", "i4"), ("seed_low", "u4"), ("seed_high", "u4"), ("top_k", "i4")]
    + [(name, "f4") for name in ("temperature", "top_p", "min_p", "repetition", "frequency", "presence")]
    + [(name, "i4") for name in ("prompt_length", "min_length", "num_biases", "num_edits")]
)
STATE_FIELD = {name: index for index, name in enumerate(ROW_STATE.names or ())}


@dataclass(frozen=True)
class Costs:
    """In units of one more token in a full step."""

    step: float = 0  # an empty step
    read: float = 0  # attending to one cached token
    draft_step: float = 0  # an empty pass of the draft head
    draft_token: float = 0
    draft_share: float = 0  # of a row's reads, which a pass repeats


@dataclass(frozen=True)
class Copying:
    """A faster kernel for spans that many tokens attend to. It works on a copy of their keys and values."""

    min_tokens: int  # that pay for the copy
    min_keys: int
    max_keys: int  # of a step's copies together
    block: int  # keys; a copy and each of its items start at a multiple


@dataclass(frozen=True)
class Limits:
    """What the runner can take, and what things cost there."""

    num_slots: int  # usable ones, numbered from 1; likewise rows
    max_rows: int
    max_context: int
    table_size: int
    vocab_size: int
    full_sizes: tuple[int, ...]  # token counts at which a step runs efficiently, ascending; the last is the limit
    item_tokens: int  # at most
    parallel_items: float  # how many the device runs at once
    max_parts: int
    speculate: bool
    has_output_head: bool  # without one it can only embed
    draft_item_tokens: int = 0  # as item_tokens, if there is a draft head
    num_snapshots: int = 0  # recurrent states besides the rows' own; none unless the model has such layers
    copying: Copying | None = None
    costs: Costs = Costs()

    @property
    def max_held(self) -> int:
        """The most tokens of one row that fit the KV memory. A repeated last token takes a second slot."""
        return self.num_slots - 1


@dataclass(frozen=True)
class Drafting:
    """The draft head's work before a step. Each pass gives each row one draft, through the same items."""

    rows: Ints  # [rows, DraftRow]
    items: Ints
    passes: int


@dataclass(frozen=True)
class CopiedSpans:
    entries: Ints  # of the table, span after span; each span's last one repeats until its block is full
    items: Ints  # [items, Item] the longest first, whose TABLE counts in `entries`


@dataclass(frozen=True)
class Plan:
    new_rows: Ints  # [admitted]
    new_states: NDArray[np.void]  # [admitted] of ROW_STATE
    table_writes: Ints  # [2, writes] entry, slot
    token_writes: Ints  # [2, writes] slot, token id
    tokens: Ints  # [tokens, Token]
    items: Ints  # [items, Item] the longest first
    copied: CopiedSpans | None
    chunks: Ints  # [chunks, Item] long runs of one prompt's tokens, for which the runner has a faster kernel
    segments: Ints  # [segments, Segment] by level, then the longest first
    draws: Ints  # [draws, Draw]
    drafting: Drafting | None
    finished: Ints  # outputs that have ended, end to end, for lookup to draw on


@dataclass(frozen=True)
class Extras:
    """What a step's draws need beyond plain sampling."""

    given: Ints  # [draws] the token, or FREE to sample one
    mask_of: Ints  # [draws] into masks, or FREE
    masks: Ints  # [masks, words] a bit for each token that a grammar allows
    edits: bool  # some row has penalties or logit edits
    logprobs: int | None  # how many of the likeliest tokens to report
    pool_weights: NDArray[np.float32]  # [draws] of the final states, in their row's sum
    pooled_draws: Ints  # the first draw of each row whose sum is wanted


@dataclass(frozen=True)
class Outcome:
    tokens: Ints  # [draws]
    hits: Ints  # [draws] how many of the row's draws, from its first, equal lookup's guesses
    matches: Ints  # [draws] at a row's first draw: the kind of match behind its next guesses
    logprobs: Logprobs | None = None  # [draws]
    pooled: NDArray[np.float32] | None = None  # [pooled draws, hidden]


class Launched(Protocol):
    def wait(self) -> Outcome: ...


class Device(Protocol):
    """What the loop needs of a runner."""

    limits: Limits

    @property
    def min_chunk(self) -> int | None:
        """The least work, in tokens times positions, that should come as one of `Plan.chunks`; None for no chunks."""

    def reset(self) -> None: ...

    def launch_forward(self, plan: Plan) -> None: ...

    def launch_draws(self, draws: Ints, extras: Extras | None) -> Launched: ...
