"""Cuts transformers' model in two: from tokens to final states, and from those to logits."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from batchgen.engine.model.hosted.build import bodies
from batchgen.engine.model.hosted.plug import Plug


class Halves:
    def __init__(self, model: Any) -> None:
        self.model, self.plug, self._bodies = model, Plug(model), bodies(model)
        self.decoder = self._bodies[-1]

    @torch.no_grad()
    def states(self, ids: Tensor, positions: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        """From [tokens] to [tokens, hidden]."""
        self.plug.attend = attend
        output = self.decoder(input_ids=ids[None].long(), position_ids=positions[None].long(), use_cache=False)
        states: Tensor = output[0][0]
        return states

    @torch.no_grad()
    def logits(self, states: Tensor) -> Tensor:
        """Families scale, cap and transform in the outermost `forward`, so that runs, with the states given to it."""
        for body in self._bodies:
            body.forward = lambda *_, **__: _Output(states[None])
        try:
            ids = states.new_zeros((1, len(states)), dtype=torch.long)
            logits: Tensor = self.model(input_ids=ids, use_cache=False).logits[0]
        finally:
            for body in self._bodies:
                del body.forward
        return logits.to(states.dtype).contiguous()


def decoder_layers(decoder: nn.Module) -> nn.ModuleList:
    """Families name the list in many ways, but no other holds as many weights."""
    lists = [module for module in decoder.modules() if isinstance(module, nn.ModuleList)]
    return max(lists, key=lambda layers: sum(weight.numel() for weight in layers.parameters()))


@contextmanager
def tapping(layers: list[nn.Module]) -> Iterator[dict[nn.Module, Tensor]]:
    """Collects the input of each, [rows, tokens, hidden]."""
    tapped: dict[nn.Module, Tensor] = {}

    def keep(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        tapped[layer] = (inputs[0][0] if inputs[0].ndim == 4 else inputs[0]).clone()  # Gemma 3n has several streams

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(keep))
        yield tapped


class _Output:
    """Stands for any family's output class, with nothing in it but the states."""

    def __init__(self, states: Tensor) -> None:
        self.last_hidden_state = states

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None
