"""Checkpoints and configs with the quirks of published ones, against what transformers loads from the same folder."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from batchgen.engine.kernels import twins
from batchgen.engine.model.quantization import check_quantization
from batchgen.engine.request import EngineError, EngineOptions
from batchgen.engine.start import load_weights, start_engine
from tests.engine.fused_families import FUSED, LLAMA3
from tests.engine.hosted_families import FAMILIES, GEMMA4, LONGROPE, WINDOW, save_text
from tests.engine.reloading import assert_as_transformers
from tests.engine.tiny import start

EVERY = FAMILIES | FUSED


def edit_config(folder, dropped=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in dropped} | changes))


def edit_weights(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("name", ["llama", "mistral3"])
def test_a_head_of_its_own_counts_though_the_config_ties_it(tmp_path, name):
    EVERY[name](tmp_path)
    edit_config(tmp_path, tie_word_embeddings=True)
    assert_as_transformers(start(tmp_path, kv_tokens=99), tmp_path)


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_a_tied_matrix_may_be_stored_under_either_name_or_both(tmp_path, family):
    save_text(family, tmp_path, tie_word_embeddings=True)
    embedding, head = "model.embed_tokens.weight", "lm_head.weight"
    for edit in (lambda x: x.update({head: x[embedding].clone()}), lambda x: x.pop(embedding)):
        edit_weights(tmp_path, edit)
        loop = start(tmp_path, kv_tokens=99)
        assert loop.device.model.output is loop.device.model.embedding
        assert_as_transformers(loop, tmp_path)
    save_text(family, tmp_path / "apart", tie_word_embeddings=False)
    with pytest.raises(EngineError, match="differs from the embedding"):
        load_weights(loop, str(tmp_path / "apart"))
    assert_as_transformers(loop, tmp_path)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("phi3", {"rope_scaling": {"type": "yarn"} | {x: LONGROPE[x] for x in ("short_factor", "long_factor")}}),
        ("llama", {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 256}}),
        ("llama", {"sliding_window": 9, "sliding_window_pattern": 2, "rope_local_base_freq": 10}),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0}, "rope_theta": 1e6, "sliding_window": 9}),
        ("mistral", WINDOW | {"head_dim": 16}),  # as Ministral 8B is published
    ],
)
def test_a_config_in_an_older_style(tmp_path, family, changes):
    save_text(family, tmp_path)
    edit_config(tmp_path, ["rope_parameters"], original_max_position_embeddings=64, **changes)
    assert_as_transformers(start(tmp_path, kv_tokens=99), tmp_path)


def test_mistral_small_has_a_head_that_its_config_does_not_mention(tmp_path):
    FUSED["mistral_small"](tmp_path)
    edit_weights(tmp_path, lambda x: x.update({"language_model.lm_head.weight": torch.randn(96, 64) / 4}))
    edit_config(tmp_path, ["tie_word_embeddings"])
    assert_as_transformers(start(tmp_path, kv_tokens=99), tmp_path)


def test_gemma_3n_runs_without_its_towers(tmp_path):
    sizes = {key: value for key, value in GEMMA4.items() if key not in ("global_head_dim", "tie_word_embeddings")}
    save_text("gemma3n_text", tmp_path / "text", **sizes, activation_sparsity_pattern=[0.95, 0.0] * 2, laurel_rank=4)
    text, stored = load_file(tmp_path / "text/model.safetensors"), {}
    for part in ("vision_tower", "audio_tower", "embed_vision", "embed_audio"):
        stored[f"model.{part}.weight"] = torch.ones(1)
    stored |= {name.replace("model.", "model.language_model.", 1): tensor for name, tensor in text.items()}
    save_file(stored, tmp_path / "model.safetensors")
    config = {"architectures": ["Gemma3nForConditionalGeneration"], "model_type": "gemma3n"}
    config["vision_config"] = {"model_type": "gemma3n_vision", "label_names": ["LABEL_0", "LABEL_1"], "num_classes": 2}
    config["text_config"] = json.loads((tmp_path / "text/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_as_transformers(start(tmp_path, kv_tokens=99), tmp_path / "text")


def test_small_matrices_and_the_head_may_be_in_fp8(tmp_path):
    """llm-compressor quantises every linear layer that its recipe does not name."""
    for folder in ("fp8", "plain"):
        FUSED["qwen3_5_moe"](tmp_path / folder)

    def quantize(tensors, plain):
        small = ("in_proj_a.weight", "in_proj_b.weight", "shared_expert_gate.weight", "lm_head.weight")
        for name in [name for name in tensors if name.endswith(small)]:
            x = twins.quantize(tensors[name])
            scales = {f"{name}_scale": x.scales, name.replace("weight", "output_scale"): torch.ones(1)}
            tensors |= {name: twins.dequantize(x)} if plain else {name: x.values} | scales

    edit_weights(tmp_path / "fp8", lambda tensors: quantize(tensors, False))
    edit_weights(tmp_path / "plain", lambda tensors: quantize(tensors, True))
    assert_as_transformers(start(tmp_path / "fp8", kv_tokens=99), tmp_path / "plain")


def test_scales_that_are_exponents_are_refused(tmp_path):
    model = FUSED["llama"](tmp_path)
    name, head = "lm_head.weight", twins.quantize(model.lm_head.weight.data)
    edit_weights(tmp_path, lambda x: x.update({name: head.values, f"{name}_scale": head.scales.byte()}))
    with pytest.raises(EngineError, match="scales of lm_head"):
        start(tmp_path)


def test_fp8_in_groups_is_refused_from_the_config():
    scheme = {"type": "float", "num_bits": 8, "strategy": "group", "group_size": 32}
    groups = {"group_0": {"weights": scheme, "input_activations": scheme}}
    with pytest.raises(EngineError, match=r"blocks of \[1, 32\]"):
        check_quantization({"quantization_config": {"quant_method": "compressed-tensors", "config_groups": groups}})


def test_gemma_scales_its_embedding_by_a_rounded_number(tmp_path):
    model = FUSED["gemma3_text"](tmp_path, hidden_size=40).bfloat16()
    decoder = start_engine(EngineOptions(str(tmp_path), device="cpu", dtype="bfloat16", kv_tokens=99)).device.model
    decoder._embed(torch.arange(96), stream := torch.empty_like(decoder.embedding))
    assert torch.equal(stream, model.model.embed_tokens(torch.arange(96)))


@pytest.mark.parametrize(
    ("name", "options", "changes", "cause"),
    [
        ("gemma3", {"dtype": "float16"}, {}, "overflows in float16"),
        ("qwen3_5", {"draft": "head"}, {}, "head cannot be used with a hybrid"),
        ("llama", {}, {"intermediate_size": 1 << 36}, "need at least .* GB.*--dtype bfloat16"),
        ("olmo2", {}, {"intermediate_size": 1 << 36}, "need at least .* GB.*--dtype bfloat16"),
    ],
)
def test_what_cannot_run_is_refused_before_the_weights_are_needed(tmp_path, name, options, changes, cause):
    EVERY[name](tmp_path)
    os.remove(tmp_path / "model.safetensors")
    edit_config(tmp_path, **changes)
    with pytest.raises(EngineError, match=cause):
        start_engine(EngineOptions(str(tmp_path), device="cpu", **options))


@pytest.mark.parametrize("name", ["phi3", "olmo2"])
def test_a_damaged_shard_is_named(tmp_path, name):
    EVERY[name](tmp_path / "whole").save_pretrained(tmp_path, max_shard_size="100KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    for damage in (lambda: os.truncate(shard, shard.stat().st_size // 2), shard.unlink):
        damage()
        with pytest.raises(EngineError, match=f"cannot read the weights in .*{shard.name}"):
            start(tmp_path)
