"""Compares the engine's logits with those of transformers."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from batchgen.engine.diagnostics.synthetic import complete
from batchgen.engine.loop import Loop
from batchgen.engine.model.files import fetch_weights, read_config
from batchgen.engine.model.hosted.build import auto_class
from batchgen.engine.model.hosted.config import is_remote, load_config
from batchgen.engine.request import EngineError, EngineOptions
from batchgen.engine.runner.runner import Launched, Runner
from batchgen.engine.step import Draw, Extras, Ints, Limits, Plan

OUTPUT_TOKENS = 24


@dataclass
class Recorder:
    """A runner that also keeps the logits behind each token, by the row's seed and the token's position."""

    runner: Runner
    limits: Limits
    logits: dict[tuple[int, int], Tensor] = field(default_factory=dict)

    @property
    def min_chunk(self) -> int | None:
        return self.runner.min_chunk

    def reset(self) -> None:
        self.runner.reset()

    def launch_forward(self, plan: Plan) -> None:
        self.runner.launch_forward(plan)

    def launch_draws(self, draws: Ints, extras: Extras | None) -> Launched:
        runner, buffers, launched = self.runner, self.runner.buffers, self.runner.launch_draws(draws, extras)
        hits = launched.wait().hits
        if not len(draws):
            return launched
        logits = runner.model.logits(runner.final_states(buffers.send(draws[:, Draw.TOKEN])))
        for (_, row, offset, _, num_drafts, _), num_hits, own in zip(draws.tolist(), hits, logits, strict=True):
            accepted = min(int(num_hits), num_drafts)
            if offset <= accepted:
                last, seed = buffers.states[row, :2].tolist()
                self.logits[seed, last - accepted + offset] = own.cpu()
        return launched


def mixed_prompts(vocab_size: int, max_context: int) -> list[list[int]]:
    """Reaches every kind of attention item: a long prefix, groups under it, and a row that repeats itself."""
    rng = np.random.default_rng(0)

    def text(length: int) -> list[int]:
        return [int(token) for token in rng.integers(vocab_size // 8, vocab_size // 2, length)]

    prefix = text(min(1200, max_context // 2))
    documents = [prefix + text(min(300, max_context // 8)) for _ in range(3)]
    return [document + text(5) for document in documents for _ in range(8)] + [text(7) * 5]


@contextmanager
def plain_kernels() -> Iterator[None]:
    """Model code that is first imported in here does without flash-linear-attention.

    transformers would use it even on a CPU, and a reference should share no kernel with what it checks.
    """
    loaded = sys.modules.get("fla")
    sys.modules["fla"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        sys.modules.update(fla=loaded) if loaded else sys.modules.pop("fla")


def check_logits(loop: Loop, options: EngineOptions, prompts: list[list[int]] | None = None) -> dict[str, float]:
    """Relative errors against transformers in float32: the engine's, and transformers' own in the engine's precision.

    transformers runs on the engine's device where there is room, else on the CPU.
    """
    runner = loop.device
    assert isinstance(runner, Runner)
    if runner.model.group.size > 1:
        raise EngineError("--check-logits runs on one rank; leave out --tensor-parallel")
    for mixer in (runner.attention.chunks, runner.model.recurrence):
        if mixer:
            mixer.library.prepare(wait=True)
    prompts = prompts or mixed_prompts(runner.limits.vocab_size, runner.limits.max_context)
    recorder = Recorder(runner, runner.limits)
    outputs = complete(Loop(recorder, loop.info, loop.grammars), prompts, OUTPUT_TOKENS)
    loop.reset()  # its cache was overwritten
    ours = [recorder.logits[i, len(prompts[i]) + j] for i, output in enumerate(outputs) for j in range(len(output))]

    device = runner.buffers.device
    if device.type == "cuda" and torch.cuda.mem_get_info()[0] < 5 * sum(
        path.stat().st_size for path in fetch_weights(options)
    ):
        device = torch.device("cpu")

    config = load_config(options, read_config(options))

    @torch.no_grad()
    @plain_kernels()
    def reference(dtype: torch.dtype) -> Tensor:
        kernel = "eager" if any(heads.cap for heads in runner.model.heads) else None  # SDPA has no cap
        model = auto_class(config).from_pretrained(
            options.model, config=config, revision=options.revision, dtype=dtype, attn_implementation=kernel,
            trust_remote_code=is_remote(config),
        ).to(device)  # fmt: skip
        return torch.cat([
            model(torch.tensor([prompt + output[:-1]], device=device), logits_to_keep=len(output)).logits[0].cpu()
            for prompt, output in zip(prompts, outputs, strict=True)
        ])  # fmt: skip

    exact = reference(torch.float32)
    figures = {}
    for name, logits in (("engine", torch.stack(ours)), ("transformers", reference(runner.buffers.stream.dtype))):
        errors = (logits - exact).norm(dim=1) / exact.norm(dim=1)
        figures[f"{name}_mean_error"], figures[f"{name}_worst_error"] = float(errors.mean()), float(errors.max())
        figures[f"{name}_same_top_token"] = float((logits.argmax(1) == exact.argmax(1)).float().mean())
    return figures
