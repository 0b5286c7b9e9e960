"""Samples' settings in the form that the rows and the device take."""

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.scheduler.rows import POOLINGS, Sample
from batchgen.engine.scheduler.runs import Run, to_run
from batchgen.engine.step import ROW_STATE, Longs

SAMPLE_STRIDE = 0x9E3779B97F4A7C15  # mixes a sample's number into its seed; the sampler's hash does the scrambling
BANNED = -1e30  # finite, so that a row may still end when its grammar allows nothing else


def describe(samples: list[Sample], lengths: Longs, prompt_lengths: Longs) -> tuple[dict[str, Longs], NDArray[np.void]]:
    """The columns of `Rows` that follow from the samples' settings, and the rows' states on the device."""
    # As a rule many samples hold the same Sampling, and hashing one would cost more than reading it.
    _, firsts, which = np.unique([id(sample.sampling) for sample in samples], return_index=True, return_inverse=True)
    distinct = [samples[first] for first in firsts.tolist()]
    can_stop, watched, edits, logprobs, pooling, min_tokens = np.array(list(map(_traits, distinct)), np.int64)[which].T
    guided = np.array([sample.guided if sample.guide else 0 for sample in samples], np.int64)
    given = np.array([sample.is_given if sample.guide else 0 for sample in samples], np.int64)
    numbers = np.array([sample.number for sample in samples], np.uint64)
    seeds = np.array([sample.seed for sample in samples], np.uint64) + numbers * np.uint64(SAMPLE_STRIDE)

    states = np.array(list(map(_state, distinct)), ROW_STATE)[which]
    states["last"], states["prompt_length"] = lengths - 1, prompt_lengths
    states["seed_high"], states["seed_low"] = np.divmod(seeds, 2**32)
    states["min_length"] = np.minimum(prompt_lengths + min_tokens, [sample.max_length for sample in samples])
    columns = {"can_stop": can_stop, "watched": watched, "edits": edits, "logprobs": logprobs, "pooling": pooling}
    return columns | {"guided": guided, "given": given}, states


def _traits(sample: Sample) -> tuple[int, ...]:
    sampling = sample.sampling
    edits = bool(sample.num_edits) or sampling.has_penalties
    logprobs = 0 if sampling.logprobs is None else sampling.logprobs + 1
    pooling, min_tokens = POOLINGS.index(sampling.pooling), min(sampling.min_tokens, 2**31)
    return sample.can_stop, sampling.watched, edits, logprobs, pooling, min_tokens


def _state(sample: Sample) -> tuple[float, ...]:
    """As ROW_STATE, with zeros for what is the row's own."""
    sampling = sample.sampling
    filters = min(sampling.top_k, 2**31 - 1), sampling.temperature, sampling.top_p, sampling.min_p
    penalties = sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty
    return 0, 0, 0, *filters, *penalties, 0, 0, len(sampling.logit_bias), sample.num_edits


def logit_edits(sample: Sample) -> Run:
    """The header of a row's run: pairs of a token and the float32 added to its logit, biases and then bans."""
    sampling = sample.sampling
    bans = [(token, BANNED) for token in sampling.stop_token_ids if sampling.min_tokens]
    return to_run(np.array([*sampling.logit_bias, *bans], "i4,f4").view(np.int32))
