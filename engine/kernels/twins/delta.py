"""Gated DeltaNet."""

import torch
import torch.nn.functional as F
from torch import Tensor

from batchgen.engine.attention.heads import DeltaHeads
from batchgen.engine.kernels.arguments import (
    Level,
)
from batchgen.engine.kernels.twins.layer import rms_norm


def _segments(level: Level) -> list[list[int]]:
    first, end = level.bounds[level.number : level.number + 2].tolist()
    return level.segments[first:end].tolist()


def convolve(x: Tensor, weight: Tensor, tails: Tensor, out: Tensor, level: Level, heads: DeltaHeads) -> None:
    """A causal convolution and SiLU over each segment, after which each query and key has length 1.

    x and out: [tokens, channels]; weight: [channels, taps]; tails: [states, taps - 1, channels], the last inputs.
    """
    keys = 2 * heads.key_count * heads.key_dim
    for first, count, source, target, _ in _segments(level):
        text = torch.cat([tails[source], x[first : first + count]])
        tails[target] = text[count:]
        mixed = F.silu(
            torch.stack([text[tap : tap + count] * weight[:, tap].float() for tap in range(heads.taps)]).sum(0)
        )
        by_head = mixed[:, :keys].unflatten(1, (-1, heads.key_dim))
        by_head *= (by_head.square().sum(2, keepdim=True) + 1e-6).rsqrt()
        out[first : first + count] = mixed


def recur(
    qkv: Tensor,
    log_kept: Tensor,
    written: Tensor,
    states: Tensor,
    out: Tensor,
    level: Level,
    heads: DeltaHeads,
    limit: int,
) -> None:
    """The gated delta rule, a token at a time, over the segments of fewer than `limit` tokens.

    qkv: [tokens, channels]; log_kept and written: [tokens, value heads]; states: [states, value heads, value_dim,
    key_dim] in float32; out: [tokens, value heads, value_dim].
    """
    q, k, v = qkv.float().split(heads.widths, 1)
    group = heads.value_count // heads.key_count
    q, k = (x.unflatten(1, (-1, 1, heads.key_dim)).repeat_interleave(group, 1) for x in (q * heads.key_dim**-0.5, k))
    v, kept = v.unflatten(1, (-1, 1, heads.value_dim)), log_kept.exp()[..., None, None]
    for first, count, source, target, _ in _segments(level):
        if count < limit:
            state = states[target].copy_(states[source]).mT
            for token in range(first, first + count):
                state *= kept[token]
                state.baddbmm_(k[token].mT, (v[token] - k[token] @ state) * written[token, :, None, None])
                out[token] = (q[token] @ state)[:, 0]


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Each head's norm, times silu(gate). x and the result: [tokens, heads, dim]; gate: [tokens, heads * dim]."""
    normed: Tensor = rms_norm(x.float(), weight, eps)
    return (normed * F.silu(gate.float()).view_as(x)).to(x.dtype)
