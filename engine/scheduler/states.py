"""A sample's settings in the form that the device takes."""

import numpy as np

from batchgen.engine.scheduler.rows import Sample
from batchgen.engine.scheduler.slots import NO_SLOTS
from batchgen.engine.step import Ints

SAMPLE_STRIDE = 0x9E3779B97F4A7C15  # mixes a sample's number into its seed; the sampler's hash does the scrambling
BANNED = -1e30  # finite, so that a row may still end when its grammar allows nothing else


def device_state(sample: Sample) -> tuple[float, ...]:
    """As ROW_STATE."""
    sampling = sample.sampling
    seed_high, seed_low = divmod((sample.seed + sample.number * SAMPLE_STRIDE) % 2**64, 2**32)
    return (
        sample.leaf.end - 1,
        seed_low,
        seed_high,
        min(sampling.top_k, 2**31 - 1),
        sampling.temperature,
        sampling.top_p,
        sampling.min_p,
        sampling.repetition_penalty,
        sampling.frequency_penalty,
        sampling.presence_penalty,
        sample.prompt_length,
        min(sample.prompt_length + sampling.min_tokens, sample.max_length),
        len(sampling.logit_bias),
        sample.num_edits,
    )


def logit_edits(sample: Sample) -> Ints:
    """The header of a row's run: pairs of a token and the float32 added to its logit, biases and then bans."""
    if not sample.num_edits:
        return NO_SLOTS
    sampling = sample.sampling
    bans = [(token, BANNED) for token in sampling.stop_token_ids if sampling.min_tokens]
    return np.array([*sampling.logit_bias, *bans], "i4,f4").view(np.int32)
