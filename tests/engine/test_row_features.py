"""Penalties, log-probabilities, scores and embeddings against transformers, all in one batch, on each device."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from batchgen.engine.request import EngineError, Sampling
from batchgen.engine.start import load_weights
from tests.engine.drive import generate, nested_prompts, results_of
from tests.engine.tiny import FREE_DRAFTS, save_tiny_model, squeeze, start

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPTS = nested_prompts(np.random.default_rng(2), 600)


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model, loop = (
        save_tiny_model(folder, "qwen3", vocab_size=600).requires_grad_(False),
        start(folder, DEVICE, kv_tokens=9000),
    )
    return model, loop, replace(loop.device.limits, costs=FREE_DRAFTS)


@pytest.fixture(params=["roomy", "tiny steps", "preempting"])
def engine(loaded, request):
    model, loop, limits = loaded
    changes = {"tiny steps": {"full_sizes": (7,), "max_rows": 5}, "preempting": {"num_slots": 170}}
    squeeze(loop, **vars(limits) | changes.get(request.param, {}))
    loop.scheduler.planner.forecast.reserve = lambda *_: True
    return model, loop


def logits_after(model, tokens):
    return model(torch.tensor([tokens])).logits[0]


def reference(model, prompt, sampling):
    """Greedy decoding under OpenAI's formula, with biases and a least length."""
    output = []
    while len(output) < sampling.max_tokens and not sampling.stop_token_ids & set(output[-1:]):
        logits = logits_after(model, prompt + output)[-1]
        for token, count in Counter(output).items():
            logits[token] -= count * sampling.frequency_penalty + sampling.presence_penalty
        for token, bias in sampling.logit_bias:
            logits[token] += bias
        if len(output) < sampling.min_tokens:
            logits[list(sampling.stop_token_ids)] = -torch.inf
        output.append(int(logits.argmax()))
    return output


def test_penalties_biases_and_logprobs(engine):
    model, loop = engine
    kinds = [
        Sampling(30, logprobs=5),
        Sampling(30, frequency_penalty=0.3, logprobs=0),
        Sampling(30, presence_penalty=-1.5, frequency_penalty=-0.1),
        Sampling(30, repetition_penalty=1.4, logprobs=2),
        Sampling(30, repetition_penalty=0.5),
        Sampling(30, logit_bias=((9, 100), (4, 1.5)), stop_token_ids=frozenset({9}), min_tokens=11),
        Sampling(30),
    ]
    sampling = [kinds[i % len(kinds)] for i in range(len(PROMPTS))]
    results = results_of(loop, PROMPTS, sampling)
    assert loop.counters.accepted_tokens > 0
    for i, (prompt, settings) in enumerate(zip(PROMPTS, sampling, strict=True)):
        _, _, tokens, _, logprobs, _ = results[i, 0]
        if settings.repetition_penalty == 1:
            assert tokens == reference(model, prompt, settings)
        else:
            options = {"max_new_tokens": 30, "eos_token_id": None, "repetition_penalty": settings.repetition_penalty}
            assert prompt + tokens == model.generate(torch.tensor([prompt]), **options)[0].tolist()
        if settings.logprobs is None:
            assert logprobs is None
        else:
            expected = logits_after(model, prompt + tokens[:-1])[len(prompt) - 1 :].log_softmax(1)
            np.testing.assert_allclose(logprobs.chosen, expected[range(30), tokens], atol=1e-4)
            np.testing.assert_allclose(logprobs.top_values, expected.topk(settings.logprobs).values, atol=1e-4)
            assert logprobs.top_ids.tolist() == expected.topk(settings.logprobs).indices.tolist()


def test_scores_and_embeddings_beside_generation(engine):
    model, loop = engine
    forced = ((5,), tuple(range(100, 140)), (5, 6, 7))
    kinds = [
        Sampling(1, logprobs=1, forced=forced),
        Sampling(9),
        *(Sampling(1, pooling=p) for p in ("last", "mean", "weightedmean")),
    ]
    sampling = [kinds[i % len(kinds)] for i in range(len(PROMPTS))]
    results = results_of(loop, PROMPTS, sampling, n=[len(each.forced) or 1 for each in sampling])
    for (i, sample), result in results.items():
        prompt, settings = PROMPTS[i], sampling[i]
        if settings.forced:
            expected = logits_after(model, prompt + result.tokens[:-1])[len(prompt) - 1 :].log_softmax(1)
            assert result.tokens == list(forced[sample])
            np.testing.assert_allclose(result.logprobs.chosen, expected[range(len(expected)), result.tokens], atol=1e-4)
            assert result.logprobs.top_ids[:, 0].tolist() == expected.argmax(1).tolist()
        elif settings.pooling:
            states, place = model.model(torch.tensor([prompt])).last_hidden_state[0], np.arange(1, len(prompt) + 1)
            weights = {"last": place == len(prompt), "mean": None, "weightedmean": place}[settings.pooling]
            np.testing.assert_allclose(result.embedding, np.average(states, 0, weights), atol=1e-4)
        else:
            assert result.tokens == reference(model, prompt, settings)


def test_a_later_prompt_reuses_a_cached_output(loaded):
    model, loop, limits = loaded
    squeeze(loop, **vars(limits))
    text = PROMPTS[0] + generate(loop, PROMPTS[:1], Sampling(20, cache_output=True))[0, 0]
    before = loop.counters.computed_prompt_tokens
    assert generate(loop, [[*text, 8, 9]], Sampling(5))[0, 0] == reference(model, [*text, 8, 9], Sampling(5))
    assert loop.counters.computed_prompt_tokens - before == 3  # the last output was never computed


def test_new_weights_replace_the_old_and_their_cache_unless_they_do_not_fit(tmp_path):
    save_tiny_model(tmp_path / "old")
    save_tiny_model(tmp_path / "wider", intermediate_size=128)
    new, loop = save_tiny_model(tmp_path / "new").requires_grad_(False), start(tmp_path / "old")
    new.model.layers[0].mlp.down_proj.weight.neg_()
    new.save_pretrained(tmp_path / "new")
    prompt, sampling = list(range(3, 50)), Sampling(6)
    before = generate(loop, [prompt], sampling)
    with pytest.raises(EngineError, match=r"config\.json implies"):
        load_weights(loop, str(tmp_path / "wider"))
    assert generate(loop, [prompt], sampling) == before
    load_weights(loop, str(tmp_path / "new"))
    assert before[0, 0] != generate(loop, [prompt], sampling)[0, 0] == reference(new, prompt, sampling)


def test_a_model_saved_without_its_head_only_embeds(tmp_path):
    body = save_tiny_model(tmp_path / "whole").model.requires_grad_(False)
    body.save_pretrained(tmp_path / "body")
    results = results_of(start(tmp_path / "body"), [[5, 6]] * 2, [Sampling(1, pooling="last"), Sampling(1)])
    np.testing.assert_allclose(results[0, 0].embedding, body(torch.tensor([[5, 6]]))[0][0, -1], atol=1e-4)
    assert "no output head" in results[1, 0].error
