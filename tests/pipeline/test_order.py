import random
import tempfile
from itertools import pairwise, takewhile
from operator import length_hint

import numpy as np
import pytest

from batchgen.pipeline.errors import BatchgenError
from batchgen.pipeline.order import prefix_order
from batchgen.pipeline.order.distinct import DistinctTokens
from batchgen.pipeline.order.prefix_order import Arrival, in_prefix_order
from batchgen.pipeline.order.sorter import Sorter
from batchgen.pipeline.rows.row import Row
from batchgen.pipeline.settings.values import Settings


def as_rows(prompts):
    packed = [np.array(prompt, np.int32).tobytes() for prompt in prompts]
    return [Row(tokens, "in", number, Settings(), range(1), (), len(tokens)) for number, tokens in enumerate(packed)]


def document_questions(documents, seed=0):
    rng = np.random.default_rng(seed)
    instruction = rng.integers(0, 50_000, 20).tolist()
    texts = [instruction + rng.integers(0, 50_000, rng.integers(200, 600)).tolist() for _ in range(documents)]
    prompts = [text + rng.integers(0, 50_000, 10).tolist() for text in texts for _ in range(6)]
    random.Random(seed).shuffle(prompts)
    return prompts


def computed(prompts):
    """By a cache that holds only the previous prompt. In sorted order, that is the number of distinct tokens."""
    pairs = (zip(before, prompt, strict=False) for before, prompt in pairwise(prompts))
    return sum(map(len, prompts)) - sum(len(list(takewhile(lambda two: two[0] == two[1], pair))) for pair in pairs)


def arrivals(rows, blocks):
    size = -(-len(rows) // blocks)
    return [Arrival(rows[size * n : size * (n + 1)], 1 / blocks, 1 - (n + 1) / blocks) for n in range(blocks)]


def test_distinct_tokens_are_exact_when_few_and_close_when_many():
    rng = random.Random(0)
    few = [[rng.randrange(2) for _ in range(rng.randint(1, 12))] for _ in range(500)]
    for prompts, tolerance in ((few, 0), (document_questions(600), 0.015)):
        counter = DistinctTokens()
        for arrival in arrivals(as_rows(prompts), 7):
            counter.add([row.tokens for row in arrival.rows])
        assert counter.count == pytest.approx(computed(sorted(prompts)), rel=tolerance)


@pytest.mark.parametrize("memory", [1, 20_000, 1 << 30])
def test_the_sorter_equals_sorted(memory):
    rows = as_rows(document_questions(30))
    sorter = Sorter(memory)
    sorter.add(rows)
    assert list(sorter.sorted()) == sorted(rows, key=lambda row: row.tokens)
    sorter.close()


def test_no_room_to_spill_is_a_message(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(BatchgenError, match="TMPDIR"):
        Sorter(10_000).add(as_rows(document_questions(30)))


def test_a_job_that_fits_is_handed_on_as_it_is_read():
    rows = as_rows(document_questions(30))
    blocks = iter(arrivals(rows, 3))
    assert next(in_prefix_order(blocks, 1 << 30, lambda: True)) == rows[:60]
    assert len(list(blocks)) == 2


def test_a_spilled_job_starts_early_and_still_shares_its_prefixes():
    prompts = document_questions(300)
    rows = as_rows(prompts)
    unread = arrivals(rows, 20)

    def reader():
        while unread:
            yield unread.pop(0)

    fed, early = [], 0
    for batch in in_prefix_order(reader(), sum(row.nbytes for row in rows) // 10, lambda: True):
        fed += [row.row for row in batch]
        early += len(batch) if unread else 0
    assert sorted(fed) == list(range(len(rows)))
    assert early > 0
    assert computed([prompts[row] for row in fed]) <= 1.05 * computed(sorted(prompts))


@pytest.mark.parametrize(("own_tokens", "low", "high"), [(20, 0.95, 0.95), (300, 0, 0.04)])
def test_only_short_rows_keep_a_hungry_engine_fully_supplied(monkeypatch, own_tokens, low, high):
    monkeypatch.setattr(prefix_order, "WINDOW_SAMPLES", 100)
    tails = np.random.default_rng(0).integers(0, 50_000, (1000, own_tokens)).tolist()
    rows = as_rows([[7] * 500 + tail for tail in tails])
    blocks = iter(arrivals(rows, 20))
    batches = [(batch, length_hint(blocks)) for batch in in_prefix_order(blocks, 1 << 30, lambda: True)]
    assert low <= sum(len(batch) for batch, unread in batches if unread) / len(rows) <= high
    assert sorted(row.row for batch, _ in batches for row in batch) == list(range(len(rows)))
