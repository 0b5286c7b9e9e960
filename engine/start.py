"""Builds an engine from its options."""

from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import torch

from batchgen.engine.attention.attention import Attention
from batchgen.engine.constraints.grammars import Grammars
from batchgen.engine.loop import Loop
from batchgen.engine.model.decoder import Decoder
from batchgen.engine.model.files import fetch_weights, read_config, read_tokenizer
from batchgen.engine.model.group import ALONE, Group
from batchgen.engine.model.rope import rope_table
from batchgen.engine.model.shape import Shape
from batchgen.engine.model.weights import Weights
from batchgen.engine.request import EngineError, EngineInfo, EngineOptions
from batchgen.engine.runner.costs import measure_costs
from batchgen.engine.runner.runner import Runner, device_errors
from batchgen.engine.runner.sizing import choose_limits, choose_num_slots
from batchgen.engine.runner.warm_up import capture_graphs, warm_up
from batchgen.engine.speculation.head import Head
from batchgen.engine.speculation.head_config import read_head_config
from batchgen.engine.speculation.layouts import load_head

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def start_engine(options: EngineOptions, group: Group = ALONE) -> Loop:
    config = read_config(options)
    if options.draft and options.speculate and group.size > 1:
        raise EngineError("--draft cannot be used with --tensor-parallel; leave one out")
    draft = read_head_config(options.draft, options.model, config) if options.draft and options.speculate else None
    device = choose_device(options.device, group.rank)
    dtype = _choose_dtype(options.dtype, device, config)
    with device_errors():
        decoder = _load_decoder(options, config, device, dtype, group)
        group.join(device)
        runner = start_runner(decoder, load_head(draft, decoder) if draft else None, options)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    limits = runner.limits
    info = EngineInfo(name, str(dtype).removeprefix("torch."), limits.max_context, limits.num_slots)
    return Loop(runner, info, Grammars(partial(read_tokenizer, options), limits.vocab_size))


def load_weights(loop: Loop, model: str) -> None:
    """Replace the weights by those of a folder or a Hub model of the same shape. Drops all work and the cache.

    Weights that do not fit raise EngineError and change nothing.
    """
    runner = loop.device
    assert isinstance(runner, Runner)
    runner.load_weights(fetch_weights(EngineOptions(model)))
    loop.reset()


def choose_device(name: str, rank: int = 0) -> torch.device:
    """Each rank takes the GPU after the one before."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    kind, _, index = name.partition(":")
    if kind not in ("auto", "cuda") or not (index or "0").isdecimal():
        raise EngineError(f"the device {name} is not supported; use cpu, cuda or cuda:N")
    device = torch.device("cuda", int(index or 0) + rank)
    if device.index >= torch.cuda.device_count():
        raise EngineError(f"there is no device {device}: torch sees {torch.cuda.device_count()} CUDA devices")
    torch.cuda.set_device(device)
    torch.cuda.set_stream(torch.cuda.Stream())  # graphs cannot be captured on the default one
    return device


def _choose_dtype(name: str, device: torch.device, config: dict[str, Any]) -> torch.dtype:
    if name != "auto":
        return DTYPES[name]
    if device.type == "cpu":
        return torch.float32
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    saved_as = config.get("dtype") or config.get("torch_dtype")
    return torch.bfloat16 if has_bfloat16 and saved_as != "float16" else torch.float16


def _load_decoder(
    options: EngineOptions, config: dict[str, Any], device: torch.device, dtype: torch.dtype, group: Group
) -> Decoder:
    shape = Shape.of(config)
    weights = Weights(shape, device, dtype, group)  # before the download, so that too large a model fails early
    weights.randomize() if options.random_weights else weights.load(fetch_weights(options))
    rope = rope_table(config, shape.head_dim, options.max_context or config["max_position_embeddings"], device)
    kernels = import_module(f"batchgen.engine.kernels.{'on_gpu' if device.type == 'cuda' else 'twins'}")
    return Decoder(weights, rope, kernels, group)


def start_runner(decoder: Decoder, head: Head | None, options: EngineOptions) -> Runner:
    like = decoder.weights.norm
    attention = Attention(decoder.shape, like.device, like.dtype, decoder.kernels)
    runner = Runner(decoder, attention, choose_limits(decoder, attention, options.speculate), head)
    num_slots = choose_num_slots(runner, warm_up(runner) if like.is_cuda else 0, options.kv_tokens)
    runner.allocate_slots(decoder.group.least(num_slots, like.device))
    if like.is_cuda:
        capture_graphs(runner)
    if options.speculate:
        runner.limits = replace(runner.limits, costs=measure_costs(runner))
    return runner
