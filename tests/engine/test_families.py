"""In float32, each family of the fused decoder gives the tokens of transformers."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from batchgen.engine.diagnostics.logits import check_logits
from batchgen.engine.model.decoder import Decoder
from batchgen.engine.model.families import rope_settings, text_config
from batchgen.engine.model.shape import Shape
from batchgen.engine.request import EngineOptions, Sampling
from batchgen.engine.start import start_engine
from tests.engine.drive import generate, nested_prompts
from tests.engine.fused_families import FUSED, tiny
from tests.engine.hosted_families import FAMILIES
from tests.engine.tiny import check_under_pressure, greedy, squeeze, start

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
EVERY = FAMILIES | FUSED | {"phi3_long": FAMILIES["phi3"], "gpt2": tiny("gpt2")}
ON_GPU = [pytest.param(name, "cuda", marks=needs_gpu) for name in ("qwen3", "qwen3_moe", "gemma3", "qwen3_5_moe")]


@pytest.mark.parametrize(("name", "device"), [*((name, "cpu") for name in FUSED), *ON_GPU])
def test_greedy_output(tmp_path, name, device):
    model, prompts = FUSED[name](tmp_path), nested_prompts(np.random.default_rng(0), 96)
    loop = start(tmp_path, device, kv_tokens=4000)
    assert isinstance(loop.device.model, Decoder)
    check_under_pressure(loop, prompts, [greedy(model, prompt, 30) for prompt in prompts], num_slots=180)


@pytest.mark.parametrize("name", ["gemma2", "gemma3", "mistral3", "qwen3_5"])
def test_logits(tmp_path, name):
    """A tied model's greedy tokens mostly repeat its input, and no soft cap changes their order."""
    EVERY[name](tmp_path)
    options = EngineOptions(str(tmp_path), device="cpu", kv_tokens=4000)
    assert (
        check_logits(start_engine(options), options, nested_prompts(np.random.default_rng(0), 96))["engine_worst_error"]
        < 1e-4
    )


@needs_gpu
@pytest.mark.parametrize("name", EVERY)
def test_bfloat16_logits_on_the_gpu(tmp_path, name):
    """About as near to transformers in float32 as transformers in bfloat16 is."""
    EVERY[name](tmp_path)
    options = EngineOptions(str(tmp_path), device="cuda", dtype="bfloat16", kv_tokens=4000)
    figures = check_logits(loop := start_engine(options), options, nested_prompts(np.random.default_rng(0), 96))
    print(name, "graphs" * (loop.device.forward_graphs.padded(9) > 9), figures)
    assert figures["engine_mean_error"] < 1.5 * figures["transformers_mean_error"]


def test_stacked_experts_load(tmp_path):
    model = FUSED["qwen3_5_moe"](tmp_path / "apart")
    model.save_pretrained(tmp_path / "stacked", save_original_format=False)
    assert generate(start(tmp_path / "stacked", kv_tokens=99), [[5, 6]], Sampling(9))[0, 0] == greedy(model, [5, 6], 9)


def test_a_hybrid_computes_a_shared_prefix_once(tmp_path):
    model, rng = FUSED["qwen3_5"](tmp_path), np.random.default_rng(0)
    loop, instruction = start(tmp_path, kv_tokens=4000), rng.integers(3, 96, 150).tolist()
    documents = [[*instruction, 10 + first, *rng.integers(3, 96, 99).tolist()] for first in range(6)]
    prompts = [[*document, 10 + first, 5, 6] for document in documents for first in range(4)]
    squeeze(loop, num_snapshots=4)
    outputs = generate(loop, prompts, Sampling(3), n=2)
    assert outputs[23, 1] == greedy(model, prompts[23], 3)
    # Each sample repeats its prompt's own three tokens, and each branch the last token before it.
    assert loop.counters.computed_prompt_tokens == 150 + 6 * 101 - 1 + 48 * 4 - 6


def test_a_sparse_published_config_gets_the_defaults_of_transformers():
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    text |= {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 1024}
    published = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "text_config": text}
    full = AutoConfig.for_model(**json.loads(json.dumps(published))).to_dict()
    assert Shape.of(published) == Shape.of(full)
    for kind, expected in full["text_config"]["rope_parameters"].items():
        assert rope_settings(text_config(published), kind).items() >= expected.items()
