"""From final states to tokens: logits, their edits, sampling and log-probabilities."""

import torch
from torch import Tensor

from batchgen.engine.kernels.arguments import Edits
from batchgen.engine.model.model import Model
from batchgen.engine.runner.buffers import Buffers
from batchgen.engine.step import FREE, NOT_FINITE, Extras

LOGITS_AT_ONCE = 1 << 28  # bounds their memory, however many rows draw
BLOCK = 256  # of the vocabulary, in the search for the likeliest tokens


class Sampler:
    def __init__(self, model: Model, buffers: Buffers) -> None:
        self._model = model
        self._buffers = buffers
        self._piece = max(LOGITS_AT_ONCE // model.vocab // 256, 1) * 256

    def __call__(
        self, final: Tensor, states: Tensor, positions: Tensor, starts: Tensor, extras: Extras | None
    ) -> list[Tensor]:
        """The tokens, [draws], followed by the three tensors of `Logprobs` if `extras` asks for them."""
        pieces = [slice(first, first + self._piece) for first in range(0, len(final), self._piece)]
        if extras is None:
            sample, logits = self._model.kernels.sample, self._model.logits
            return [torch.cat([sample(logits(final[at]), states[at], positions[at]) for at in pieces])]
        buffers = self._buffers
        given, mask_of, masks = map(buffers.send, (extras.given, extras.mask_of, extras.masks))
        if extras.logprobs is None and (extras.given != FREE).all():
            return [given]
        outputs = []
        for at in pieces:
            edits = Edits(states[at], positions[at], starts[at], buffers.table, buffers.slot_tokens, mask_of[at], masks)
            outputs.append(self._with_extras(self._model.logits(final[at]), edits, given[at], extras, at))
        return [torch.cat(column) for column in zip(*outputs, strict=True)]

    def _with_extras(self, logits: Tensor, edits: Edits, tokens: Tensor, extras: Extras, at: slice) -> list[Tensor]:
        kernels = self._model.kernels
        if (extras.given[at] == FREE).any():
            edited = kernels.edit_logits(logits, edits) if extras.edits or len(extras.masks) else logits
            tokens = torch.where(tokens == FREE, kernels.sample(edited, edits.states, edits.positions), tokens)
        if extras.logprobs is None:
            return [tokens]
        peaks, log_sums = kernels.summarize_blocks(logits, BLOCK)  # [draws, blocks]
        log_total = log_sums.logsumexp(1, keepdim=True)
        chosen = logits.gather(1, tokens.clamp(min=0).long()[:, None]) - log_total
        # The K likeliest tokens lie in the K blocks with the highest peaks.
        blocks = peaks.topk(min(extras.logprobs, peaks.shape[1]), sorted=False).indices.sort().values
        ids = (blocks[:, :, None] * BLOCK + torch.arange(BLOCK, device=logits.device)).flatten(1)
        vocab = logits.shape[1]
        values, best = (
            logits.gather(1, ids.clamp(max=vocab - 1)).masked_fill(ids >= vocab, -torch.inf).topk(extras.logprobs)
        )
        tokens = torch.where(log_total[:, 0].isfinite(), tokens, NOT_FINITE)
        return [tokens, chosen[:, 0], ids.gather(1, best).int(), values - log_total]
