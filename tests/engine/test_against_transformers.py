"""In float32, the engine's tokens are those of transformers, on the CPU and, where there is one, the GPU."""

import json
import os

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from scipy.stats import chisquare
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.generation import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from batchgen.engine.request import EngineError, EngineOptions, Sampling
from batchgen.engine.start import start_engine
from tests.engine.drive import SMOL, generate, nested_prompts
from tests.engine.tiny import FREE_DRAFTS, check_under_pressure, greedy, save_tiny_model, squeeze, start


@pytest.fixture(scope="module")
def smol_reference():
    tokenizer, model = AutoTokenizer.from_pretrained(SMOL), AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    note = "The ferry to the island leaves at nine, and the last one comes back at half past five in the evening."
    texts = [f"{note} Repeat that word for word.", f"{note} When does it leave?", "Count from one to ten."]
    chats = [[{"role": "user", "content": text}] for text in texts]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    return prompts, [greedy(model, prompt, 20) for prompt in prompts]


@pytest.mark.parametrize("speculate", [False, True])
def test_greedy_output_on_real_weights(smol_reference, speculate):
    check_under_pressure(start(SMOL, speculate=speculate, kv_tokens=1000), *smol_reference, num_slots=110)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return save_tiny_model(folder), start(folder, kv_tokens=20_000), folder


@pytest.mark.parametrize(
    "settings",
    [{}, {"top_k": 5}, {"top_p": 0.7}, {"min_p": 0.2}, {"top_k": 20, "top_p": 0.8, "min_p": 0.05}],
    ids=str,
)
def test_samples_fit_the_reference_distribution(tiny, settings):
    model, loop, _ = tiny
    prompt, count = [5, 9, 33], 3000
    scores = TemperatureLogitsWarper(1.3)(None, model(torch.tensor([prompt])).logits[:, -1].detach())
    for name, warper in (("top_k", TopKLogitsWarper), ("top_p", TopPLogitsWarper), ("min_p", MinPLogitsWarper)):
        scores = warper(settings[name])(None, scores) if name in settings else scores
    chances = scores[0].double().softmax(0).numpy()
    outputs = generate(loop, [prompt], Sampling(1, temperature=1.3, **settings), n=count)
    counts = np.bincount([tokens[0] for tokens in outputs.values()], minlength=len(chances))
    assert not counts[chances == 0].any()
    assert chisquare(counts[chances > 0], count * chances[chances > 0]).pvalue > 0.001


def test_a_seed_gives_the_same_samples_whatever_else_runs(tiny):
    _, loop, folder = tiny
    prompts, sampling = nested_prompts(np.random.default_rng(1), 96), Sampling(25, temperature=0.4, top_p=0.9)
    squeeze(loop, costs=FREE_DRAFTS)
    together = generate(loop, prompts, sampling, n=8)
    assert loop.counters.accepted_tokens > 0
    assert len({tuple(together[4, sample]) for sample in range(8)}) == 8
    loop = start(folder, speculate=False)
    alone = generate(loop, prompts[4:5], sampling, n=3, seeds=[4])
    assert [alone[0, sample] for sample in range(3)] == [together[4, sample] for sample in range(3)]
    assert generate(loop, prompts[4:5], sampling, seeds=[5])[0, 0] != alone[0, 0]


def test_a_stop_token_ends_the_output_even_within_an_accepted_draft(tiny):
    model, loop, _ = tiny
    squeeze(loop, costs=FREE_DRAFTS)
    prompt = [7, 8, 9]
    free = greedy(model, prompt, 60)
    for stop in set(free):
        output = generate(loop, [prompt], Sampling(60, stop_token_ids=frozenset({stop})))[0, 0]
        assert output == free[: free.index(stop) + 1]


def edit_weights(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    os.remove(folder / "model.safetensors")
    save_file(tensors, folder / "model.safetensors")


def test_logits_that_are_not_finite_fail_only_their_row(tmp_path):
    model = save_tiny_model(tmp_path)
    edit_weights(tmp_path, lambda tensors: tensors["model.embed_tokens.weight"][0].fill_(float("nan")))
    outputs = generate(start(tmp_path), [[5, 0], [5, 6]], Sampling(3))
    assert "NaN" in outputs[0, 0]
    assert outputs[1, 0] == greedy(model, [5, 6], 3)


def test_sharded_weights_load(tmp_path):
    model = save_tiny_model(tmp_path / "whole")
    model.save_pretrained(tmp_path / "sharded", max_shard_size="50KB")
    assert generate(start(tmp_path / "sharded"), [[5, 6]], Sampling(5))[0, 0] == greedy(model, [5, 6], 5)


@pytest.mark.parametrize(("family", "norm"), [("llama", "norm.weight"), ("olmo2", "model.norm.weight")])
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "lack 1 tensors, such as {}"),
        (lambda tensors: tensors.update(extra=torch.ones(1)), "holds the tensor extra"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(1)}), r"{} is \[1\]"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, family, norm, edit, message):
    save_tiny_model(tmp_path, family)
    edit_weights(tmp_path, edit)
    with pytest.raises(EngineError, match=message.format(norm)):
        start(tmp_path)


W4A16 = {"weights": {"type": "int", "num_bits": 4}}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"architectures": ["MambaForCausalLM"], "model_type": "mamba"}, "MambaForCausalLM"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}}, r"blocks of \[32, 32\]"),
        ({"quantization_config": {"quant_method": "compressed-tensors", "config_groups": {"all": W4A16}}}, "int4"),
    ],
)
def test_an_unsupported_model_is_refused_by_name_without_its_weights(tmp_path, change, named):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["Qwen2ForCausalLM"]} | change))
    with pytest.raises(EngineError, match=named):
        start(tmp_path)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_random_weights_run_in_half_precision(tmp_path, dtype):
    save_tiny_model(tmp_path)
    os.remove(tmp_path / "model.safetensors")
    loop = start_engine(EngineOptions(str(tmp_path), device="cpu", dtype=dtype, random_weights=True))
    outputs = generate(loop, [[first, 4] for first in range(10)], Sampling(4))
    assert loop.info.dtype == dtype
    assert all(len(tokens) == 4 for tokens in outputs.values()) and len(set(map(tuple, outputs.values()))) > 1
