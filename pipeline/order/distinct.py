"""Counts the tokens that a perfect prefix cache would compute, in constant memory and without sorting."""

from collections.abc import Sequence

import numpy as np

from batchgen.pipeline.model.tokenizer import TOKEN_BYTES

_KEPT = 1 << 16  # the count is exact up to here, and has a standard error of 0.4% beyond
_ODD = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)


class DistinctTokens:
    """Each distinct prefix gets a uniform hash. The more there are, the closer together the smallest hashes lie."""

    def __init__(self) -> None:
        self._smallest = np.empty(0, np.uint64)

    @property
    def count(self) -> int:
        if len(self._smallest) < _KEPT:
            return len(self._smallest)
        return round((_KEPT - 1) * 2.0**64 / float(self._smallest[-1]))

    def add(self, prompts: Sequence[bytes]) -> None:
        if not prompts:
            return
        lengths = np.array([len(prompt) for prompt in prompts]) // TOKEN_BYTES
        starts = np.cumsum(lengths) - lengths
        positions = np.arange(lengths.sum()) - np.repeat(starts, lengths)
        hashes = ((positions + 1) << 32).view(np.uint64)
        hashes |= np.frombuffer(b"".join(prompts), np.uint32)
        for odd in _ODD:
            hashes *= odd
            hashes ^= hashes >> np.uint64(29)
        # A prefix's hash is the sum of its tokens' hashes. Taking each prompt's total off the next restarts the sum.
        hashes[starts[1:]] -= np.add.reduceat(hashes, starts)[:-1]
        np.cumsum(hashes, out=hashes)
        if len(self._smallest) == _KEPT:
            hashes = hashes[hashes < self._smallest[-1]]
        merged = np.sort(np.concatenate([self._smallest, hashes]))
        self._smallest = merged[np.append(True, merged[1:] != merged[:-1])][:_KEPT]
