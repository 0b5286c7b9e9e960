"""Storing keys and values, and attending to them."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from batchgen.engine.attention.heads import Heads
from batchgen.engine.kernels.arguments import (
    FP8,
    FP8_MAX,
    Batch,
    Copies,
    Parts,
    TileShape,
)
from batchgen.engine.kernels.twins.layer import dequantize, quantize, rms_norm
from batchgen.engine.step import OWN_PART, Item

KEYS_AT_ONCE = 4096


def rope_and_store(
    qkv: Tensor, cache: Tensor, rope: Tensor | None, norms: Tensor | None, eps: float, batch: Batch
) -> None:
    """Rotate the queries in place, and write the rotated keys and the values to the tokens' slots.

    qkv: [tokens, heads + 2 * kv heads, dim]; cache: [slots, kv heads, 2, dim]; rope: [positions, at most dim], cosines
    then sines, for the start of each head; norms: [2, dim], the weights of the queries' and the keys' norm.
    """
    kv_heads = cache.shape[1]
    q, k, v = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    angles = None if rope is None else rope[batch.positions, None].chunk(2, -1)

    def rotate(x: Tensor, which: int) -> Tensor:
        x = x.float() if norms is None else rms_norm(x.float(), norms[which], eps)
        if angles is None:
            return x
        cos, sin = angles
        low, high, rest = x.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1)

    # A masked value still enters a product, as 0 * value. So one that is not finite moves its NaN to its key, where
    # it spoils only the tokens that see it, and not a prefix that other rows share.
    stored = torch.stack([rotate(k, 1) + (v - v), v.nan_to_num(0, 0, 0).float()], 2)
    cache[batch.slots] = (stored.clamp(-FP8_MAX, FP8_MAX) if cache.dtype == FP8 else stored).to(cache.dtype)
    q.copy_(rotate(q, 0))


def attend(q: Tensor, cache: Tensor, batch: Batch, parts: Parts, heads: Heads, tile: TileShape) -> None:
    """Work through the items, writing their parts. A span that a token cannot see gives 0.

    q: [tokens, heads, dim]. Against keys in FP8, each head's query is rounded to FP8 too.
    """
    q = dequantize(quantize(q)) if cache.dtype == FP8 else q
    for items in _alike(batch.items[: int(batch.num_items)].tolist()):
        first, counts, table, start, end, part = torch.tensor(items, device=q.device).T[..., None]  # [items, 1]
        tokens = first + torch.arange(int(counts[0]), device=q.device)
        positions = batch.positions[tokens]
        end = torch.minimum(end, positions[:, -1:] + 1)
        if heads.window:
            start = torch.maximum(start, positions.amin(1, keepdim=True) - heads.window + 1).minimum(end - 1)
        keys = start + torch.arange(int((end - start).max()), device=q.device)  # [items, keys]
        slots = batch.table[table + keys.minimum(end - 1)]
        k, v = cache.index_select(0, slots.flatten()).float().unflatten(0, slots.shape).permute(3, 0, 2, 1, 4)
        queries = q[tokens].float().unflatten(2, (heads.kv_count, -1)).transpose(1, 2)  # [.., tokens, group, dim]
        scores = (queries.flatten(2, 3) @ k.mT).unflatten(2, queries.shape[2:4]) * heads.scale
        scores = (scores / heads.cap).tanh() * heads.cap if heads.cap else scores
        back = positions[:, :, None] - keys[:, None]
        hidden = (back < 0) | (back >= (heads.window or math.inf)) | (keys >= end)[:, None]
        weights = scores.masked_fill_(hidden[:, None, :, None], -1e30).softmax(-1)
        log_sums = scores.amax(-1) - weights.amax(-1).log()
        weights = weights.masked_fill_(hidden[:, None, :, None], 0) if heads.window else weights
        out = (weights.flatten(2, 3) @ v).view(queries.shape)
        at = torch.where(part == OWN_PART, tokens, batch.first_parts[tokens] + part)
        parts.values[at] = out.transpose(1, 2).flatten(2, 3).to(parts.values.dtype)
        parts.log_sums[at] = log_sums.transpose(1, 2).flatten(2) / math.log(2)


def attend_to_copies(
    q: Tensor, cache: Tensor, batch: Batch, parts: Parts, heads: Heads, tile: TileShape, copies: Copies
) -> None:
    """As `attend`, for the items of `copies`. The kernel also rounds the softmax's weights to FP8."""
    table = batch.table[copies.entries[: int(copies.counts[0])]]
    attend(q, cache, replace(batch, table=table, items=copies.items, num_items=copies.counts[1:]), parts, heads, tile)


def _alike(items: list[list[int]]) -> Iterator[list[list[int]]]:
    """Groups of items with as many tokens and about as many keys, each of bounded size."""
    groups = defaultdict(list)
    for item in items:
        groups[item[Item.NUM_TOKENS], max(item[Item.END] - item[Item.START], 127).bit_length()].append(item)
    for (_, bits), group in groups.items():
        size = max(KEYS_AT_ONCE >> bits, 1)
        yield from (group[first : first + size] for first in range(0, len(group), size))


def merge(batch: Batch, parts: Parts, sinks: Tensor | None) -> None:
    """Fold each token's further parts, and its heads' sinks, into its own part, which then is its attention."""
    tokens = (batch.num_parts + (sinks is not None)).nonzero()  # [tokens with something to fold, 1]
    if len(tokens):
        part = torch.arange(-1, int(batch.num_parts.max()), device=tokens.device)
        exists = part < batch.num_parts[tokens]
        at = torch.where(exists & (part != OWN_PART), batch.first_parts[tokens] + part, tokens)
        log_sums = (parts.log_sums[at] * math.log(2)).masked_fill(~exists[..., None], -math.inf)
        log_total = log_sums.logsumexp(1, keepdim=True)
        weights = (log_sums - (log_total if sinks is None else log_total.logaddexp(sinks.float()))).exp()
        parts.values[tokens[:, 0]] = (parts.values[at] * weights[..., None]).sum(1).to(parts.values.dtype)
