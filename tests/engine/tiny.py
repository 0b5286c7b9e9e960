"""Tiny random models of each family, made by transformers, and engines to run them."""

from dataclasses import replace

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from batchgen.engine.diagnostics.logits import plain_kernels
from batchgen.engine.request import EngineOptions, Sampling
from batchgen.engine.start import start_engine
from batchgen.engine.step import Costs
from tests.engine.drive import generate

FREE_DRAFTS = Costs(step=1e6)  # so that a test drafts whatever this machine's timings say
SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def save_tiny_model(folder, family="llama", **overrides):
    return save_model(folder, AutoConfig.for_model(family, **SIZES | overrides))


@plain_kernels()
def save_model(folder, config, kind=AutoModelForCausalLM):
    torch.manual_seed(0)
    model = kind.from_config(config, attn_implementation="eager").eval()  # SDPA leaves out soft caps
    # Biases start at zero and norms at one, which would hide their being misplaced.
    for name, parameter in model.named_parameters():
        parameter.data.normal_(float("norm" in name), 0.15)
    model.save_pretrained(folder)
    return model


def start(model, device="cpu", **options):
    return start_engine(EngineOptions(str(model), device=device, dtype="float32", **options))


def squeeze(loop, **limits):
    loop.device.limits = replace(loop.device.limits, **limits)
    loop.reset()


def greedy(model, prompt, count):
    ids = torch.tensor([prompt])
    output = model.generate(ids, attention_mask=ids >= 0, max_new_tokens=count, do_sample=False, eos_token_id=None)
    return output[0, len(prompt) :].tolist()


def check_under_pressure(loop, prompts, expected, num_slots):
    """The same tokens however the job is cut up."""
    squeeze(loop, costs=FREE_DRAFTS)
    roomy, sampling = loop.device.limits, Sampling(len(expected[0]))
    expected = {(i, sample): output for i, output in enumerate(expected) for sample in range(2)}
    assert generate(loop, prompts, sampling, n=2) == expected
    assert loop.counters.computed_prompt_tokens < loop.counters.prompt_tokens
    assert (loop.counters.accepted_tokens > 0) == roomy.speculate
    squeeze(loop, full_sizes=(7,), max_rows=5)
    assert generate(loop, prompts, sampling, n=2) == expected
    squeeze(loop, full_sizes=roomy.full_sizes, max_rows=roomy.max_rows, num_slots=num_slots)
    loop.scheduler.planner.forecast.reserve = lambda *_: True
    assert generate(loop, prompts, sampling, n=2) == expected
    assert loop.counters.preemptions > 0
