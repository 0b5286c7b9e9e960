"""Guesses each row's next tokens, from its own text or from the job's finished outputs, and checks the guesses."""

from types import ModuleType

import torch
from torch import Tensor

from batchgen.engine.runner.buffers import Buffers
from batchgen.engine.speculation.corpus import Corpus
from batchgen.engine.step import MAX_DRAFTS, MAX_MATCH


class Lookup:
    def __init__(self, buffers: Buffers, kernels: ModuleType) -> None:
        self._buffers = buffers
        self._kernels = kernels
        self.corpus = Corpus(buffers.device)
        self._ahead = torch.arange(MAX_DRAFTS + 1, dtype=torch.int32, device=buffers.device)

    def count_hits(self, sampled: Tensor, first_draws: Tensor, rows: Tensor, num_drafts: Tensor) -> Tensor:
        """All are [draws]. For each: how many of its row's draws, from the first, equal the row's guesses."""
        row_samples = sampled[(first_draws[:, None] + self._ahead).clamp(max=len(sampled) - 1)]
        equal = (row_samples == self._buffers.guesses.index_select(0, rows)) & (self._ahead <= num_drafts[:, None])
        return torch.where(equal, MAX_DRAFTS + 1, self._ahead).amin(1)

    def guess(self, rows: Tensor, starts: Tensor, lasts: Tensor) -> Tensor:
        """Renew the guesses of these rows, of which row 0 stands for none. Returns each one's kind of match."""
        buffers = self._buffers
        own = self._kernels.look_up(rows, starts, lasts, buffers.table, buffers.slot_tokens, buffers.guesses)
        entries = starts[:, None] + (lasts[:, None] - self.corpus.back).clamp(min=0)
        lengths, guesses = self.corpus.guess(buffers.slot_tokens[buffers.table[entries]], self._ahead)
        longer = lengths > own
        buffers.guesses[rows * longer] = guesses
        kinds = buffers.match_kinds[rows] = torch.where(longer, lengths + (MAX_MATCH + 1), own)
        return kinds
