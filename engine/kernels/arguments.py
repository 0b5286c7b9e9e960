"""What the kernels and their twins both take."""

from dataclasses import dataclass

from torch import Tensor

HASH_FACTORS = (0x21F0AAAD, 0x735A2D97)  # Chris Wellons' hash prospector, a low-bias pair


@dataclass(frozen=True)
class Batch:
    """A step's tokens as the layers see them. Integers are int32."""

    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]
    first_parts: Tensor  # [tokens]
    num_parts: Tensor  # [tokens]
    table: Tensor  # [entries]
    items: Tensor  # [at least the items, Item]
    num_items: Tensor  # [1]
    parts: Tensor  # [parts, heads, dim] attention over one span; the tokens' own come first
    log_sums: Tensor  # [parts, heads] of the span's weights, to base 2


@dataclass(frozen=True)
class Edits:
    """What changes some draws' logits."""

    states: Tensor  # [draws, ROW_STATE]
    positions: Tensor  # [draws] of the token to be drawn
    starts: Tensor  # [draws] of the row's run
    table: Tensor
    slot_tokens: Tensor
    mask_of: Tensor  # [draws] into masks, or negative
    masks: Tensor  # [masks, words]


@dataclass(frozen=True)
class Routing:
    weight: Tensor  # [experts, hidden]
    top_k: int
    normalize: bool  # the chosen experts' shares add up to 1


@dataclass(frozen=True)
class TileShape:
    thin: int  # queries, which are tokens times the query heads of one KV head; for one row's decode or drafts
    wide: int  # for prefill and for groups
    thin_keys: int  # in one turn of the loop
    wide_keys: int
    stages: int
    registers: int  # at most, for each thread
    programs: int  # each takes every so-manyth item
