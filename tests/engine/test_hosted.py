"""Families that run through transformers' own code give its tokens, in float32."""

import json
import os

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from batchgen.engine.kernels import twins
from batchgen.engine.request import EngineError, EngineOptions, Sampling
from batchgen.engine.start import load_weights, start_engine
from tests.engine.drive import generate, nested_prompts, results_of
from tests.engine.hosted_families import FAMILIES, LONGROPE, save_text
from tests.engine.tiny import check_under_pressure, greedy, start

PROMPT = list(range(5, 35))


@pytest.fixture(autouse=True)
def never_fused(monkeypatch):
    monkeypatch.setattr("batchgen.engine.start.beyond_fused", lambda _: "this test")


def tokens(loop, prompt=PROMPT, count=6):
    return generate(loop, [prompt], Sampling(count))[0, 0]


def edit_weights(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    os.remove(folder / "model.safetensors")
    save_file(tensors, folder / "model.safetensors")


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))


def check_logprobs(loop, model, prompt=PROMPT, tolerance=1e-3):
    """Greedy tokens would not show a scale or a cap on the logits."""
    found = results_of(loop, [prompt], Sampling(1, logprobs=5))[0, 0].logprobs
    expected = model(input_ids=torch.tensor([prompt])).logits[0, -1].detach().log_softmax(0)
    assert found.top_values[0] == pytest.approx(expected[found.top_ids[0]].numpy(), abs=tolerance)


@pytest.mark.parametrize("name", FAMILIES)
def test_greedy_output_on_tiny_models(tmp_path, name):
    model = FAMILIES[name](tmp_path)
    prompts = nested_prompts(np.random.default_rng(0), 96)[1::3]
    loop = start(tmp_path, speculate=False, kv_tokens=4000)
    check_logprobs(loop, model)
    check_under_pressure(loop, prompts, [greedy(model, prompt, 12) for prompt in prompts], num_slots=140)


def test_the_probe_finds_what_each_layer_computes(tmp_path):
    FAMILIES["gemma4"](tmp_path)
    found = [(heads.dim, heads.window, heads.reads) for heads in start(tmp_path).device.model.heads]
    assert found == [(16, 20, None), (32, 0, None), (16, 20, 0), (32, 0, 1)]


@pytest.mark.parametrize(
    ("family", "overrides", "short"),
    [
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 64}, 64),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 8.0}, "max_position_embeddings": 64}, 64),
    ],
)
def test_rope_that_changes_with_length_follows_the_context_alone(tmp_path, family, overrides, short):
    model = save_text(family, tmp_path, **overrides)
    default = start(tmp_path)
    assert default.info.max_context == short
    check_logprobs(default, model)

    long = np.random.default_rng(0).integers(3, 96, 100).tolist()
    expected = model(torch.tensor([long])).logits[0].argmax(1).tolist()
    loop, lengths = start(tmp_path, max_context=100), range(1, 100, 7)
    assert [tokens(loop, long[:length], 1) for length in lengths] == [[expected[length - 1]] for length in lengths]


def test_llama_4_runs_where_its_chunks_and_its_temperature_have_no_effect(tmp_path):
    sizes = {"head_dim": 16, "intermediate_size_mlp": 32, "num_local_experts": 2, "no_rope_layers": [1, 0]}
    model = save_text("llama4_text", tmp_path, attention_chunk_size=48, floor_scale=40, **sizes)
    prompts = [[first, *PROMPT] for first in range(3, 7)]  # together, longer than both
    outputs = generate(start(tmp_path, max_context=39), prompts, Sampling(6))
    assert [outputs[row, 0] for row in range(4)] == [greedy(model, prompt, 6) for prompt in prompts]
    for context, cause in ((40, "temperature .* below 40"), (None, "chunks")):
        with pytest.raises(EngineError, match=cause):
            start(tmp_path, max_context=context)


def test_dbrx_takes_its_rope_base_from_where_it_is_published(tmp_path):
    FAMILIES["dbrx"](tmp_path)
    edit_config(tmp_path, lambda config: config["rope_parameters"].update(rope_theta=50.0))
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    edit_config(tmp_path, lambda config: config["attn_config"].update(config.pop("rope_parameters")))
    edit_config(tmp_path, lambda config: config["attn_config"].pop("rope_type"))
    check_logprobs(start(tmp_path), model)


def test_weights_are_replaced_in_place_or_not_at_all(tmp_path):
    old, new = FAMILIES["qwen2_moe"](tmp_path / "old"), FAMILIES["qwen2_moe"](tmp_path / "bad")
    for parameter in new.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    new.save_pretrained(tmp_path / "new", max_shard_size="100KB")
    new.save_pretrained(tmp_path / "bad")
    edit_weights(tmp_path / "bad", lambda tensors: tensors.pop("model.layers.1.mlp.experts.3.down_proj.weight"))
    loop = start(tmp_path / "old")
    address = loop.device.model.embedding.data_ptr()
    with pytest.raises(EngineError, match="down_proj"):
        load_weights(loop, str(tmp_path / "bad"))
    assert tokens(loop) == greedy(old, PROMPT, 6)
    load_weights(loop, str(tmp_path / "new"))
    assert tokens(loop) == greedy(new, PROMPT, 6) != greedy(old, PROMPT, 6)
    assert loop.device.model.embedding.data_ptr() == address


def test_a_checkpoint_without_its_head_embeds(tmp_path):
    body = FAMILIES["olmo2"](tmp_path / "whole").model
    body.save_pretrained(tmp_path / "body")
    loop = start(tmp_path / "body")
    assert not loop.device.limits.has_output_head
    expected = body(torch.tensor([PROMPT])).last_hidden_state[0].mean(0).detach().numpy()
    assert results_of(loop, [PROMPT], Sampling(1, pooling="mean"))[0, 0].embedding == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("name", "dtype"), [("gpt_oss", "bfloat16"), ("gemma4", "float16")])
def test_random_weights_run_in_half_precision(tmp_path, name, dtype):
    FAMILIES[name](tmp_path)
    os.remove(tmp_path / "model.safetensors")
    loop = start_engine(EngineOptions(str(tmp_path), device="cpu", dtype=dtype, random_weights=True))
    outputs = generate(loop, [[first, 4] for first in range(10)], Sampling(4))
    assert all(len(output) == 4 for output in outputs.values()) and len(set(map(tuple, outputs.values()))) > 1


@pytest.mark.parametrize("published", [False, True])
def test_fp8_equals_transformers_with_rounded_weights_and_activations(tmp_path, published):
    model = FAMILIES["mistral3"](tmp_path)
    kept = "down_proj" if published else "nothing"  # a checkpoint may leave some layers unquantised

    def quantize(tensors):
        for name in [name for name in tensors if "language" in name and "_proj" in name and kept not in name]:
            matrix = twins.quantize(tensors[name])
            tensors |= {name: matrix.values, f"{name}_scale": matrix.scales}
            tensors[name.replace("weight", "input_scale")] = torch.ones(1)

    if published:
        edit_weights(tmp_path, quantize)
        edit_config(tmp_path, lambda config: config.update(quantization_config={"quant_method": "fp8"}))
    for name, part in model.model.language_model.named_modules():
        if name.endswith("_proj") and kept not in name:
            part.weight.data = twins.dequantize(twins.quantize(part.weight.data))
            part.register_forward_pre_hook(lambda _, inputs: twins.dequantize(twins.quantize(inputs[0])))
    check_logprobs(start(tmp_path, quantize=None if published else "fp8"), model, PROMPT[:4])
