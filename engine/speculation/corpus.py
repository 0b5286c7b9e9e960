"""Lookup in the job's finished outputs, which resemble those to come. Its memory is a ring of fixed size."""

import torch
from torch import Tensor

from batchgen.engine.step import MAX_MATCH

SIZE = 1 << 22  # tokens; the index has as many entries for each length of key


class Corpus:
    def __init__(self, device: torch.device) -> None:
        self._ring = torch.zeros(SIZE, dtype=torch.int32, device=device)
        # Keys are a text's last 2, 4 and 8 tokens. For each, by its hash: where in the ring it last ended.
        self._index = torch.zeros(3 * SIZE, dtype=torch.int32, device=device)
        self._key_ends = torch.tensor([1, 3, MAX_MATCH - 1], device=device)
        self._key_bases = torch.arange(3, device=device) * SIZE
        self._factors = torch.randint(1 << 36, (MAX_MATCH,), generator=torch.Generator().manual_seed(0)).to(device)
        self.back = torch.arange(MAX_MATCH, dtype=torch.int32, device=device)
        self._end = 0

    def clear(self) -> None:
        self._index.zero_()
        self._ring.zero_()

    def add(self, tokens: Tensor) -> None:
        """Outputs, end to end, at most SIZE tokens. A match across two of them is just a poor guess."""
        places = torch.arange(self._end, self._end + len(tokens), dtype=torch.int32, device=tokens.device) % SIZE
        self._end = (self._end + len(tokens)) % SIZE
        self._ring[places] = tokens
        entries = self._entries(self._ring[(places[:, None] - self.back) % SIZE]).flatten()
        # Plain writes to one entry would race, and ranks that share a model must all guess alike.
        self._index.scatter_reduce_(0, entries, places.repeat_interleave(3), "amax", include_self=False)

    def guess(self, endings: Tensor, ahead: Tensor) -> tuple[Tensor, Tensor]:
        """endings: [rows, MAX_MATCH] last tokens, the latest first. Returns each match's length, and its sequel."""
        places = self._index[self._entries(endings)]  # [rows, keys]
        differs = self._ring[(places[..., None] - self.back) % SIZE] != endings[:, None]
        lengths, best = torch.where(differs, self.back, MAX_MATCH).amin(2).max(1)
        return lengths, self._ring[(places.gather(1, best[:, None]) + 1 + ahead) % SIZE]

    def _entries(self, endings: Tensor) -> Tensor:
        hashes = (endings * self._factors).cumsum(1).index_select(1, self._key_ends)
        return (hashes >> 14) % SIZE + self._key_bases
