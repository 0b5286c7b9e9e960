"""From logits to tokens, and guesses at the next ones."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from batchgen.engine.kernels.arguments import (
    HASH_FACTORS,
    Edits,
)
from batchgen.engine.step import MAX_MATCH, NOT_FINITE, ROW_STATE, STATE_FIELD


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
