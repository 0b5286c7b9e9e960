"""The rows and a step's inputs on the device. CUDA graphs hold these addresses."""

from functools import partial

import torch

from batchgen.engine.model.model import Model
from batchgen.engine.staging import send
from batchgen.engine.step import MAX_DRAFTS, ROW_STATE, Draw, Limits, Token


class Buffers:
    def __init__(self, model: Model, limits: Limits) -> None:
        like, max_tokens = model.embedding, limits.full_sizes[-1]
        self.device = like.device
        self.send = partial(send, device=self.device)
        ints = partial(torch.zeros, dtype=torch.int32, device=self.device)
        self.table = ints(limits.table_size)
        self.states = ints(limits.max_rows + 1, ROW_STATE.itemsize // 4)
        self.guesses = ints(limits.max_rows + 1, MAX_DRAFTS + 1)
        self.match_kinds = ints(limits.max_rows + 1)
        self.tokens = ints(max_tokens, len(Token))
        self.draws = ints(max_tokens, len(Draw))
        self.outcome = ints(max_tokens, 3)  # token, hits, match
        self.stream = like.new_zeros(max_tokens, model.hidden)
        self.allocate_slots(limits.num_slots)

    def allocate_slots(self, num_slots: int) -> None:
        self.slot_tokens = self.table.new_zeros(num_slots + 1)
