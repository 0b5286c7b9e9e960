"""Drafts change no output, a head drafts what a plain reference would, and lookup learns from other rows."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from batchgen.engine.kernels import twins
from batchgen.engine.loop import Loop
from batchgen.engine.model.layer import empty_layer
from batchgen.engine.model.rope import rope_table
from batchgen.engine.request import EngineOptions, Sampling
from batchgen.engine.speculation.head import Head
from batchgen.engine.speculation.policy import DraftPolicy
from batchgen.engine.start import start_runner
from batchgen.engine.step import MAX_DRAFTS, MAX_MATCH, Costs
from tests.engine.drive import generate, nested_prompts, results_of
from tests.engine.scheduler.test_scheduler import ROOMY
from tests.engine.tiny import FREE_DRAFTS, save_tiny_model, squeeze, start

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPTS = nested_prompts(np.random.default_rng(3), 96)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model = save_tiny_model(folder, num_hidden_layers=4).requires_grad_(False).to(DEVICE)
    return model, start(folder, DEVICE, speculate=False, kv_tokens=4000), folder


def random_head(decoder, version):
    def matrix(*size):
        return 0.15 * torch.randn(size, device=DEVICE)

    torch.manual_seed(1)
    shape, embedding = replace(decoder.shape, layer_types=("full_attention",)), decoder.embedding
    rope = rope_table({"max_position_embeddings": 512}, shape.head_dim, 512, DEVICE)
    layer = empty_layer(shape, "full_attention", 64 if version == 1 else 128, embedding)
    for name in ("qkv", "attention_norm", "out", "mlp_norm", "gate_up", "down"):
        getattr(layer, name).copy_(("norm" in name) + matrix(*getattr(layer, name).shape))
    if version == 1:
        return Head(shape, rope, (), embedding, matrix(64, 128), layer, decoder.output, fc_bias=matrix(64))
    ids = torch.arange(0, 96, 2, dtype=torch.int32, device=DEVICE)
    norms = {"state_norm": 1 + matrix(64), "output_norm": 1 + matrix(64)}
    return Head(shape, rope, (1, 2, 3), embedding, matrix(64, 192), layer, matrix(48, 64), ids, **norms)


def with_head(plain, version):
    head = random_head(plain.device.model, version)
    loop = Loop(start_runner(plain.device.model, head, EngineOptions("", kv_tokens=4000)), plain.info, plain.grammars)
    squeeze(loop, costs=FREE_DRAFTS)
    return head, loop


def reference_drafts(model, head, text, count):
    """The head's greedy chain after a text, recomputed in full for each draft."""
    ids = torch.tensor(text, device=DEVICE)
    hidden = [states[0] for states in model(ids[None, :-1], output_hidden_states=True).hidden_states]
    states = head.features(twins, [hidden[tap] for tap in head.taps]) if head.taps else hidden[-1]
    for _ in range(count):
        qkv, stream = head.enter(twins, ids[1:], states)
        q, k, v = qkv.transpose(0, 1)[None].split([4, 2, 2], 1)
        cos, sin = model.model.rotary_emb(q, torch.arange(len(states), device=DEVICE)[None])
        q, k = (x * cos + torch.cat([-x[..., 8:], x[..., :8]], -1) * sin for x in (q, k))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)[0].transpose(0, 1)
        stream = stream + mixed.flatten(1) @ head.layer.out.T
        normed = twins.rms_norm(stream, head.layer.mlp_norm, head.shape.eps)
        logits, state = head.leave(twins, stream + twins.gated_product(normed, head.layer.gate_up) @ head.layer.down.T)
        token = logits[-1:].argmax(1)
        ids = torch.cat([ids, token if head.target_ids is None else head.target_ids[token]])
        states = torch.cat([states, state[-1:]])
    return ids[len(text) :].tolist()


@pytest.mark.parametrize("version", [1, 3])
@pytest.mark.parametrize("limits", [{}, {"full_sizes": (9,), "max_rows": 3}, {"num_slots": 170}], ids=str)
def test_a_head_drafts_what_a_plain_reference_does(target, version, limits):
    model, plain, _ = target
    head, loop = with_head(plain, version)
    squeeze(loop, **limits)
    loop.scheduler.planner.forecast.reserve = lambda *_: True
    loop.scheduler.planner.drafts.choose = lambda matches, _: (np.arange(len(matches)) % 3 + 1, 3)
    buffers, launch, checked = loop.device.buffers, loop.device.drafter.launch, []

    def launch_and_check(drafting):
        launch(drafting)
        for row, table, _, _, count in drafting.rows[loop.counters.steps % 4 :: 4].tolist():
            if buffers.match_kinds[row] % (MAX_MATCH + 1) < MAX_MATCH:
                text = buffers.slot_tokens[buffers.table[table : table + buffers.states[row, 0] + 1]].tolist()
                checked.append(buffers.guesses[row, :count].tolist() == reference_drafts(model, head, text, count))

    loop.device.drafter.launch = launch_and_check
    assert generate(loop, PROMPTS, Sampling(16), n=2) == generate(plain, PROMPTS, Sampling(16), n=2)
    assert len(checked) > 30 and all(checked)


@pytest.mark.parametrize("drafter", ["lookup", 1, 3])
def test_drafts_change_no_output(target, drafter):
    _, plain, folder = target
    loop = start(folder, DEVICE, kv_tokens=4000) if drafter == "lookup" else with_head(plain, drafter)[1]
    squeeze(loop, costs=FREE_DRAFTS)
    kinds = [
        Sampling(40, temperature=0.5, top_k=10, logprobs=2),
        Sampling(40, stop_token_ids=frozenset({7, 8}), min_tokens=3),
        Sampling(40, temperature=0.3, presence_penalty=-1, repetition_penalty=1.1),
    ]
    sampling = [kinds[i % 3] for i in range(len(PROMPTS))]
    actual, expected = (results_of(each, PROMPTS, sampling, n=3) for each in (loop, plain))
    assert loop.counters.accepted_tokens > 20
    for key, result in expected.items():
        assert actual[key][:4] == result[:4]
        if result.logprobs:
            np.testing.assert_allclose(actual[key].logprobs.top_values, result.logprobs.top_values, atol=1e-4)


def test_lookup_draws_on_other_rows_finished_outputs_until_a_reset(target):
    loop = start(target[2], DEVICE, kv_tokens=4000)
    squeeze(loop, costs=FREE_DRAFTS)

    def steps_for_one_answer():
        before = loop.counters.steps
        generate(loop, PROMPTS[:1], Sampling(80, temperature=5))  # so hot that it never repeats itself
        return loop.counters.steps - before

    assert steps_for_one_answer() > 70
    assert steps_for_one_answer() < 25
    loop.reset()
    assert steps_for_one_answer() > 70


def test_drafts_grow_with_what_they_save_and_stop_where_they_do_not_pay():
    policy = DraftPolicy(replace(ROOMY, costs=Costs(step=250, read=0.002)))
    policy.observe(np.repeat([0, 8], 1000), np.zeros(2000, np.int64), np.r_[[0] * 1000, [1] * 700, [0] * 300])

    def drafts(match, rows, length):
        return policy.choose(np.full(rows, match), np.full(rows, length))[0][0]

    assert drafts(8, 2000, 100) == 0  # matrix products are the limit
    assert 0 < drafts(8, 2000, 2000) < drafts(8, 4, 100) == MAX_DRAFTS  # long contexts; the job's tail
    assert drafts(0, 4, 2000) == 0


def test_a_head_that_never_matches_is_only_tried_now_and_then():
    policy = DraftPolicy(replace(ROOMY, draft_item_tokens=16, costs=Costs(250, 0.002, 12, 0.05, 0.03)))
    matches, drafted = np.zeros(300, np.int64), []
    for _ in range(1000):
        drafts, _ = policy.choose(matches, np.full(300, 400))
        policy.observe(matches, drafts, np.zeros_like(drafts))
        drafted.append(drafts.mean())
    assert drafted[0] > 0 and 0 < np.mean(drafted[100:]) < 0.01
