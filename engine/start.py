"""Builds an engine from its options."""

from dataclasses import replace
from functools import partial
from importlib import import_module

import torch

from batchgen.engine.constraints.grammars import Grammars
from batchgen.engine.kernels.arguments import FP8
from batchgen.engine.loop import Loop
from batchgen.engine.model.decoder import Decoder
from batchgen.engine.model.families import Config, beyond_fused, check_takes_drafts, text_config
from batchgen.engine.model.files import fetch_weights, read_config, read_tokenizer
from batchgen.engine.model.fp8 import check_device
from batchgen.engine.model.group import ALONE, Group
from batchgen.engine.model.model import Model
from batchgen.engine.request import EngineError, EngineInfo, EngineOptions
from batchgen.engine.runner.costs import measure_costs
from batchgen.engine.runner.runner import Runner, device_errors
from batchgen.engine.runner.sizing import divide_memory, make_runner
from batchgen.engine.runner.warm_up import capture_graphs, warm_up
from batchgen.engine.speculation.head import Head
from batchgen.engine.speculation.head_config import read_head_config
from batchgen.engine.speculation.layouts import load_head

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def start_engine(options: EngineOptions, group: Group = ALONE) -> Loop:
    config = read_config(options)
    draft = None
    if options.draft and options.speculate:
        if group.size > 1:
            raise EngineError("--draft cannot be used with --tensor-parallel; leave one out")
        check_takes_drafts(config)
        draft = read_head_config(options.draft, options.model, config)
    device = choose_device(options.device, group.rank)
    dtype = _choose_dtype(options.dtype, device, config)
    with device_errors():
        model = _load_model(options, config, device, dtype, group)
        group.join(device)
        runner = start_runner(model, load_head(draft, model) if draft else None, options)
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


def _choose_dtype(name: str, device: torch.device, config: Config) -> torch.dtype:
    text = text_config(config)
    overflows = text.get("model_type") == "gemma3_text"  # its stream passes float16's 65,504
    if name == "float16" and overflows:
        raise EngineError("Gemma 3 overflows in float16; use --dtype bfloat16 or float32")
    if name != "auto":
        return DTYPES[name]
    if device.type == "cpu":
        return torch.float32
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if overflows:
        return torch.bfloat16 if has_bfloat16 else torch.float32
    saved_as = config.get("dtype") or config.get("torch_dtype") or text.get("dtype")
    return torch.bfloat16 if has_bfloat16 and saved_as != "float16" else torch.float16


def _load_model(
    options: EngineOptions, config: Config, device: torch.device, dtype: torch.dtype, group: Group
) -> Model:
    kernels = import_module(f"batchgen.engine.kernels.{'on_gpu' if device.type == 'cuda' else 'twins'}")
    if not beyond_fused(config):
        return Decoder(options, config, torch.empty(0, device=device, dtype=dtype), kernels, group)
    from batchgen.engine.model.hosted.load import load_hosted  # transformers' model code takes seconds to import

    return load_hosted(options, device, dtype, kernels)


def start_runner(model: Model, head: Head | None, options: EngineOptions) -> Runner:
    like = model.embedding
    if options.kv_dtype:
        check_device(like.device)
    # A recurrent state cannot take back a rejected draft.
    speculate = options.speculate and not model.recurrence
    runner = make_runner(model, head, FP8 if options.kv_dtype else like.dtype, speculate)
    num_slots, num_states = divide_memory(runner, warm_up(runner) if like.is_cuda else 0, options.kv_tokens)
    runner.allocate_slots(model.group.least(num_slots, like.device))
    if num_states:
        runner.allocate_states(model.group.least(num_states, like.device))
    if like.is_cuda:
        capture_graphs(runner)
    if speculate:
        runner.limits = replace(runner.limits, costs=measure_costs(runner))
    return runner
