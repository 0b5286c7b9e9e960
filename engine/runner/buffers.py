"""The rows and a step's inputs on the device. CUDA graphs hold these addresses."""

from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchgen.engine.model.model import Model
from batchgen.engine.step import MAX_DRAFTS, ROW_STATE, Draw, Ints, Item, Limits, Token

LARGE = 1 << 21  # bytes from which torch's threads copy faster than NumPy's one


class Buffers:
    def __init__(self, model: Model, limits: Limits) -> None:
        like, max_tokens = model.embedding, limits.full_sizes[-1]
        self.device = like.device
        ints = partial(torch.zeros, dtype=torch.int32, device=self.device)
        self.table = ints(limits.table_size)
        self.states = ints(limits.max_rows + 1, ROW_STATE.itemsize // 4)
        self.guesses = ints(limits.max_rows + 1, MAX_DRAFTS + 1)
        self.match_kinds = ints(limits.max_rows + 1)
        self.tokens = ints(max_tokens, len(Token))
        self.items = ints(max_tokens + limits.max_parts, len(Item))
        self.num_items = ints(1)
        self.draws = ints(max_tokens, len(Draw))
        self.outcome = ints(max_tokens, 3)  # token, hits, match
        self.stream = like.new_zeros(max_tokens, model.hidden)
        self.allocate_slots(limits.num_slots)

    def allocate_slots(self, num_slots: int) -> None:
        self.slot_tokens = self.table.new_zeros(num_slots + 1)

    def send(self, array: Ints | NDArray[np.float32]) -> Tensor:
        sent = self._stage(array.view(np.int32), len(array)).to(self.device, non_blocking=True)
        return sent.view(torch.float32) if array.dtype == np.float32 else sent

    def fill(self, buffer: Tensor, array: Ints, length: int) -> None:
        """Pads with zeros."""
        buffer[:length].copy_(self._stage(array, length), non_blocking=True)

    def _stage(self, array: Ints, length: int) -> Tensor:
        """A copy that the device can fetch without the host waiting."""
        staged = torch.empty(length, *array.shape[1:], dtype=torch.int32, pin_memory=self.device.type == "cuda")
        view = staged.numpy()
        view[len(array) :] = 0
        if array.nbytes > LARGE:
            staged[: len(array)] = torch.from_numpy(array)
        else:
            view[: len(array)] = array
        return staged
