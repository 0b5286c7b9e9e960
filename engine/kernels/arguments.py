"""What the kernels and their twins both take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

FP8, FP8_MAX = torch.float8_e4m3fn, 448.0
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
    chunks: Sequence[Sequence[int]] = ()  # [chunks, Item] on the host, for FlashInfer


class Copies(NamedTuple):
    """A step's `CopiedSpans` on the device, and the room for their keys and values."""

    entries: Tensor  # [at least the step's]
    items: Tensor  # [at least the step's, Item]
    counts: Tensor  # [2] of the two
    blocks: Tensor  # [blocks, kv heads, 2, keys, dim] in which values are [dim, keys]


class Parts(NamedTuple):
    """Attention over one span each. The tokens' own come first."""

    values: Tensor  # [parts, heads, dim]
    log_sums: Tensor  # [parts, heads] of the span's weights, to base 2


class Level(NamedTuple):
    """Segments that do not depend on each other."""

    segments: Tensor  # [at least the step's, Segment] by level
    bounds: Tensor  # [levels + 1] into those
    number: int


@dataclass(frozen=True)
class Quantized:
    """A matrix in FP8. Each row has one scale, or one for every FP8_BLOCK columns. The methods act on rows."""

    values: Tensor  # [..., rows, columns]
    scales: Tensor  # [..., rows, scales] in float32; in a weight, neighbouring rows' lie side by side
    dtype: torch.dtype = torch.float32  # of the activations that it stands for, and so of a product with them

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def in_blocks(self) -> bool:
        return self.scales.shape[-1] > 1

    def __getitem__(self, index: Any) -> "Quantized":
        return Quantized(self.values[index], self.scales[index])

    def split(self, sizes: list[int]) -> list["Quantized"]:
        return list(map(Quantized, self.values.split(sizes), self.scales.split(sizes)))

    def unflatten(self, dim: int, sizes: tuple[int, ...]) -> "Quantized":
        return Quantized(self.values.unflatten(dim, sizes), self.scales.unflatten(dim, sizes))

    def flatten(self, first: int, last: int) -> "Quantized":
        return Quantized(self.values.flatten(first, last), self.scales.flatten(first, last))


Matrix = Tensor | Quantized


class Update(NamedTuple):
    """What is still to be added to the stream."""

    values: Tensor  # [tokens, hidden]
    norm: Tensor | None  # the weight of a norm that they pass through first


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
    warps: int
    programs: int  # each takes every so-manyth item
