"""Labels as tokens, and from their tokens' log-probabilities to each label's share."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from batchgen.pipeline.errors import RowError
from batchgen.pipeline.model.files import Model

Labels = tuple[tuple[int, ...], ...]


def tokenise_labels(model: Model, choices: Sequence[str]) -> Labels:
    assert model.tokenizer
    labels = tuple(tuple(memoryview(ids).cast("i")) for ids in model.tokenizer.encode_continuations(choices))
    if len(set(labels)) < len(labels) or not all(labels) or max(map(max, labels)) >= model.vocab_size:
        raise RowError("the model's tokens cannot tell all the `choices` apart; spell them differently")
    return labels


def label_shares(labels: Labels, logprobs: NDArray[np.float64]) -> NDArray[np.float64]:
    """The tokens of `card` also begin `card_lost`, so what goes on to a longer label is not the shorter one's."""
    whole = np.exp(logprobs - logprobs.max())
    longer, shorter = _extensions(labels)
    own = np.maximum(whole - np.bincount(shorter, whole[longer], len(labels)), 0)
    return own / own.sum()


def draw_label(shares: NDArray[np.float64], temperature: float, seed: bytes, sample: int) -> int:
    weights = (shares / shares.max()) ** (1 / temperature)
    return int(np.random.default_rng([*seed, sample]).choice(len(shares), p=weights / weights.sum()))


@lru_cache(64)
def _extensions(labels: Labels) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each label that begins with another, and the longest such other."""
    numbers = {label: number for number, label in enumerate(labels)}
    longer, shorter = [], []
    for number, label in enumerate(labels):
        starts = (label[:length] for length in range(len(label) - 1, 0, -1))
        if start := next(filter(numbers.__contains__, starts), None):
            longer.append(number)
            shorter.append(numbers[start])
    return np.array(longer, np.int64), np.array(shorter, np.int64)
