"""The model that the head learns from. It reads each example once, and its states stay on the device."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers.utils import logging

from batchgen.engine.model.families import check_takes_drafts
from batchgen.engine.model.files import read_config
from batchgen.engine.model.hosted.build import auto_class
from batchgen.engine.model.hosted.config import is_remote, load_config
from batchgen.engine.model.hosted.halves import Halves, decoder_layers, tapping
from batchgen.engine.model.hosted.load import refusing
from batchgen.engine.model.quantization import quantization_of
from batchgen.engine.request import EngineError, EngineOptions
from batchgen.engine.speculation.head_config import target_config
from batchgen.engine.step import MAX_DRAFTS

# Training is in bfloat16 on every device, so that the CPU's tests run the GPU's arithmetic.
DTYPE = torch.bfloat16
MAX_LENGTH = 8192  # of an example; the mask of the head's attention grows with its square
MARGIN = MAX_DRAFTS + 1  # of padding after a batch's longest example, for the drafts that run past its end
PADDING = MARGIN + 7  # the most that an example's width exceeds its length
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
        published = read_config(options)
        check_takes_drafts(published)
        if quantization_of(published):
            raise EngineError("a head cannot be trained on a quantised checkpoint; run the unquantised model for that")
        with refusing(published):
            config = load_config(options, published)
            try:
                model = auto_class(config).from_pretrained(
                    options.model,
                    revision=options.revision,
                    config=config,
                    dtype=DTYPE,
                    use_safetensors=True,
                    trust_remote_code=is_remote(config),
                )
            except OSError as error:
                raise EngineError(f"cannot load the model {options.model}: {error}") from error
            halves = Halves(model.requires_grad_(False).to(device))
        self.device, self._decoder, self._layers = device, halves.decoder, decoder_layers(halves.decoder)
        self.embedding: Tensor = model.get_input_embeddings().weight
        self.output: Tensor = model.get_output_embeddings().weight
        if self.embedding.shape[1] != target_config(published)["hidden_size"]:
            raise EngineError("a head cannot be trained for a model whose embedding is not as wide as its layers")
        self.norm = _last_norm(self._decoder, self.output[0])
        self.logit_scale = _logit_scale(halves, self.output)
        # An early layer tells the head which token came before, and the last one what the target was about to say.
        layers = len(self._layers)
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
        layers = [self._layers[tap] for tap in self.taps]
        with tapping(layers) as inputs:
            # Attention is causal, so padding at the end needs no mask.
            final = self._decoder(input_ids=on_device[0], use_cache=False).last_hidden_state
        tapped = [inputs[layer] for layer in layers]
        return States(on_device[0], on_device[1], tapped, final, min(example.prompt_length for example in examples))


def _last_norm(decoder: nn.Module, like: Tensor) -> Tensor:
    """What it multiplies each number by. That is measured, since some families store it less 1 and some have none."""
    norms = [part for name, part in decoder.named_children() if name in ("norm", "ln_f", "norm_f") or "final" in name]
    signs = (1 - 2 * (torch.arange(len(like), device=like.device) % 2)).to(
        like.dtype
    )  # a norm leaves these as they are
    return (norms[-1](signs) - norms[-1](-signs)) * signs / 2 if norms else signs.abs()


def _logit_scale(halves: Halves, output: Tensor) -> float:
    """What the family multiplies its logits by, measured where a soft cap has no effect yet."""
    state = output[:64].sum(0, keepdim=True)
    state = state / (state @ output.T).abs().max()
    plain, given = (state @ output.T).float(), (halves.logits(state) - halves.logits(0 * state)).float()
    return float((plain * given).sum() / plain.square().sum())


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
