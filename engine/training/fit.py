"""The training loop: the head learns the target's distribution over the draft vocabulary. No step waits for the GPU."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from batchgen.engine.model.layer import Layer
from batchgen.engine.request import EngineError
from batchgen.engine.speculation.head import Head
from batchgen.engine.training.target import DTYPE, States
from batchgen.engine.training.unroll import ahead, chain_starts, unroll

Part = TypeVar("Part", Head, Layer)

TURN_WEIGHTS = (1.0, 0.8, 0.6)  # of a chain's first draft and those after it, which count only if it is accepted
MATRIX_RATE, NORM_RATE, OUTPUT_RATE = 3e-3, 3e-3, 1e-3
WEIGHT_DECAY = 0.1
WARM_UP = 0.02  # of the training; after it the rates fall in a line to zero


def fit(head: Head, target_output: Tensor, batches: Sequence[States], progress: Iterable[float]) -> tuple[Head, int]:
    """Trains a float32 head whose `output` is set, and returns it in DTYPE with the number of steps taken.

    target_output: [draft vocabulary, H]. `progress` has, for each step, the share of the training that is over.
    """
    layer = head.layer
    matrices = [x for x in (head.fc, layer.qkv, layer.out, layer.gate_up, layer.down) if isinstance(x, Tensor)]
    norms = [head.tap_norms, head.state_norm, head.output_norm, layer.attention_norm, layer.mlp_norm]
    generator = torch.Generator(head.fc.device).manual_seed(0)
    for matrix in matrices:
        matrix.normal_(0, 0.5 * matrix.shape[1] ** -0.5, generator=generator)
    vectors = [norm.fill_(1) for norm in norms if norm is not None]
    parameters = [tensor.requires_grad_() for tensor in (*matrices, *vectors, head.output)]
    optimizers = (
        torch.optim.Muon(matrices, MATRIX_RATE, WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(vectors, NORM_RATE, (0.9, 0.99), weight_decay=0, fused=True),
        torch.optim.AdamW([head.output], OUTPUT_RATE, (0.9, 0.99), weight_decay=0, fused=True),
    )
    draftable = torch.ones(len(head.embedding), dtype=torch.bool, device=head.fc.device)
    if head.target_ids is not None:
        draftable.zero_()[head.target_ids] = True

    steps = 0
    for share, batch in zip(progress, _shuffled_forever(batches), strict=False):
        _backward(_lowered(head), target_output, draftable, batch)
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * min(share / WARM_UP, 1 - share)
            optimizer.step()
            optimizer.zero_grad()
        steps += 1
    if not all(tensor.requires_grad_(False).isfinite().all() for tensor in parameters):
        raise EngineError("training diverged: the head's weights are not finite")
    return _lowered(head), steps


def _backward(head: Head, target_output: Tensor, draftable: Tensor, batch: States) -> None:
    starts, depth = chain_starts(batch), len(TURN_WEIGHTS)
    # The target's state at a position predicts the next token, and one product serves all the turns.
    finals = batch.final[:, starts.start : starts.stop + depth - 1]
    wanted = F.linear(finals, target_output).softmax(-1)
    learnable = batch.is_output & draftable[batch.ids]
    counted = ahead(batch.is_output, starts, 0)
    scale = 1 / counted.sum()
    logits, gradients = list(unroll(head, batch, depth)), []
    for turn, weight in enumerate(TURN_WEIGHTS):
        counted = counted & ahead(learnable, starts, turn + 1)
        # The gradient of cross-entropy, written out: autograd would pass over the logits several times in float32.
        error = logits[turn].detach().softmax(-1).sub_(wanted[:, turn : turn + len(starts)])
        gradients.append(error.mul_((counted * (weight * scale)).to(DTYPE)[..., None]))
    with torch.autograd.set_multithreading_enabled(False):  # in a thread of its own, cuBLAS warns about its context
        torch.autograd.backward(logits, gradients)


def _lowered(head: Head) -> Head:
    """A copy in DTYPE, through which gradients reach the float32 weights."""

    def cast(part: Part) -> Part:
        tensors = {name: value for name, value in vars(part).items() if isinstance(value, Tensor)}
        weights = {name: t.to(DTYPE) for name, t in tensors.items() if name not in ("rope", "target_ids")}
        return replace(part, **weights)  # type: ignore[arg-type]

    return replace(cast(head), layer=cast(head.layer))


def _shuffled_forever(batches: Sequence[States]) -> Iterator[States]:
    generator = np.random.default_rng(0)
    while True:
        yield from (batches[index] for index in generator.permutation(len(batches)))
