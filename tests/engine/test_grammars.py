"""Grammars on a random model with a real vocabulary, against decoding one masked token at a time."""

import json
import re
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from batchgen.engine.request import Finish, Grammar, Sampling
from tests.engine.drive import SMOL, generate, results_of
from tests.engine.test_speculation import with_head
from tests.engine.tiny import FREE_DRAFTS, save_tiny_model, squeeze, start

llguidance = pytest.importorskip("llguidance")
END, OPEN, CLOSE = 2, 5, 6
SCHEMA = {
    "type": "object",
    "properties": {
        "kind_of_request": {"enum": ["card_lost", "card_late"]},
        "note": {"type": "string", "maxLength": 12},
    },
    "required": ["kind_of_request", "note"],
    "additionalProperties": False,
}
JSON = Grammar(llguidance.LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_flexible": False}), (END,))
DIGITS = Grammar(llguidance.LLMatcher.grammar_from_regex(r"No\. [0-9]{3}"), (END,))
PROMPTS = [[100 + i, 200, 300 + i] for i in range(6)]


def under(grammar, max_tokens=60, **settings):
    return Sampling(max_tokens, grammar=grammar, stop_token_ids=frozenset({END}), **settings)


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("model"), AutoTokenizer.from_pretrained(SMOL)
    tokenizer.save_pretrained(folder)
    model = save_tiny_model(folder, vocab_size=len(tokenizer)).requires_grad_(False)
    loop = start(folder, "cuda" if torch.cuda.is_available() else "cpu", kv_tokens=2000)
    return model, tokenizer, loop, loop.device.limits, llguidance.LLTokenizer(str(folder / "tokenizer.json"), None, END)


def masked_greedy(model, vocabulary, prompt, grammar):
    matcher, output = llguidance.LLMatcher(vocabulary, grammar.source), []
    while END not in output:
        allowed = torch.tensor(np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0)
        output.append(
            int(model(torch.tensor([prompt + output])).logits[0, -1].masked_fill(~allowed, -torch.inf).argmax())
        )
        matcher.consume_token(output[-1])
    return output


def test_output_equals_masked_decoding_in_fewer_steps_and_survives_preemption(loaded):
    model, tokenizer, loop, limits, vocabulary = loaded
    squeeze(loop, **vars(limits))
    expected = {(i, 0): masked_greedy(model, vocabulary, prompt, JSON) for i, prompt in enumerate(PROMPTS)}
    assert generate(loop, PROMPTS, under(JSON)) == expected
    assert loop.counters.steps < max(map(len, expected.values())) - 5
    for tokens in expected.values():
        jsonschema.validate(json.loads(tokenizer.decode(tokens[:-1])), SCHEMA)

    squeeze(loop, num_slots=70, full_sizes=(8,), max_rows=7, costs=FREE_DRAFTS)
    loop.scheduler.planner.forecast.reserve = lambda *_: True
    outputs = generate(loop, [*PROMPTS, [7, 7, 7]], [under(JSON, logprobs=1)] * 6 + [Sampling(30)])
    assert len(outputs.pop((6, 0))) == 30 and outputs == expected and loop.counters.preemptions > 0


def test_rows_share_a_mask_only_while_their_grammar_and_output_agree(loaded, monkeypatch):
    _, _, loop, limits, _ = loaded
    letters = Grammar(llguidance.LLMatcher.grammar_from_regex(r"No\. (a[0-3]|b[4-7]|7[ab])-(x|yy)"), (END,))
    prompts, sampling = PROMPTS * 4, [under(grammar, temperature=3) for grammar in (letters, DIGITS, letters)] * 8
    fill, counts = loop.grammars.masks, []
    monkeypatch.setattr(loop.grammars, "masks", lambda matchers: counts.append(len(matchers)) or fill(matchers))
    squeeze(loop, **vars(limits) | {"max_rows": 1})
    alone, masks_alone = generate(loop, prompts, sampling), sum(counts)
    for step_size in (12, 512):  # rows at different places in their outputs, then abreast
        counts.clear()
        squeeze(loop, max_rows=30, full_sizes=(step_size,))
        assert generate(loop, prompts, sampling) == alone
    assert sum(counts) < 0.7 * masks_alone


def test_a_matcher_that_fails_fails_all_the_rows_that_share_its_mask(loaded, monkeypatch):
    _, _, loop, limits, _ = loaded
    squeeze(loop, **vars(limits))
    fill = loop.grammars.masks
    monkeypatch.setattr(loop.grammars, "masks", lambda matchers: fill([m for m in matchers if not m.consume_token(9)]))
    outputs = generate(loop, PROMPTS, under(Grammar("start: /a*/", (END,))))
    assert all("could not be followed" in output for output in outputs.values())


def test_a_draft_head_changes_neither_constrained_rows_nor_those_beside_them(loaded):
    _, _, plain, limits, _ = loaded
    squeeze(plain, **vars(limits))
    prompts, sampling = [*PROMPTS, [7, 8, 9]], [under(JSON, temperature=0.7)] * 6 + [Sampling(30, temperature=0.7)]
    _, loop = with_head(plain, 1)
    assert generate(loop, prompts, sampling) == generate(plain, prompts, sampling)
    assert loop.counters.drafted_tokens > 0


def test_sampled_output_matches_and_the_token_limit_cuts_a_forced_run(loaded):
    _, tokenizer, loop, limits, _ = loaded
    squeeze(loop, **vars(limits))
    outputs = generate(loop, PROMPTS[:1], under(DIGITS, temperature=2, min_tokens=50), n=20)
    texts = {tokenizer.decode(tokens[:-1]) for tokens in outputs.values()}
    assert len(texts) > 10 and all(re.fullmatch(r"No\. [0-9]{3}", text) for text in texts)
    cut = results_of(loop, PROMPTS[:1], under(JSON, max_tokens=3))[0, 0]
    assert cut.finish == Finish.LENGTH and len(cut.tokens) == 3


@pytest.mark.parametrize("opened_by", ["prompt", "model", "nobody"])
def test_the_grammar_binds_only_after_the_thinking(loaded, opened_by):
    _, tokenizer, loop, limits, _ = loaded
    squeeze(loop, **vars(limits))
    grammar = replace(DIGITS, thinking=opened_by == "prompt", thinking_start=OPEN, thinking_end=CLOSE)
    # The presence penalty makes these come one after the other, each once.
    bias = {OPEN: 90 if opened_by == "model" else -90, 4000: 70, 5000: 50, CLOSE: 30}
    tokens = generate(loop, PROMPTS[:1], under(grammar, logit_bias=tuple(bias.items()), presence_penalty=100))[0, 0]
    thoughts = {"prompt": [4000, 5000, CLOSE], "model": [OPEN, 4000, 5000, CLOSE], "nobody": []}[opened_by]
    assert tokens[: len(thoughts)] == thoughts
    assert re.fullmatch(r"No\. [0-9]{3}", tokenizer.decode(tokens[len(thoughts) : -1]))


def test_a_grammar_that_fails_is_an_error_of_its_row_alone(loaded):
    _, _, loop, limits, _ = loaded
    squeeze(loop, **vars(limits))
    outputs = generate(loop, PROMPTS[:2], [under(Grammar("start: missing", (END,))), under(DIGITS)])
    assert "could not be followed" in outputs[0, 0] and outputs[1, 0][-1] == END
