"""FP8 checkpoints, `quantize` and `kv_dtype`, against transformers with the same rounding."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config

from batchgen.engine.diagnostics.logits import check_logits
from batchgen.engine.kernels import twins
from batchgen.engine.kernels.arguments import FP8, Quantized
from batchgen.engine.model import fp8
from batchgen.engine.model.checkpoint import read_checkpoint
from batchgen.engine.model.group import Group
from batchgen.engine.model.shape import Shape
from batchgen.engine.model.weights import Weights
from batchgen.engine.request import EngineError, EngineOptions, Sampling
from batchgen.engine.start import start_engine
from tests.engine.drive import generate, nested_prompts, results_of
from tests.engine.fused_families import FUSED
from tests.engine.hosted_families import FAMILIES
from tests.engine.reloading import assert_as_transformers
from tests.engine.tiny import save_tiny_model, start

PROMPTS = nested_prompts(np.random.default_rng(0), 96)
LARGE = ("proj.weight", "in_proj_qkv.weight", "in_proj_z.weight")
BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
SCHEME = {"type": "float", "num_bits": 8}
COMPRESSED = {
    "quant_method": "compressed-tensors",
    "config_groups": {"group_0": {"weights": SCHEME, "input_activations": SCHEME}},
}
WIDE = {"hidden_size": 256, "intermediate_size": 400, "head_dim": 64}
WHOLE_BLOCKS = WIDE | {"intermediate_size": 384, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 128}
WHOLE_BLOCKS |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "num_experts": 4}


def rounded(x):
    scales = x.abs().amax(-1, keepdim=True) / 448
    return (x / scales).to(FP8).float() * scales


def save_quantized(folder, strategy, skipped=()):
    """Rewrites a saved model as its publishers would. Returns what each matrix then stands for."""
    tensors, meant = load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith(LARGE) and not any(x in name for x in (*skipped, "visual"))]:
        weight = tensors[name]
        if strategy == "block":
            scales = F.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0] / 448
            scales *= 1 + torch.rand_like(scales)  # so that no two blocks' are alike
            full = torch.kron(scales, torch.ones(128, 128))[: len(weight), : weight.shape[1]]
            tensors[f"{name}_scale_inv"] = scales
        else:
            full = (weight.abs().amax(1, keepdim=True) if strategy == "channel" else weight.abs().max()[None]) / 448
            tensors |= {f"{name}_scale": full, name.replace("weight", "input_scale"): torch.ones(1)}
        tensors[name] = (weight / full).to(FP8)
        meant[name] = tensors[name].float() * full
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = BLOCKS if strategy == "block" else COMPRESSED
    (folder / "config.json").write_text(json.dumps(config))
    return meant


def assert_same_logprobs(loop, model, quantized):
    """One rounding that falls the other way moves a whole row, so most rows must agree closely, not all."""
    for name in quantized:
        model.get_submodule(name.removesuffix(".weight")).register_forward_pre_hook(lambda _, x: rounded(x[0]))
    prompts = [[first, 7, 8] for first in range(40)]
    results, expected = results_of(loop, prompts, Sampling(1, logprobs=0)), model(torch.tensor(prompts)).logits[:, -1]
    errors = [
        abs(r.logprobs.chosen[0] - expected[i].log_softmax(0)[r.tokens[0]].item()) for (i, _), r in results.items()
    ]
    assert np.quantile(errors, 0.75) < 1e-3


@pytest.mark.parametrize("strategy", ["block", "channel", "tensor"])
def test_a_published_checkpoint(tmp_path, strategy):
    model = save_tiny_model(tmp_path, "qwen3", **WIDE)
    meant = save_quantized(tmp_path, strategy, skipped=["layers.1.mlp"])
    model.load_state_dict(meant, strict=False)
    loop = start(tmp_path, kv_tokens=999)
    assert [isinstance(layer.down, Quantized) for layer in loop.device.model.weights.layers] == [True, False]
    assert_same_logprobs(loop, model, meant)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_moe", "qwen3_5_moe", "olmo2"])
def test_blocks_mean_what_they_do_to_transformers(tmp_path, monkeypatch, name):
    """Neither side rounds its activations."""
    monkeypatch.setattr("transformers.quantizers.quantizer_finegrained_fp8.is_accelerate_available", lambda: True)
    monkeypatch.setattr(twins.layer, "quantize", lambda x: Quantized(x, torch.ones(len(x), 1)))
    (FAMILIES | FUSED)[name](tmp_path, **WHOLE_BLOCKS)
    save_quantized(tmp_path, "block")
    loop, plain = start(tmp_path, kv_tokens=99), FineGrainedFP8Config(dequantize=True)
    assert_as_transformers(loop, tmp_path, quantization_config=plain)


@pytest.mark.parametrize("name", ["qwen2", "gemma3_text", "qwen3_5_text"])
def test_quantizing_at_the_start(tmp_path, name):
    model = FUSED[name](tmp_path)
    meant = {name: rounded(weight.data) for name, weight in model.named_parameters() if name.endswith(LARGE)}
    model.load_state_dict(meant, strict=False)
    assert_same_logprobs(start(tmp_path, quantize="fp8", kv_tokens=999), model, meant)


@pytest.mark.parametrize(("name", "option"), [("qwen3_moe", "quantize"), ("gemma3", "kv_dtype")])
def test_logits_stay_near(tmp_path, name, option):
    FUSED[name](tmp_path)
    options = EngineOptions(str(tmp_path), device="cpu", kv_tokens=999, **{option: "fp8"})
    assert 1e-3 < check_logits(start_engine(options), options, PROMPTS[-4:])["engine_mean_error"] < 0.3


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("name", "strategy"), [("qwen3", "block"), ("qwen3", "channel"), ("qwen3_moe", "block")])
def test_the_gpu_rounds_about_as_the_cpu_does(tmp_path, name, strategy):
    FUSED[name](tmp_path, **WIDE)
    save_quantized(tmp_path, strategy)
    prompts, sampling = [[first, 7, 8] * 9 for first in range(90)], Sampling(1, forced=((5, 6, 7),), logprobs=0)
    scores = []
    for device, kv_dtype in (("cuda", "fp8"), ("cpu", "fp8"), ("cpu", None)):
        loop = start_engine(EngineOptions(str(tmp_path), device=device, kv_dtype=kv_dtype, kv_tokens=4000))
        results = results_of(loop, prompts, sampling)
        scores.append(np.array([results[key].logprobs.chosen for key in sorted(results)]))
    assert np.abs(scores[0] - scores[1]).mean() < 1.5 * np.abs(scores[2] - scores[1]).mean()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_long_prompts_in_an_fp8_cache_score_about_as_on_the_cpu(tmp_path):
    FUSED["qwen3"](tmp_path, **WIDE | {"head_dim": 128, "max_position_embeddings": 2048})
    tokens = np.random.default_rng(0).integers(5, 90, 3000).tolist()
    # A prefix that is copied, a prompt that is, and enough short items for single warps to take some.
    prompts = [tokens[:700] + tokens[first : first + first % 17] for first in range(1000, 1400)] + [tokens[2000:]]
    sampling, scores = Sampling(1, forced=((5, 6, 7),), logprobs=0), []
    for device, kv_dtype in (("cuda", "fp8"), ("cpu", "fp8"), ("cpu", None)):
        loop = start_engine(EngineOptions(str(tmp_path), device=device, kv_dtype=kv_dtype, kv_tokens=20_000))
        results = results_of(loop, prompts, sampling)
        scores.append(np.array([results[key].logprobs.chosen for key in sorted(results)]))
    assert np.abs(scores[0] - scores[1]).mean() < 1.5 * np.abs(scores[2] - scores[1]).mean()


def test_a_row_with_huge_activations_does_not_affect_another(tmp_path):
    model = save_tiny_model(tmp_path)
    model.model.embed_tokens.weight.data[9] *= 1e4
    model.save_pretrained(tmp_path)
    loop = start(tmp_path, quantize="fp8", kv_dtype="fp8", kv_tokens=999)
    together = generate(loop, [[5, 6], [9, 9]], Sampling(20))
    loop.reset()
    assert generate(loop, [[5, 6]], Sampling(20))[0, 0] == together[0, 0]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_moe"])
def test_each_rank_takes_its_part_of_the_blocks(tmp_path, name):
    larger = {"intermediate_size": 512, "shared_expert_intermediate_size": 256}
    FUSED[name](tmp_path, **WHOLE_BLOCKS | larger)
    files, shape = [tmp_path / "model.safetensors"], Shape.of(json.loads((tmp_path / "config.json").read_text()))
    meant = save_quantized(tmp_path, "block")
    plain = {key: x for key, x in load_file(files[0]).items() if "scale_inv" not in key} | meant
    save_file(plain, tmp_path / "plain")
    held = []
    for checkpoint in (read_checkpoint(files, shape), read_checkpoint([tmp_path / "plain"], shape)):
        weights = Weights(shape, torch.empty(0), Group(1, 2), checkpoint=checkpoint)
        weights.load(checkpoint)
        held.append({key: fp8.plain(x, torch.device("cpu")) for key, x in weights._targets().items()})
    torch.testing.assert_close(*held)


def test_ranks_do_not_cut_through_a_block(tmp_path):
    save_tiny_model(tmp_path, hidden_size=192, intermediate_size=384, head_dim=64)
    save_quantized(tmp_path, "block")
    with pytest.raises(EngineError, match="would cut through the FP8 blocks"):
        start_engine(EngineOptions(str(tmp_path), device="cpu"), Group(0, 2))


def test_a_product_that_is_only_partly_quantised_is_refused(tmp_path):
    save_tiny_model(tmp_path)
    save_quantized(tmp_path, "channel", skipped=["k_proj"])
    with pytest.raises(EngineError, match=r"k_proj\.weight is not quantised as"):
        start(tmp_path)
