"""Edits to the logits, and what log-probabilities need of them. `twins` states what each computes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchgen.engine.kernels.arguments import Edits
from batchgen.engine.step import STATE_FIELD

REPETITION, FREQUENCY, PRESENCE, PROMPT_LENGTH, MIN_LENGTH, NUM_BIASES, NUM_EDITS = (
    tl.constexpr(STATE_FIELD[name])
    for name in ("repetition", "frequency", "presence", "prompt_length", "min_length", "num_biases", "num_edits")
)
PROGRAMS = 264  # each has a count for every token of the vocabulary


@triton.jit
def _penalize(out, counts, run, slot_tokens, state, length, BLOCK: tl.constexpr):
    repetition = tl.load(state + REPETITION).to(tl.float32, bitcast=True)
    frequency = tl.load(state + FREQUENCY).to(tl.float32, bitcast=True)
    presence = tl.load(state + PRESENCE).to(tl.float32, bitcast=True)
    if (repetition != 1) | (frequency != 0) | (presence != 0):
        prompt_length = tl.load(state + PROMPT_LENGTH)
        first = tl.where(repetition != 1, 0, prompt_length)
        # A count is 1 plus twice the token's uses in the output, or 0 for a token that the row does not hold.
        for block in range(first, length, BLOCK):
            at = block + tl.arange(0, BLOCK)
            tokens = tl.load(slot_tokens + tl.load(run + at, at < length, 0))
            tl.atomic_or(counts + tokens, 1, at < length, sem="relaxed")
            tl.atomic_add(counts + tokens, 2, (at < length) & (at >= prompt_length), sem="relaxed")
        tl.debug_barrier()
        # Of the positions that hold one token, just one finds its count, and leaves a zero for the next draw.
        for block in range(first, length, BLOCK):
            at = block + tl.arange(0, BLOCK)
            tokens = tl.load(slot_tokens + tl.load(run + at, at < length, 0))
            count = tl.atomic_xchg(counts + tokens, 0, at < length, sem="relaxed")
            found, uses = (at < length) & (count > 0), count // 2
            x = tl.load(out + tokens, found, 0)
            x = tl.where(x > 0, x / repetition, x * repetition) - frequency * uses - tl.where(uses > 0, presence, 0)
            tl.store(out + tokens, x, found)
        tl.debug_barrier()


@triton.jit(do_not_specialize=["num_draws"], do_not_specialize_on_alignment=["positions", "starts"])
def _edit_logits(
    logits, edited, all_counts, states, positions, starts, table, slot_tokens, mask_of, masks, num_draws,
    STATE: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr, TEXT_BLOCK: tl.constexpr,
):  # fmt: skip
    for draw in range(tl.program_id(0), num_draws, tl.num_programs(0)):
        source, out, mask = logits + draw * VOCAB, edited + draw * VOCAB, tl.load(mask_of + draw)
        for block in range(0, VOCAB, BLOCK):
            tokens = block + tl.arange(0, BLOCK)
            x = tl.load(source + tokens, tokens < VOCAB).to(tl.float32)
            if mask >= 0:
                words = tl.load(masks + mask * tl.cdiv(VOCAB, 32) + tokens // 32, tokens < VOCAB)
                x = tl.where((words >> tokens % 32) & 1 == 1, x, -float("inf"))
            tl.store(out + tokens, x, tokens < VOCAB)
        tl.debug_barrier()
        state, run, length = states + draw * STATE, table + tl.load(starts + draw), tl.load(positions + draw)
        _penalize(out, all_counts + tl.program_id(0) * VOCAB, run, slot_tokens, state, length, TEXT_BLOCK)
        num_edits = tl.load(state + NUM_EDITS)
        in_force = tl.where(length < tl.load(state + MIN_LENGTH), num_edits, tl.load(state + NUM_BIASES))
        for block in range(0, in_force, TEXT_BLOCK):
            at = block + tl.arange(0, TEXT_BLOCK)
            pairs = run + 2 * (at - num_edits)
            added = tl.load(pairs + 1, at < in_force, 0).to(tl.float32, bitcast=True)
            tl.atomic_add(out + tl.load(pairs, at < in_force, 0), added, at < in_force, sem="relaxed")


def edit_logits(logits: Tensor, edits: Edits) -> Tensor:
    (draws, vocab), programs = logits.shape, min(len(logits), PROGRAMS)
    edited, counts = torch.empty_like(logits, dtype=torch.float32), edits.table.new_zeros(programs, vocab)
    masks = edits.masks if len(edits.masks) else counts  # never read, but an empty tensor has no address
    _edit_logits[(programs,)](
        logits, edited, counts, edits.states, edits.positions, edits.starts, edits.table, edits.slot_tokens,
        edits.mask_of, masks, draws, edits.states.shape[1], vocab, 8192, 512, num_warps=16,
    )  # fmt: skip
    return edited


@triton.jit
def _summarize_blocks(logits, peaks, log_sums, VOCAB: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr):
    draw, blocks = tl.program_id(0), tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    tokens = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    x = tl.load(logits + draw * VOCAB + tokens, tokens < VOCAB, -float("inf")).to(tl.float32)
    peak = tl.max(x, 1)
    shift = tl.maximum(peak, -1e38)
    at, in_range = draw * tl.cdiv(VOCAB, BLOCK) + blocks, blocks * BLOCK < VOCAB
    tl.store(peaks + at, peak, in_range)
    tl.store(log_sums + at, shift + tl.log(tl.sum(tl.exp(x - shift[:, None]), 1)), in_range)


def summarize_blocks(logits: Tensor, block: int) -> tuple[Tensor, Tensor]:
    draws, vocab = logits.shape
    peaks, log_sums = (logits.new_empty(draws, triton.cdiv(vocab, block), dtype=torch.float32) for _ in range(2))
    _summarize_blocks[draws, triton.cdiv(vocab, 16 * block)](logits, peaks, log_sums, vocab, block, 16)
    return peaks, log_sums
