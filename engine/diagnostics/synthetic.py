"""Runs plain lists of token ids."""

import numpy as np

from batchgen.engine.loop import Loop
from batchgen.engine.request import EngineError, Requests, Sampling


def complete(loop: Loop, prompts: list[list[int]], max_tokens: int) -> list[list[int]]:
    """Each prompt's greedy output. Its seed is its index."""
    count = len(prompts)
    tokens, offsets = np.concatenate(prompts, dtype=np.int32), np.cumsum([0, *map(len, prompts)])
    sampling, samples = [Sampling(max_tokens)] * count, [range(1)] * count
    loop.submit(Requests(np.arange(count), tokens, offsets, np.arange(count, dtype=np.uint64), sampling, samples))
    outputs = {}
    while loop.busy:
        results = loop.step()
        for i, error in enumerate(results.errors):
            if error:
                raise EngineError(error)
            outputs[int(results.ids[i])] = results.tokens[results.offsets[i] : results.offsets[i + 1]].tolist()
    return [outputs[index] for index in range(count)]
