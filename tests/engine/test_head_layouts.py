"""Heads load to what the speculators package computes, in each layout, and a head that does not fit is refused."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from batchgen.engine.kernels import twins
from batchgen.engine.kernels.arguments import Batch
from batchgen.engine.model.decoder import finish_layer
from batchgen.engine.request import EngineError, EngineOptions
from batchgen.engine.speculation.head_config import LAYER_IDS, read_head_config
from batchgen.engine.speculation.layouts import load_head
from batchgen.engine.start import start_engine
from batchgen.engine.training.target import MARGIN, States
from batchgen.engine.training.unroll import unroll
from tests.engine.tiny import save_tiny_model, start

WRITTEN = Path(__file__).parent / "speculators_heads"


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model = save_tiny_model(folder, vocab_size=24, hidden_size=16, num_hidden_layers=8).requires_grad_(False)
    return model, start(folder, speculate=False, kv_tokens=100).device.model, folder


@pytest.fixture
def load(target):
    def load(folder, target_name="maker/tiny"):
        return load_head(read_head_config(str(folder), target_name, target[0].config.to_dict()), target[1])

    return load


def written(name):
    return json.loads((WRITTEN / name / "config.json").read_text()), load_file(WRITTEN / name / "model.safetensors")


def write(folder, config, tensors, pickled=False):
    (folder / "config.json").write_text(json.dumps(config))
    torch.save(tensors, folder / "pytorch_model.bin") if pickled else save_file(tensors, folder / "model.safetensors")
    return folder


def forward(head, ids, states):
    """One pass over a text through the engine's own pieces: the logits, and the states for the next pass."""
    qkv, stream = head.enter(twins, ids, states.clone())
    cache, places = torch.zeros(len(ids), head.shape.kv_heads, 2, head.shape.head_dim), torch.arange(len(ids))
    twins.rope_and_store(qkv, cache, head.rope, head.layer.qk_norms, head.shape.eps, Batch(places, places, *[None] * 5))
    q, (k, v) = qkv[:, : head.shape.heads].transpose(0, 1), cache.permute(2, 1, 0, 3)
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    finish_layer(twins, head.layer, stream, mixed.transpose(0, 1), head.shape)
    return head.leave(twins, stream)


def assert_drafts_as_speculators(head, name):
    expected = load_file(WRITTEN / name / "expected.safetensors")
    ids, tapped = expected["tokens"][0, 1:], list(expected["states"][0].split(16, -1))
    states = head.features(twins, tapped)
    logits, passed_on = forward(head, ids[:-1], states[:-1])
    torch.testing.assert_close(logits, expected["logits"][0, :-1], atol=1e-4, rtol=0)
    second = forward(head, ids, torch.cat([states[:-1], passed_on[-1:]]))[0]
    torch.testing.assert_close(second[-1], expected["logits"][1, -2], atol=1e-4, rtol=0)
    assert (list(range(24)) if head.target_ids is None else head.target_ids.tolist()) == expected["target_ids"].tolist()


@pytest.mark.parametrize("name", ["plain", "joint_norm", "tap_norms", "all_norms"])
def test_a_head_written_by_speculators_gives_its_logits(load, name):
    head = load(WRITTEN / name)
    assert head.taps == ((1, 7) if name == "tap_norms" else (2, 4, 5))
    assert_drafts_as_speculators(head, name)


def test_training_unrolls_chains_as_speculators_does(load):
    expected = load_file(WRITTEN / "all_norms" / "expected.safetensors")
    ids, tapped = F.pad(expected["tokens"], (0, MARGIN - 1)), F.pad(expected["states"], (0, 0, 0, MARGIN)).split(16, -1)
    for prompt_length, first in ((1, 0), (9, 8)):
        logits = unroll(load(WRITTEN / "all_norms"), States(ids, None, tapped, None, prompt_length), 2)
        torch.testing.assert_close(torch.cat(list(logits)), expected["logits"][:, first:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("layout", ["original", "SpecForge"])
def test_the_other_eagle3_layouts(load, target, tmp_path, layout):
    name = "plain" if layout == "original" else "all_norms"
    config, tensors = written(name)
    flat = config["transformer_layer_config"] | {key: config[key] for key in config if "norm" in key or "vocab" in key}
    tensors = {key.replace("layers.0", "midlayer"): tensor for key, tensor in tensors.items()}
    if layout == "SpecForge":
        flat |= {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": {LAYER_IDS: [0, 2, 6]}}
    head = load(write(tmp_path, flat, tensors, pickled=layout == "original"))
    assert head.taps == ((2, 4, 5) if layout == "original" else (1, 3, 7))
    assert_drafts_as_speculators(head, name)

    del tensors["embed_tokens.weight"]
    assert load(write(tmp_path, flat, tensors)).embedding is target[1].weights.embedding


@pytest.mark.parametrize("layout", ["original", "speculators"])
def test_eagle1_is_a_layer_of_transformers_without_its_first_norm(load, target, tmp_path, layout):
    model, decoder, _ = target
    # The original layout marks Qwen2's biases with a key of its own.
    donor = save_tiny_model(tmp_path / "donor", "qwen2", vocab_size=24, hidden_size=16, num_hidden_layers=1).model
    donor.layers[0].input_layernorm = donor.norm = torch.nn.Identity()
    config, fc = donor.config.to_dict(), torch.nn.Linear(32, 16)
    if layout == "original":
        names, config = ("layers.0", "fc"), config | {"qkv_bias": True}
    else:
        names, config = (
            ("transformer", "fusion_fc"),
            {"speculators_model_type": "eagle", "transformer_layer_config": config},
        )
    tensors = donor.layers[0].state_dict(prefix=f"{names[0]}.") | fc.state_dict(prefix=f"{names[1]}.")
    tensors["embed_tokens.weight"] = model.model.embed_tokens.weight.data
    head = load(write(tmp_path, config, tensors, pickled=layout == "original"))
    assert head.embedding is decoder.weights.embedding and head.output is decoder.weights.head and not head.taps

    ids, states = torch.randint(24, (12,)), torch.randn(12, 16)
    fused = fc(torch.cat([model.model.embed_tokens(ids), states], -1))
    expected = model.lm_head(donor(inputs_embeds=fused[None]).last_hidden_state[0])
    torch.testing.assert_close(forward(head, ids, states)[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("settings", "layer", "tensors", "message"),
    [
        ({}, {"hidden_size": 32}, {}, "another model: its hidden_size is 32"),
        ({}, {"vocab_size": 25}, {}, "another model: its vocab_size is 25"),
        ({"target_hidden_size": 32}, {}, {}, "target_hidden_size"),
        ({LAYER_IDS: [2, 4, 8]}, {}, {}, r"layers \[2, 4, 8\]"),
        ({"speculators_model_type": "dflash"}, {}, {}, "dflash"),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, {}, "fp8"),
        ({}, {"num_hidden_layers": 2}, {}, "num_hidden_layers = 2"),
        ({}, {"layer_types": ["sliding_attention"]}, {}, "sliding_attention"),
        ({}, {"rope_parameters": {"rope_type": "dynamic"}}, {}, "dynamic"),
        ({}, {"rope_parameters": {"rope_type": "llama3", "high_freq_factor": 4}}, {}, "low_freq_factor"),
        ({}, {"rms_norm_eps": "small"}, {}, "wrong kind"),
        ({"draft_vocab_size": "ten"}, {}, {}, "wrong kind"),
        ({"speculators_config": 3}, {}, {}, "wrong kind"),
        ({"fc_norm": True}, {}, {}, "lacks the tensor fc_norm.0.weight"),
        ({}, {}, {"input_norm.weight": torch.ones(48)}, "has the tensor input_norm.weight"),
        ({}, {}, {"d2t": None}, "lacks the tensor d2t"),
        ({}, {}, {"lm_head.weight": None}, "lacks the tensor lm_head.weight"),
        ({}, {}, {"d2t": torch.full((10,), 20)}, "names tokens"),
        ({}, {}, {"fc.weight": torch.ones(16, 32)}, r"fc.weight .* is \[16, 32\]"),
    ],
)
def test_what_would_draft_wrongly_is_refused_by_name(load, tmp_path, settings, layer, tensors, message):
    config, stored = written("plain")
    config["transformer_layer_config"] |= layer
    write(tmp_path, config | settings, {key: value for key, value in (stored | tensors).items() if value is not None})
    with pytest.raises(EngineError, match=message) as error:
        load(tmp_path)
    assert str(tmp_path) in str(error.value)


def test_the_named_verifier_refuses_only_another_name_on_the_hub(load, target):
    with pytest.raises(EngineError, match="cannot draft for maker/tiny-chat: it was made for maker/tiny;"):
        load(WRITTEN / "plain", "maker/tiny-chat")
    assert all(load(WRITTEN / "plain", name) for name in ("mirror/Maker-Tiny", str(target[2])))


def test_a_head_of_another_size_is_not_said_to_fit_a_folder(load, tmp_path):
    config, stored = written("plain")
    with pytest.raises(EngineError, match="its target_hidden_size is 32"):
        load(write(tmp_path, config | {"target_hidden_size": 32}, stored), "maker/large")


def test_weights_that_are_absent_or_no_plain_tensors_are_refused(load, tmp_path):
    weights = write(tmp_path, written("plain")[0], {"fc.weight": Path("an object")}, pickled=True) / "pytorch_model.bin"
    with pytest.raises(EngineError, match="not plain tensors"):
        load(tmp_path)
    weights.write_text("hello world")
    with pytest.raises(EngineError, match="not plain tensors"):
        load(tmp_path)
    weights.unlink()
    with pytest.raises(EngineError, match="has neither"):
        load(tmp_path)


def test_the_engine_checks_the_head_before_its_own_weights_and_only_if_it_speculates(target, tmp_path):
    (tmp_path / "config.json").write_bytes((target[2] / "config.json").read_bytes())
    with pytest.raises(EngineError, match="num_hidden_layers = 8"):
        start(tmp_path, draft=str(target[2]))
    with pytest.raises(EngineError, match="--tensor-parallel"):
        start_engine(EngineOptions(str(tmp_path), draft=str(WRITTEN / "plain")), SimpleNamespace(size=2))
    assert start(target[2], draft=str(target[2]), speculate=False, kv_tokens=100).device.drafter is None


def test_a_start_with_a_head_imports_neither_transformers_nor_sympy(target):
    code = (
        "import sys; from batchgen.engine.start import EngineOptions, start_engine;"
        "loop = start_engine(EngineOptions(sys.argv[1], device='cpu', kv_tokens=100, draft=sys.argv[2]));"
        "assert loop.device.drafter and not {'transformers', 'sympy'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code, target[2], WRITTEN / "plain"], check=True, cwd=WRITTEN.parents[2])
