"""The dealer against simulated engines, whose computed tokens are counted with a plain set of prefixes."""

import random
from collections import deque

import numpy as np
import pytest

from batchgen.engine.request import Finish, Requests, Results, Sampling
from batchgen.jobs.dealer import FEWEST_SAMPLES, Dealer, Hand


def dealer_of(prompts, engines, batch=300):
    """It deals after each batch, as it does when the engines are ready before the input is."""
    hands, prompts = [Hand(1 << 20) for _ in range(engines)], sorted(prompts)
    dealer, held = Dealer(hands), {hand: deque() for hand in hands}
    for start in range(0, len(prompts), batch):
        piece, size = prompts[start : start + batch], len(prompts[start : start + batch])
        tokens, offsets = np.concatenate(piece, dtype=np.int32), np.cumsum([0, *map(len, piece)])
        ids = np.arange(start, start + size)
        dealer.add(Requests(ids, tokens, offsets, ids.astype(np.uint64), [Sampling(40)] * size, [range(1)] * size))
        deal(dealer, held)
    return dealer, held, prompts


def deal(dealer, held):
    for hand, requests in dealer.deal().items():
        held[hand] += requests.ids.tolist()


def distinct(prompts):
    nodes = {}
    for prompt in prompts:
        node = 0
        for token in prompt:
            node = nodes.setdefault((node, token), len(nodes) + 1)
    return len(nodes)


def tokens(rng, count):
    return rng.choices(range(50_000), k=count)


def test_documents_stay_whole_and_engines_get_equal_shares():
    rng = random.Random(0)
    instruction = tokens(rng, 100)
    documents = [instruction + tokens(rng, rng.randint(400, 1200)) for _ in range(180)]
    _, held, prompts = dealer_of([document + tokens(rng, 15) for document in documents for _ in range(6)], 8)
    computed = [distinct(prompts[number] for number in numbers) for numbers in held.values()]
    assert sum(computed) < 1.01 * distinct(prompts)
    assert max(computed) < 1.06 * np.mean(computed)


def test_a_job_under_one_huge_prefix_spreads():
    rng = random.Random(0)
    prefix = tokens(rng, 4000)
    _, held, _ = dealer_of([prefix + tokens(rng, 60) for _ in range(1600)], 8)
    assert sorted(number for numbers in held.values() for number in numbers) == list(range(1600))
    assert max(map(len, held.values())) < 1.25 * 1600 / 8


@pytest.mark.parametrize("speeds", [(100, 100, 100), (50, 100, 200)])
def test_engines_hold_thousands_and_end_together(speeds):
    rng = random.Random(0)
    dealer, held, _ = dealer_of([tokens(rng, 5) for _ in range(60_000)], len(speeds), 2048)
    steps = 0
    while dealer.cards:
        steps += 1
        assert not dealer.waiting or min(map(len, held.values())) > 0.8 * FEWEST_SAMPLES
        for (hand, numbers), speed in zip(held.items(), speeds, strict=True):
            ids = np.array([numbers.popleft() for _ in range(min(speed, len(numbers)))], np.int64)
            dealer.settle(hand, Results(ids, ids * 0, ids * 0 + Finish.LENGTH, ids[:0], ids[:0], ()))
        deal(dealer, held)
    tail = 2 if len(set(speeds)) == 1 else FEWEST_SAMPLES / min(speeds)
    assert steps <= 60_000 / sum(speeds) + tail
