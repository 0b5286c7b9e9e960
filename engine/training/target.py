"""The model that the head learns from. It reads each example once, and its states stay on the device."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from batchgen.engine.request import EngineError, EngineOptions
from batchgen.engine.step import MAX_DRAFTS

# Training is in bfloat16 on every device, so that the CPU's tests run the GPU's arithmetic.
DTYPE = torch.bfloat16
MAX_LENGTH = 8192  # of an example; the mask of the head's attention grows with its square
MARGIN = MAX_DRAFTS + 1  # of padding after a batch's longest example, for the drafts that run past its end
CPU_MEMORY = 2 << 30  # for the states


class Example(NamedTuple):
    tokens: NDArray[np.int32]  # the prompt, then the output
    prompt_length: int


@dataclass(frozen=True)
class States:
    """A batch of examples, padded at their ends. Every tensor starts with [rows, width]."""

    ids: Tensor
    is_output: Tensor
    tapped: list[Tensor]
    final: Tensor  # after the last norm
    shortest_prompt: int


class Target:
    def __init__(self, options: EngineOptions, device: torch.device) -> None:
        logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        try:
            model = AutoModelForCausalLM.from_pretrained(
                options.model, revision=options.revision, dtype=DTYPE, attn_implementation="sdpa", use_safetensors=True
            )
        except OSError as error:
            raise EngineError(f"cannot load the model {options.model}: {error}") from error
        model.requires_grad_(False).to(device)  # type: ignore[arg-type]
        self.device, self._decoder = device, model.get_decoder()
        self.embedding: Tensor = self._decoder.embed_tokens.weight
        self.norm: Tensor = self._decoder.norm.weight
        self.output: Tensor = model.get_output_embeddings().weight
        # An early layer tells the head which token came before, and the last one what the target was about to say.
        layers = len(self._decoder.layers)
        self.taps = tuple(sorted({min(2, layers // 4), layers // 2, layers - 1}))

    def room_for_tokens(self) -> int:
        """How many tokens' states fit, leaving as much memory again for training."""
        memory = torch.cuda.mem_get_info()[0] // 2 if self.device.type == "cuda" else CPU_MEMORY
        return memory // ((len(self.taps) + 1) * self.norm.nbytes)

    def read(self, examples: Sequence[Example], seconds: float) -> list[States]:
        """Batches in random order: all of them, or as many as there is time for, and at least one."""
        # On a GPU, a smaller batch would wait for Python, and a larger one would leave fewer steps.
        groups = list(_by_length(examples, 8192 if self.device.type == "cuda" else 1024))
        batches, deadline = [], time.monotonic() + seconds
        for index in np.random.default_rng(0).permutation(len(groups)):
            batches.append(self._states(groups[index]))
            if time.monotonic() > deadline:
                break
        return batches

    def _states(self, examples: list[Example]) -> States:
        ids = np.zeros((len(examples), _width(examples[-1])), np.int64)
        is_output = np.zeros(ids.shape, np.bool_)
        for row, (tokens, prompt_length) in enumerate(examples):
            ids[row, : len(tokens)] = tokens
            is_output[row, prompt_length : len(tokens)] = True
        on_device = [torch.from_numpy(array).to(self.device) for array in (ids, is_output)]
        tapped: list[Tensor] = []
        layers = [self._decoder.layers[tap] for tap in self.taps]
        hooks = [layer.register_forward_pre_hook(lambda _, inputs: tapped.append(inputs[0])) for layer in layers]
        # Attention is causal, so padding at the end needs no mask.
        final = self._decoder(on_device[0], use_cache=False).last_hidden_state
        for hook in hooks:
            hook.remove()
        return States(on_device[0], on_device[1], tapped, final, min(example.prompt_length for example in examples))


def _width(example: Example) -> int:
    return -(-len(example.tokens) // 8) * 8 + MARGIN


def _by_length(examples: Sequence[Example], batch_tokens: int) -> Iterator[list[Example]]:
    group: list[Example] = []
    for example in sorted(examples, key=lambda example: len(example.tokens)):
        if group and (len(group) + 1) * _width(example) > batch_tokens:
            yield group
            group = []
        group.append(example)
    yield group
