"""Tiny random models of each family, made by transformers, and engines to run them."""

from dataclasses import replace

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from batchgen.engine.request import EngineOptions
from batchgen.engine.start import start_engine
from batchgen.engine.step import Costs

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
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | overrides)).eval()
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
