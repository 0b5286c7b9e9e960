"""Each kernel in plain torch. The shapes and contracts given here hold for the Triton versions too."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from batchgen.engine.attention.heads import DeltaHeads, Heads
from batchgen.engine.kernels.arguments import (
    FP8,
    FP8_MAX,
    HASH_FACTORS,
    Batch,
    Edits,
    Level,
    Matrix,
    Parts,
    Quantized,
    Routing,
    TileShape,
    Update,
)
from batchgen.engine.request import FP8_BLOCK
from batchgen.engine.step import MAX_MATCH, NOT_FINITE, OWN_PART, ROW_STATE, STATE_FIELD, Item

KEYS_AT_ONCE = 4096


def quantize(x: Tensor) -> Quantized:
    """With one scale for each row, so that rows do not affect each other."""
    scales = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / FP8_MAX
    return Quantized((x / scales).clamp(-FP8_MAX, FP8_MAX).to(FP8), scales, x.dtype)


def dequantize(x: Quantized) -> Tensor:
    scales = x.scales.repeat_interleave(FP8_BLOCK, -1)[..., : x.shape[-1]] if x.in_blocks else x.scales
    return x.values.float() * scales


def rms_norm(x: Tensor, weight: Tensor, eps: float, update: Update | None = None, in_fp8: bool = False) -> Any:
    """[tokens, width] to the same. The update is first added to x, in place."""
    if update:
        x += update.values if update.norm is None else rms_norm(update.values, update.norm, eps)
    normed = F.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)
    return quantize(normed) if in_fp8 else normed


def product(x: Matrix, weight: Matrix, bias: Tensor | None = None) -> Tensor:
    """[tokens, depth] by [width, depth] to [tokens, width]. If the weight is in FP8, so is x, or it becomes so."""
    if isinstance(weight, Tensor):
        assert isinstance(x, Tensor)
        # On AMD's processors oneDNN is twice as fast as MKL, which torch would choose.
        in_onednn = (
            x.is_cpu and x.dtype == torch.float32 and not x.requires_grad and torch.backends.mkldnn.is_available()
        )
        return F.linear(x.to_mkldnn(), weight, bias).to_dense() if in_onednn else F.linear(x, weight, bias)
    x = quantize(x) if isinstance(x, Tensor) else x
    return F.linear(dequantize(x), dequantize(weight), None if bias is None else bias.float()).to(x.dtype)


def add_product(stream: Tensor, x: Tensor, weight: Tensor) -> None:
    stream += product(x, weight)


def gated_product(x: Matrix, weight: Matrix, gelu: bool = False) -> Tensor:
    """[tokens, hidden] to silu(gate) * up, [tokens, inner]. Gate and up alternate in weight, [2 * inner, hidden]."""
    gate, up = product(x, weight).unflatten(1, (-1, 2)).float().unbind(2)
    return ((F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)) * up).to(x.dtype)


def add_experts(stream: Tensor, x: Tensor, routing: Routing, gate_up: Matrix, down: Matrix) -> None:
    """Add to the stream each token's likeliest experts' outputs, by their shares. The weights lead with the expert."""
    shares, chosen = F.linear(x, routing.weight).float().softmax(1).sort(descending=True, stable=True)
    shares, chosen = shares[:, : routing.top_k], chosen[:, : routing.top_k]
    shares = shares / shares.sum(1, keepdim=True) if routing.normalize else shares
    total = stream.float()
    for expert in chosen.unique().tolist():
        tokens, nth = (chosen == expert).nonzero().T
        total[tokens] += shares[tokens, nth, None] * product(gated_product(x[tokens], gate_up[expert]), down[expert])
    stream.copy_(total)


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


def attend(q: Tensor, cache: Tensor, batch: Batch, parts: Parts, heads: Heads, tiles: Sequence[TileShape]) -> None:
    """Work through the items, writing their parts. A span that a token cannot see gives 0.

    q: [tokens, heads, dim]. Against keys in FP8, each head's query is rounded to FP8 too.
    """
    q = dequantize(quantize(q)) if cache.dtype == FP8 else q
    for items in _alike(batch.items[: int(batch.item_bounds[-1])].tolist()):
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
        log_sums = scores.masked_fill_(hidden[:, None, :, None], -math.inf).logsumexp(-1, keepdim=True)
        out = ((scores - log_sums.clamp(min=-1e30)).exp().flatten(2, 3) @ v).view(queries.shape)
        at = torch.where(part == OWN_PART, tokens, batch.first_parts[tokens] + part)
        parts.values[at] = out.transpose(1, 2).flatten(2, 3).to(parts.values.dtype)
        parts.log_sums[at] = log_sums.transpose(1, 2).flatten(2) / math.log(2)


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


def _fields(states: Tensor) -> NDArray[np.void]:
    return states.cpu().numpy().view(ROW_STATE)[:, 0]


def edit_logits(logits: Tensor, edits: Edits) -> Tensor:
    """A float32 copy after the grammar's mask, the penalties, the biases and, while a row is short, its bans."""
    edited = logits.to(torch.float32, copy=True)
    vocabulary = torch.arange(logits.shape[1], device=logits.device)
    columns = edits.positions.tolist(), edits.starts.tolist(), edits.mask_of.tolist()
    for x, state, length, start, mask in zip(edited, _fields(edits.states), *columns, strict=True):
        if mask >= 0:
            x.masked_fill_((edits.masks[mask, vocabulary // 32] >> vocabulary % 32) & 1 == 0, -math.inf)
        text, repetition = edits.slot_tokens[edits.table[start : start + length]], float(state["repetition"])
        x[text] = torch.where(x[text] > 0, x[text] / repetition, x[text] * repetition)
        used, uses = text[state["prompt_length"] :].unique(return_counts=True)
        x[used] -= float(state["frequency"]) * uses + float(state["presence"])
        pairs = edits.table[start - 2 * state["num_edits"] : start].view(-1, 2)
        tokens, added = (pairs if length < state["min_length"] else pairs[: state["num_biases"]]).T.clone().contiguous()
        x.index_add_(0, tokens, added.view(torch.float32))
    return edited


def summarize_blocks(logits: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """The peak and the log-sum-exp of each block of the vocabulary, both [draws, blocks] in float32."""
    blocks = F.pad(logits.float(), (0, -logits.shape[1] % block), value=-math.inf).unflatten(1, (-1, block))
    return blocks.amax(2), blocks.logsumexp(2)


def _mix(x: Tensor, key: Tensor) -> Tensor:
    """Hashes int32s, whose products wrap around. The masks make the shifts unsigned."""
    x = (x ^ (x >> 16) & 0xFFFF) * HASH_FACTORS[0] + key
    x = (x ^ (x >> 15) & 0x1FFFF) * HASH_FACTORS[1]
    return x ^ (x >> 15) & 0x1FFFF


def sample(logits: Tensor, states: Tensor, positions: Tensor, ids: Tensor | None = None) -> Tensor:
    """The token at each position, or NOT_FINITE. logits: [draws, vocabulary]; states: [draws, ROW_STATE] as int32.

    A draw is the largest of logit / temperature + Gumbel noise among the tokens that top-k, then top-p, then min-p
    keep. Tokens that tie are kept or dropped together. If the logits cover only some tokens, `ids` names those.
    """
    peaks, tokens = logits.max(1)
    vocabulary = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device) if ids is None else ids
    for draw, state in enumerate(_fields(states)):
        if not state["temperature"]:
            continue
        temperature, top_k, top_p, min_p = (state[name].item() for name in ("temperature", "top_k", "top_p", "min_p"))
        seed_low, seed_high = states[draw, STATE_FIELD["seed_low"]], states[draw, STATE_FIELD["seed_high"]]
        scaled = (logits[draw].float() - peaks[draw]) / temperature
        if 0 < top_k < len(scaled):
            scaled[scaled < scaled.topk(top_k).values[-1]] = -math.inf
        if top_p < 1:
            ordered = scaled.sort(descending=True).values
            scaled[scaled < ordered[(ordered.softmax(0).cumsum(0)[:-1] < top_p).sum()]] = -math.inf
        scaled[scaled.exp() < min_p] = -math.inf
        first_key = _mix(positions[draw] ^ seed_low, seed_high)
        bits = _mix(vocabulary + first_key, _mix(seed_high + positions[draw], seed_low))
        uniform = (((bits >> 1) & 0x7FFFFFFF).float() + 0.5) * 2**-31
        tokens[draw] = (scaled - (-(-uniform).log1p()).log()).argmax()
    return torch.where(peaks.isfinite(), vocabulary[tokens], NOT_FINITE)


def look_up(rows: Tensor, starts: Tensor, lasts: Tensor, table: Tensor, slot_tokens: Tensor, guesses: Tensor) -> Tensor:
    """Guess each row's next tokens from what followed the longest, then latest, earlier match of its last ones.

    rows, starts (in the table) and lasts (positions): [draws]. Fills the rows of guesses, [all rows, guesses], and
    returns the matches' lengths. Row 0 is skipped.
    """
    matches = torch.zeros_like(rows)
    for draw, (row, start, last) in enumerate(zip(rows.tolist(), starts.tolist(), lasts.tolist(), strict=True)):
        if row:
            text = slot_tokens[table[start : start + last + 1]]
            windows = F.pad(text, (MAX_MATCH - 1, 0), value=-1).unfold(0, MAX_MATCH, 1)  # [positions, MAX_MATCH]
            lengths = (windows[:-1] == windows[-1]).flip(1).cumprod(1).sum(1)
            matches[draw], back = lengths.flip(0).max(0)
            period = back + 1  # a guess that runs past the end repeats itself
            guesses[row] = text[last - back + torch.arange(guesses.shape[1], device=rows.device) % period]
    return matches
