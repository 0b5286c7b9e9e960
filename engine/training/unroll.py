"""Drafts a chain from every position of a batch at once, as the engine would if each draft were accepted."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from batchgen.engine.kernels import twins
from batchgen.engine.model.decoder import finish_layer
from batchgen.engine.speculation.head import Head
from batchgen.engine.training.target import MARGIN, States


def chain_starts(batch: States) -> range:
    """The positions of the tokens that chains follow. They cover the outputs, and are a multiple of 8 in number."""
    return range(1 + (batch.shortest_prompt - 1) // 8 * 8, batch.ids.shape[1] - MARGIN + 1)


def ahead(tensor: Tensor, starts: range, offset: int) -> Tensor:
    """[rows, width, ...] to [rows, chains, ...]: what lies this far after each chain's start."""
    return tensor[:, starts.start + offset : starts.stop + offset]


def unroll(head: Head, batch: States, depth: int) -> Iterator[Tensor]:
    """The logits, [rows, chains, draft vocabulary], of each chain's first draft, then of its second, and so on."""
    shape, rows, starts = head.shape, len(batch.ids), chain_starts(batch)
    # The first pass also covers the prompts, for their keys. Position 0 has no state before it, and so no key.
    span = range(1, starts.stop)
    state = head.features(twins, [ahead(tap, span, -1).flatten(0, 1) for tap in batch.tapped])
    positions = torch.arange(1, starts.stop, device=state.device)
    own = positions[-len(starts) :]
    # A chain sees the first pass up to its start, and of each later pass only itself.
    mask, itself = positions <= own[:, None], own == own[:, None]
    keys, values = [], []
    for turn in range(depth):
        qkv, stream = head.enter(twins, ahead(batch.ids, span, turn).flatten(), state)
        qk, v = qkv.unflatten(0, (rows, -1)).transpose(1, 2).split([shape.heads + shape.kv_heads, shape.kv_heads], 1)
        q, k = _rotate(qk, ahead(head.rope[None], span, turn)).split([shape.heads, shape.kv_heads], 1)
        # The fused attention that takes a mask wants a key for each query head.
        keys.append(k.repeat_interleave(shape.heads // shape.kv_heads, 1))
        values.append(v.repeat_interleave(shape.heads // shape.kv_heads, 1))
        mixed = F.scaled_dot_product_attention(q[:, :, -len(starts) :], torch.cat(keys, 2), torch.cat(values, 2), mask)
        stream = stream.unflatten(0, (rows, -1))[:, -len(starts) :].flatten(0, 1).clone()
        finish_layer(twins, head.layer, stream, mixed.transpose(1, 2).flatten(0, 1), shape)
        logits, state = head.leave(twins, stream)
        yield logits.unflatten(0, (rows, -1))
        span, mask = starts, torch.cat([mask, itself], 1)


def _rotate(x: Tensor, rope: Tensor) -> Tensor:
    """The engine's kernel rotates in place and into the KV memory, which autograd cannot follow."""
    (low, high), (cos, sin) = x.chunk(2, -1), rope.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)
