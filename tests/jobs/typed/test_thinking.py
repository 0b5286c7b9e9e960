"""Thoughts, and tool calls."""

import json
from datetime import datetime

import numpy as np
import pytest
from numpy.testing import assert_allclose

from batchgen.pipeline.errors import RowError
from batchgen.pipeline.model.chat import ChatTemplate
from batchgen.pipeline.model.tokenizer import load_tokenizer
from tests.jobs.typed.reference import ids_of

END = "<|im_end|>"
TOOLS = [{"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}]
ASK = [{"role": "user", "content": "Find it."}]


def parts(outcome):
    return [(row["reasoning"], row["output"], row["finish_reason"]) for row in outcome.rows]


def test_thoughts_are_apart_and_a_stop_string_applies_after_them(scripted):
    rest = f"\nOne.\nTwo, three, four, five.\n</think>\n\nYes, it is.\nAnd then it goes on and on.{END}"
    expected = ("One.\nTwo, three, four, five.", "Yes, it is.", "stop")
    texts = [f"<think>{rest}", f"No </think> here\nat all{END}", "<think>\nStill at it"]
    assert parts(scripted([{"prompt": "Is <think> it?"}] * 3, texts, "--stop", "\n")) == [
        expected,
        (None, "No </think> here", "stop"),
        ("Still at it", "", "length"),
    ]
    assert parts(scripted([{"prompt": "Is it?"}], [rest], "--stop", "\n", "--thinking", "on")) == [expected]


def test_the_switch_reaches_the_template_and_labels_turn_it_off(rows_of, thinker):
    records = [{"prompt": "Is it?"}, {"prompt": "Is it?", "settings": {"choices": ["a", "b"]}}]
    default, on, off = (thinker.chat("Is it?", **how) for how in ({}, *({"enable_thinking": x} for x in (True, False))))
    for thinking, expected in ((None, [default, off]), ("on", [on, on]), ("off", [off, off])):
        assert list(map(ids_of, rows_of(thinker.folder, records, thinking=thinking))) == expected


def test_a_schema_and_labels_come_after_the_thinking(real, thinker):
    close, labels = thinker.ids("</think>")[0], ["yes", "no way"]
    settings = [
        {"json_schema": {"enum": ["left", "right"]}, "min_tokens": 3},
        {"choices": labels, "n": 2, "logprobs": 1},
        {"choices": labels, "max_tokens": 2, "logit_bias": None, "seed": 1},
        {"regex": "a", "logit_bias": {"2": 100}},
    ]
    records = [{"prompt": "Which way?", "settings": each} for each in settings]
    options = "--thinking", "on", "--token-ids", "--temperature", 3, "--max-tokens", 400
    free, *chosen, cut, silent = real("run", thinker.folder, records, *options).rows
    assert json.loads(free["output"]) in ("left", "right") and free["reasoning"]
    assert chosen[0]["reasoning"] != chosen[1]["reasoning"]
    for row in chosen:
        thoughts = row["output_token_ids"][: row["output_token_ids"].index(close) + 1]
        prompt = thinker.chat("Which way?", enable_thinking=True) + thoughts + thinker.ids("\n\n")
        whole = np.exp([thinker.chosen(prompt, thinker.ids(label)).sum(dtype=float) for label in labels])
        assert_allclose([share for _, share in row["choice_probs"]], whole / whole.sum(), rtol=1e-3)
        assert row["output_token_ids"] == thoughts + thinker.ids(row["output"])
        assert len(row["logprobs"]) == row["output_tokens"]
    assert (cut["finish_reason"], cut["output"], cut["choice_probs"]) == ("length", "", None)
    assert "inside its thinking" in silent["error"]


def test_tool_calls_in_both_forms(scripted):
    arguments = {"text": "a } or </tool_call>; é"}
    hermes = f"<tool_call>\n{json.dumps({'name': 'find', 'arguments': arguments})}\n</tool_call>"
    llama = json.dumps({"name": "find", "parameters": arguments})
    plain = '{"name": "find", "parameters": {}}'  # no call, in a row without tools
    broken = '<tool_call>{"name": "find", "argu'
    texts = [f"<think>{hermes}</think>\nLooking.\n{hermes}\n{hermes}", f"<|python_tag|>{llama}; {llama}", broken, "{}"]
    records = [{"messages": ASK, "tools": TOOLS}] * 4 + [{"messages": ASK}]
    outcome = scripted(records, [text + END for text in [*texts, plain]])
    calls = [{"name": "find", "arguments": json.dumps(arguments, ensure_ascii=False)}] * 2
    assert outcome.column("tool_calls") == [calls, calls, None, None, None]
    assert outcome.column("output") == ["Looking.", "", broken, "{}", plain]


def test_tools_and_earlier_calls_reach_the_template(rows_of, thinker, chat_model):
    def chat(arguments):
        call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"arguments": arguments}}]}
        return [*ASK, call, {"role": "tool", "content": "Here."}]

    records = [{"messages": chat('{"x": 1}'), "tools": TOOLS}]
    assert ids_of(rows_of(thinker.folder, records)[0]) == thinker.chat(chat({"x": 1}), tools=TOOLS)
    assert "no place for `tools`" in rows_of(chat_model, records)[0].error


def test_a_prompt_takes_tools_that_are_definitions(rows_of, thinker):
    records = [{"prompt": ASK[0]["content"], "tools": tools} for tools in (TOOLS, json.dumps(TOOLS), ["saw"], None)]
    expected = [thinker.chat(ASK, tools=TOOLS)] * 2 + [thinker.chat(ASK)] * 2
    assert list(map(ids_of, rows_of(thinker.folder, records))) == expected


def test_no_message_is_left_out_in_silence(chat_model):
    tokenizer = load_tokenizer(chat_model)
    tokenizer.chat_template = "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content }}{% endfor %}"
    template = ChatTemplate(tokenizer, datetime.now())
    assert template.render([*ASK, {"role": "assistant", "content": " No.", "tool_calls": []}]) == "Find it. No."
    for message, cause in [
        ({"role": "human", "content": "Hi"}, "role is 'human'"),
        ({"role": "system", "content": "Hi"}, "role is 'system'"),
        ({"role": "assistant", "tool_calls": [{"function": {"name": "find"}}]}, "no place for `tool_calls`"),
    ]:
        with pytest.raises(RowError, match=cause):
            template.render([message, *ASK])
