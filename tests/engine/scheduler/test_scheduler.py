"""Seeded random jobs on a two-word vocabulary, where prompts and outputs collide all the time."""

import gc
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from batchgen.engine.constraints.grammars import Grammars
from batchgen.engine.loop import Loop
from batchgen.engine.request import Finish, Sampling
from batchgen.engine.scheduler import admission, items, pieces, radix, running, snapshots
from batchgen.engine.scheduler.states import SAMPLE_STRIDE
from batchgen.engine.step import Copying, Costs, Limits
from tests.engine.drive import generate, make_requests, unpack
from tests.engine.scheduler.checking_device import CheckingDevice, fingerprint, next_token

ROOMY = Limits(
    num_slots=20_000,
    max_rows=256,
    max_context=400,
    table_size=100_000,
    vocab_size=2,
    full_sizes=(64, 256),
    item_tokens=8,
    parallel_items=16,
    max_parts=1024,
    speculate=False,
    has_output_head=True,
    costs=Costs(step=100, read=0.1),
)


@pytest.fixture(autouse=True)
def short_spans(monkeypatch):
    monkeypatch.setattr(items, "MIN_SHARED", 2)
    monkeypatch.setattr(pieces, "MIN_PIECE", 2)
    monkeypatch.setattr(pieces, "ITEM_COST", 1)
    monkeypatch.setattr(running, "HEADROOM", 2)
    monkeypatch.setattr(snapshots, "WORTH_A_SNAPSHOT", 2)


def make_loop(limits, min_chunk=None):
    return Loop(CheckingDevice(limits, min_chunk), None, Grammars(None, limits.vocab_size))


def random_prompts(rng, count):
    prompts = [[]]
    for _ in range(count):
        stem = rng.choice(prompts)[: rng.choice([0, 3, 12, 30])]
        prompts.append(stem + rng.choices([0, 1], k=rng.randrange(not stem, 10)))
    return prompts[1:]


def random_sampling(rng, vocab):
    if rng.random() < 0.2:
        return Sampling(1, logprobs=0, forced=tuple(tuple(rng.choices([0, 1], k=rng.randint(1, 25))) for _ in range(3)))
    return Sampling(
        rng.randint(1, 30),
        stop_token_ids=rng.choice([frozenset(range(11, vocab)), frozenset()]),
        logit_bias=rng.choice([(), ((1, 0.0),)]),
        logprobs=rng.choice([None, 0]),
        cache_output=rng.random() < 0.3,
    )


def expected_output(prompt, seed, sample, sampling, vocab):
    if sampling.forced:
        return list(sampling.forced[sample])
    output = []
    while len(output) < sampling.max_tokens and not sampling.stop_token_ids & set(output):
        output.append(next_token(prompt + output, (seed + sample * SAMPLE_STRIDE) % 2**64, vocab))
    return output


def check_slots(scheduler):
    """Each slot is free, in one node, or in one row."""
    running, nodes = scheduler.running, [scheduler.tree.root]
    for node in nodes:
        nodes += node.children.values()
    private = [running.slots_of(i)[running.rows.in_tree[i] :] for i in range(len(running.rows))]
    owned = np.concatenate([scheduler.tree.pool.free, *(node.slots for node in nodes), *private])
    assert sorted(owned) == list(range(1, scheduler.limits.num_slots + 1))
    at = Counter(sample.leaf for sample in running.samples.values())
    for node in nodes[1:]:
        below = node.children.values()
        assert node.num_running == at[node] + sum(child.num_running > 0 for child in below)
        assert node.num_waiting >= sum(child.num_waiting > 0 for child in below)
        assert len(node.slots) == len(node.tokens) or not any(len(child.slots) for child in below)
    evicted = [*scheduler.tree._unwanted, *scheduler.tree._wanted]
    assert Counter(evicted) == Counter(node for node in nodes if len(node.slots) and not node.num_running)
    assert not any(node.parent in evicted[:at] for at, node in enumerate(evicted)), "a parent would go before its child"
    idle = sum(len(node.slots) for node in nodes if not node.num_running)
    assert scheduler.tree.num_available == scheduler.tree.pool.num_free + idle
    assert all(len(node.slots) or node.num_waiting for node in nodes[1:]), "a node has outlived its use"


@pytest.mark.parametrize("seed", range(180))
def test_every_sample_ends_rightly_and_no_slot_is_lost_or_owned_twice(seed, monkeypatch):
    rng = random.Random(seed)
    size, num_slots = rng.choice([3, 8, 40]), rng.choice([72, 100, 400])
    monkeypatch.setattr(radix, "MAX_UNWANTED", rng.choice([3, 1000]))
    monkeypatch.setattr(admission, "NEW_ENTRIES", rng.choice([30, 1000]))
    limits = replace(
        ROOMY,
        num_slots=num_slots,
        max_rows=rng.randint(1, size),
        table_size=8 * num_slots,
        vocab_size=rng.choice([2, 2, 12]),
        full_sizes=(size // 2 + 1, size),
        item_tokens=rng.choice([1, 3, 8]),
        max_parts=rng.choice([4, 200]),
        speculate=seed < 120 and rng.random() < 0.6,
        num_snapshots=0 if seed < 120 else rng.choice([2, 5, 50]),
        copying=Copying(2, 3, 40 + seed % 2 * 400, block=2) if seed % 3 == 0 else None,
    )
    loop = make_loop(limits, rng.choice([None, 300]))
    if rng.random() < 0.5:  # a forecast that is always wrong, for the sake of preemption
        monkeypatch.setattr(loop.scheduler.planner.forecast, "reserve", lambda *_: True)
    expected, outputs, next_id = {}, {}, 0
    for step in range(20_000):
        if step in (0, 5, 40):
            prompts = random_prompts(rng, 8)
            sampling = [random_sampling(rng, limits.vocab_size) for _ in prompts]
            n = [rng.choice([1, 1, 3]) for _ in prompts]
            loop.submit(make_requests(prompts, sampling, n, first_id=next_id))
            for prompt, settings, count in zip(prompts, sampling, n, strict=True):
                for sample in range(count):
                    output = expected_output(prompt, next_id, sample, settings, limits.vocab_size)
                    scores = [fingerprint(prompt + output[:end]) for end in range(len(output))]
                    expected[next_id, sample] = output, None if settings.logprobs is None else scores
                next_id += 1
        for result in unpack(loop.step()):
            assert result.key not in outputs
            outputs[result.key] = result.tokens, result.logprobs and result.logprobs.chosen.tolist()
        check_slots(loop.scheduler)
        if step > 40 and not loop.busy:
            break
    assert outputs == expected
    assert loop.scheduler.tree.num_available == limits.num_slots


@pytest.mark.parametrize("seed", range(20))
def test_each_distinct_prompt_token_is_computed_once(seed):
    rng = random.Random(seed)
    prompts = random_prompts(rng, 30)
    loop = make_loop(replace(ROOMY, full_sizes=(rng.choice([7, 64]), 256)))
    generate(loop, prompts, [Sampling(rng.randint(1, 6)) for _ in prompts], n=[rng.randint(1, 4) for _ in prompts])
    distinct = {tuple(prompt[: end + 1]) for prompt in prompts for end in range(len(prompt))}
    assert loop.counters.computed_prompt_tokens == len(distinct)
    assert distinct <= set(loop.device.computed)


def test_shuffled_documents_are_computed_once_in_memory_for_two():
    rng = random.Random(0)
    documents = [[first, *rng.choices(range(50), k=99)] for first in range(10)]
    prompts = [[*document, question] for question in range(4) for document in documents]
    loop = make_loop(replace(ROOMY, num_slots=250, vocab_size=50))
    generate(loop, prompts, Sampling(3))
    assert loop.counters.computed_prompt_tokens == 10 * 100 + 40


def test_a_shared_prefix_is_read_once_for_a_tile_of_rows():
    loop = make_loop(replace(ROOMY, vocab_size=50))
    generate(loop, [[0] * 100 + [last] for last in range(1, 9)], Sampling(1))
    before = loop.device.num_reads
    generate(loop, [[0] * 100 + [last] for last in range(11, 19)], Sampling(1))
    assert loop.device.num_reads - before == 100 + 8


@pytest.mark.parametrize("tiles", [1, 5, 7, 12, 13, 120])
def test_a_long_span_is_split_until_its_items_fill_their_rounds(tiles, monkeypatch):
    monkeypatch.undo()
    keys = np.array([4000])
    items = tiles * pieces.count_pieces(np.array([tiles]), keys, keys, parallel_items=12).item()
    assert items / 12 / np.ceil(items / 12) > 0.8
    assert items == tiles or tiles % 12


def test_a_reset_frees_the_tree_without_the_garbage_collector():
    loop = make_loop(ROOMY)
    gc.collect()
    gc.disable()
    try:
        before = sum(type(each) is radix.Node for each in gc.get_objects())
        generate(loop, random_prompts(random.Random(0), 30), Sampling(3))
        loop.reset()
        assert sum(type(each) is radix.Node for each in gc.get_objects()) == before
    finally:
        gc.enable()


def test_known_lengths_are_never_preempted_and_unknown_ones_fill_the_memory():
    prompts = [[first, 1, 2] for first in range(40)]
    limits = replace(ROOMY, num_slots=300, vocab_size=50)
    known = make_loop(limits)
    generate(known, prompts, Sampling(40))
    assert known.counters.preemptions == 0
    generous = make_loop(limits)
    generate(generous, prompts, Sampling(290, stop_token_ids=frozenset(range(3))))
    assert generous.counters.output_tokens / generous.counters.steps > 2  # trusting max_tokens gives one row at a time


def test_prompts_are_spread_over_the_longest_rows_steps():
    prompts = [[first] * 30 for first in range(50)]
    loop = make_loop(replace(ROOMY, vocab_size=50, full_sizes=(16, 32, 256)))
    generate(loop, prompts, [Sampling(2)] * 49 + [Sampling(60)])
    assert loop.counters.steps <= 62
    assert np.median(loop.device.step_sizes) >= 16


def test_steps_stay_full_while_more_is_to_come():
    loop = make_loop(replace(ROOMY, vocab_size=50, full_sizes=(16, 32, 256)))
    loop.expect_more(True)
    generate(loop, [[first] * 30 for first in range(50)], [Sampling(2)] * 49 + [Sampling(300)])
    assert loop.device.step_sizes[:5] == [256] * 5


def test_a_generous_max_tokens_does_not_limit_the_rows_that_run():
    loop = make_loop(replace(ROOMY, vocab_size=50, table_size=4000))
    generate(loop, [[first] for first in range(50)], Sampling(390, stop_token_ids=frozenset(range(5))))
    assert loop.device.step_sizes[0] == 50


def test_long_given_outputs_are_fed_in_a_few_full_steps_each():
    loop = make_loop(replace(ROOMY, vocab_size=50))
    loop.submit(make_requests([[first] for first in range(40)], Sampling(1, forced=((1,) * 60,))))
    while loop.busy:
        loop.step()
        assert len(loop.scheduler.running.rows) < 16
    assert np.median(loop.device.step_sizes) > 200


def test_rows_that_cannot_fit_end_as_errors_with_both_counts():
    loop = make_loop(replace(ROOMY, num_slots=50))
    outputs = generate(loop, [[1] * 400, [1] * 60, [1] * 45, [1] * 30], Sampling(10))
    assert "400 tokens" in outputs[0, 0] and "context of 400" in outputs[0, 0]
    assert "60 tokens" in outputs[1, 0] and "KV memory of 50" in outputs[1, 0]
    assert "45 tokens" in outputs[2, 0] and "KV memory of 50" in outputs[2, 0]
    assert len(outputs[3, 0]) == 10


def test_a_row_ends_by_length_when_it_fills_the_context():
    loop = make_loop(replace(ROOMY, max_context=12))
    assert len(generate(loop, [[1] * 9], Sampling(100))[0, 0]) == 3


@pytest.mark.parametrize("num_slots", [130, 1000])
def test_a_watched_sample_reports_and_can_be_stopped(num_slots):
    loop = make_loop(replace(ROOMY, num_slots=num_slots, speculate=True))
    sampling = Sampling(120, watched=True)
    loop.submit(make_requests([[0, 1]], sampling, n=6))
    finishes = {}
    while loop.busy:
        for (_, sample), finish, tokens, *_ in unpack(loop.step()):
            assert tokens == expected_output([0, 1], 0, sample, sampling, 2)[: len(tokens)]
            assert sample not in finishes
            if finish != Finish.RUNNING:
                finishes[sample] = finish, len(tokens) < 60
            if sample % 2:
                loop.stop(0, sample)
    assert finishes == {sample: (Finish.STOP, True) if sample % 2 else (Finish.LENGTH, False) for sample in range(6)}


def test_a_hybrid_continues_a_conversation_from_its_last_prompt():
    loop, prompt = make_loop(replace(ROOMY, num_snapshots=4)), [0, 1, 1] * 20
    for _ in range(5):
        prompt = [*prompt, *generate(loop, [prompt], Sampling(10, cache_output=True))[0, 0], 1, 0]
    assert loop.counters.computed_prompt_tokens == 60 + 4 * (1 + 10 + 2)


def test_a_hybrid_computes_little_twice_under_deeply_nested_prefixes():
    loop, text = make_loop(replace(ROOMY, num_snapshots=16, full_sizes=(4000,), max_parts=16_000)), [0] * 390
    generate(loop, [[*text[:end], 1] for end in range(30, 390, 30)] * 4, Sampling(1))
    assert loop.counters.computed_prompt_tokens < 2 * 360
