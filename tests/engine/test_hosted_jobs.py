"""Whole jobs on families that run through transformers' own code."""

import json
import os

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, OPTConfig

from batchgen.engine.request import EngineError, EngineOptions, Sampling
from batchgen.engine.training import train
from batchgen.engine.training.target import Target
from tests.engine.drive import generate
from tests.engine.hosted_families import FAMILIES, save_text
from tests.engine.tiny import FREE_DRAFTS, check_under_pressure, greedy, squeeze, start

GPT2 = os.environ.get("GPT2", "openai-community/gpt2")  # a machine without a network can name a folder
NOTE = "The ferry to the island leaves at nine, and the last one comes back at half past five."
TEXTS = [f"{NOTE} The ferry to the island", f"{NOTE} If you miss it,", "One, two, three, four,"]
CPU = "--device", "cpu"


@pytest.fixture(scope="module")
def gpt2_reference():
    tokenizer, model = AutoTokenizer.from_pretrained(GPT2), AutoModelForCausalLM.from_pretrained(GPT2)
    prompts = tokenizer(TEXTS)["input_ids"]
    return tokenizer, prompts, [greedy(model, prompt, 10) for prompt in prompts]


def test_greedy_output_on_real_weights(gpt2_reference):
    check_under_pressure(start(GPT2, kv_tokens=1000), *gpt2_reference[1:], num_slots=48)


def test_text_in_text_out_equals_transformers(run_job, write_input, gpt2_reference):
    tokenizer, _, expected = gpt2_reference
    options = *CPU, "--raw", "--max-tokens", 10, "--kv-tokens", 1000, "--speculate", "off"
    outcome = run_job(write_input("in.jsonl", [{"prompt": text} for text in TEXTS]), *options, model=GPT2, engine=None)
    assert outcome.column("output") == tokenizer.batch_decode(expected)
    assert "a context of 1,024 tokens" in outcome.text


def test_a_context_that_changes_rope_is_part_of_the_manifest(run_job, write_input, tmp_path):
    FAMILIES["phi3"](tmp_path / "model")
    rows = write_input("in.jsonl", [{"prompt_token_ids": [5, 6]}]), "--max-tokens", 2
    assert "a context of 256 tokens" in run_job(*rows, model="model").text
    assert run_job(*rows, "--max-context", 200, model="model").code == 0
    outcome = run_job(*rows, "--max-context", 300, model="model")
    assert outcome.code and "max-context (the RoPE length) was not set and is now 300" in outcome.text


@pytest.mark.parametrize("name", ["gemma4", "gemma3", "dbrx"])
def test_a_head_trains_and_drafts(command_line, run_job, write_input, tmp_path, monkeypatch, name):
    model = FAMILIES[name](tmp_path / "model")
    prompts = np.random.default_rng(0).integers(3, 96, (40, 5)).tolist()
    records = [{"prompt_token_ids": prompt} for prompt in prompts]
    monkeypatch.setenv("STANDIN_SCRIPT", str(write_input("outputs.json", json.dumps(prompts).encode())))
    assert run_job(write_input("in.jsonl", records), model="model").code == 0
    monkeypatch.setattr(train, "_clock", lambda _: np.linspace(0, 1, 10))
    outcome = command_line("train-draft", "out", "-o", "draft", "--model", "model", *CPU)
    assert outcome.code == 0, outcome.text

    loop = start("model", draft="draft", kv_tokens=1000)
    squeeze(loop, costs=FREE_DRAFTS)
    outputs = generate(loop, prompts[:3], Sampling(8))
    assert [outputs[row, 0] for row in range(3)] == [greedy(model, prompt, 8) for prompt in prompts[:3]]
    assert loop.counters.drafted_tokens > 0


def test_training_measures_the_last_norm_and_the_scale_of_the_logits(tmp_path):
    cohere, gemma = save_text("cohere", tmp_path / "cohere", logit_scale=0.125), FAMILIES["gemma2"](tmp_path / "gemma")
    for name, scale, norm in (("cohere", 0.125, cohere.model.norm.weight), ("gemma", 1, 1 + gemma.model.norm.weight)):
        target = Target(EngineOptions(str(tmp_path / name)), torch.device("cpu"))
        assert target.logit_scale == pytest.approx(scale, rel=0.02)
        assert torch.allclose(target.norm.float(), norm, rtol=0.02)


def test_training_refuses_an_embedding_that_is_narrower_than_the_layers(tmp_path):
    sizes = {"hidden_size": 32, "word_embed_proj_dim": 16, "ffn_dim": 32, "num_attention_heads": 2}
    AutoModelForCausalLM.from_config(OPTConfig(vocab_size=96, num_hidden_layers=2, **sizes)).save_pretrained(tmp_path)
    with pytest.raises(EngineError, match="not as wide as its layers"):
        Target(EngineOptions(str(tmp_path)), torch.device("cpu"))
