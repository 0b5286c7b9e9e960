"""What one layer computes when it mixes tokens."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Heads:
    count: int
    kv_count: int
    dim: int
    scale: float  # of the scores
    window: int = 0  # a token sees this many, itself included; 0 for all
    cap: float = 0  # scores pass through cap * tanh(score / cap); 0 for none
    sinks: bool = False  # each head has a learnt score that takes a share of the softmax and gives no value
    reads: int | None = None  # the earlier layer whose keys and values it uses, if it has none of its own

    @property
    def group(self) -> int:
        return self.count // self.kv_count

    @property
    def kv_size(self) -> int:
        """Numbers that it adds to a slot."""
        return 2 * self.kv_count * self.dim if self.reads is None else 0


def are_plain(layers: Sequence[Heads]) -> bool:
    """Whether they are all alike, and have none of the further features."""
    first = layers[0]
    return set(layers) == {Heads(first.count, first.kv_count, first.dim, first.scale)}


@dataclass(frozen=True)
class DeltaHeads:
    """A Gated DeltaNet layer's. Each value head keeps a matrix, [value_dim, key_dim], in place of a KV cache."""

    key_count: int
    value_count: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution over queries, keys and values

    @property
    def widths(self) -> list[int]:
        """Of a token's queries, keys and values."""
        return [self.key_count * self.key_dim] * 2 + [self.value_count * self.value_dim]
