"""Feeding a Loop from plain lists."""

import os
from collections import namedtuple

import numpy as np

from batchgen.engine.request import Finish, Requests

# A machine without a network can name a folder that holds the model.
SMOL = os.environ.get("SMOLLM2_135M", "HuggingFaceTB/SmolLM2-135M-Instruct")
Result = namedtuple("Result", "key finish tokens error logprobs embedding")


def make_requests(prompts, sampling, n=1, seeds=None, first_id=0):
    count = len(prompts)
    return Requests(
        ids=np.arange(first_id, first_id + count),
        tokens=np.concatenate(prompts).astype(np.int32),
        offsets=np.cumsum([0, *map(len, prompts)]),
        seeds=np.array(range(first_id, first_id + count) if seeds is None else seeds, np.uint64),
        sampling=sampling if isinstance(sampling, list) else [sampling] * count,
        samples=[range(each) for each in (n if isinstance(n, list) else [n] * count)],
    )


def unpack(results):
    for i in range(len(results)):
        tokens = results.tokens[results.offsets[i] : results.offsets[i + 1]].tolist()
        key, further = (int(results.ids[i]), int(results.samples[i])), (results.logprobs, results.embeddings)
        yield Result(key, Finish(results.finishes[i]), tokens, results.errors[i], *(x and x[i] for x in further))


def results_of(loop, prompts, sampling, **options):
    """By (prompt, sample)."""
    loop.submit(make_requests(prompts, sampling, **options))
    outputs = {}
    while loop.busy:
        for result in unpack(loop.step()):
            assert result.key not in outputs
            outputs[result.key] = result
    return outputs


def generate(*arguments, **options):
    """Each sample's tokens, or its error."""
    return {key: result.error or result.tokens for key, result in results_of(*arguments, **options).items()}


def nested_prompts(rng, vocab):
    """An instruction, three documents under it, questions under those, a duplicate, a prefix and a stranger."""

    def text(length):
        return rng.integers(3, vocab, length).tolist()

    instruction = text(40)
    documents = [instruction + text(length) for length in (45, 70, 3)]
    prompts = [document + text(rng.integers(1, 9)) for document in documents for _ in range(3)]
    return [*prompts, prompts[0], documents[1], text(1), text(6) * 4]
