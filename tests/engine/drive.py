"""Feeding a Loop from plain lists."""

import os

import numpy as np

from batchgen.engine.request import Finish, Requests

# A machine without a network can name a folder that holds the model.
SMOL = os.environ.get("SMOLLM2_135M", "HuggingFaceTB/SmolLM2-135M-Instruct")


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
        yield (int(results.ids[i]), int(results.samples[i])), Finish(results.finishes[i]), tokens, results.errors[i]


def generate(loop, prompts, sampling, **options):
    """Each sample's tokens, or its error, by (prompt, sample)."""
    loop.submit(make_requests(prompts, sampling, **options))
    outputs = {}
    while loop.busy:
        for key, _, tokens, error in unpack(loop.step()):
            assert key not in outputs
            outputs[key] = error or tokens
    return outputs


def nested_prompts(rng, vocab):
    """An instruction, three documents under it, questions under those, a duplicate, a prefix and a stranger."""

    def text(length):
        return rng.integers(3, vocab, length).tolist()

    instruction = text(40)
    documents = [instruction + text(length) for length in (45, 70, 3)]
    prompts = [document + text(rng.integers(1, 9)) for document in documents for _ in range(3)]
    return [*prompts, prompts[0], documents[1], text(1), text(6) * 4]
