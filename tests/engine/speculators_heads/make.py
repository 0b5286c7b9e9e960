"""Has the speculators package write tiny EAGLE-3 heads, and the logits of their first two drafts.

Run it in an environment with speculators 0.9.0: python tests/engine/speculators_heads/make.py
With a folder as its argument, it instead checks that speculators loads that head whole.
"""

import os
import sys
from pathlib import Path

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import torch
from safetensors.torch import load_file, save_file
from speculators import SpeculatorModel, SpeculatorsConfig, VerifierConfig
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers import AutoConfig

LENGTH, VOCABULARY, HIDDEN = 16, 24, 16
LLAMA3 = {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
HEADS = {  # the layer's family and settings, then the head's
    "plain": ("llama", {}, {"draft_vocab_size": 10}),
    "joint_norm": (
        "llama",
        {"attention_bias": True, "rope_parameters": {"rope_type": "llama3", "rope_theta": 50.0, **LLAMA3}},
        {"draft_vocab_size": VOCABULARY, "norm_before_fc": True, "norm_before_residual": True},
    ),
    "tap_norms": (
        "qwen3",
        {"rope_parameters": {"rope_type": "default", "rope_theta": 20.0}},
        {"draft_vocab_size": 10, "fc_norm": True, "norm_output": True, "eagle_aux_hidden_state_layer_ids": [1, 7]},
    ),
    "all_norms": (
        "llama",
        {"rms_norm_eps": 0.1},
        {"draft_vocab_size": 10, "fc_norm": True, "norm_output": True, "norm_before_residual": True},
    ),
}


def write_head(folder, family, layer_settings, settings):
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 8}
    layer = AutoConfig.for_model(
        family, vocab_size=VOCABULARY, hidden_size=HIDDEN, num_hidden_layers=1, **sizes, **layer_settings
    )
    layer._attn_implementation = "eager"
    about = SpeculatorsConfig(
        algorithm="eagle3",
        proposal_methods=[GreedyTokenProposalConfig()],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path="maker/tiny", architectures=["LlamaForCausalLM"]),
    )
    model = Eagle3DraftModel(
        Eagle3SpeculatorConfig(transformer_layer_config=layer, speculators_config=about, **settings)
    )
    for name, parameter in model.named_parameters():
        parameter.data.normal_(float("norm" in name), 0.3)
    ids = torch.randperm(VOCABULARY)[: settings["draft_vocab_size"]].sort().values
    model.load_vocab_mappings(torch.isin(torch.arange(VOCABULARY), ids), ids - torch.arange(len(ids)))
    model.save_pretrained(folder)
    for code in folder.glob("*.py"):
        code.unlink()

    # states[i] is the target's after tokens[i], and goes with tokens[i + 1].
    tokens, states = torch.randint(VOCABULARY, (1, LENGTH + 1)), torch.randn(1, LENGTH, model.fc.in_features)
    logits = []
    model.lm_head.register_forward_hook(lambda _module, _inputs, output: logits.append(output.detach()))
    model(states, tokens[:, 1:], torch.zeros(1, LENGTH, dtype=torch.long), ttt_steps=2)
    expected = {"tokens": tokens, "states": states, "logits": torch.cat(logits), "target_ids": ids}
    save_file(expected, folder / "expected.safetensors")


def check_loads(folder):
    stored, loaded = load_file(folder / "model.safetensors"), SpeculatorModel.from_pretrained(folder).state_dict()
    assert all(torch.equal(tensor, loaded[name].to(tensor.dtype)) for name, tensor in stored.items())
    assert loaded.keys() - stored.keys() == {"embed_tokens.weight", "verifier_lm_head.weight", "verifier_norm.weight"}
    assert all(tensor.isfinite().all() for tensor in loaded.values())
    print(f"speculators loads all {len(stored)} tensors")


if __name__ == "__main__":
    if sys.argv[1:]:
        check_loads(Path(sys.argv[1]))
    else:
        torch.manual_seed(0)
        for name, head in HEADS.items():
            write_head(Path(__file__).parent / name, *head)
