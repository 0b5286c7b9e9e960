"""The decoder's tensors, and where each tensor of a checkpoint goes in them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from batchgen.engine.kernels.arguments import Routing
from batchgen.engine.model.group import ALONE, Group
from batchgen.engine.model.shape import Shape
from batchgen.engine.request import EngineError

HEAD = "lm_head.weight"
MIXTRAL_NAMES = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Tensor  # [(heads + 2 * kv heads) * head_dim, hidden]
    qkv_bias: Tensor | None
    qk_norms: Tensor | None  # [2, head_dim]
    out: Tensor
    out_bias: Tensor | None
    mlp_norm: Tensor
    gate_up: Tensor  # [2 * inner, hidden] alternating, so that any tile of the product holds whole pairs
    down: Tensor
    routing: Routing | None = None  # for a mixture, whose `gate_up` and `down` lead with the expert


class Weights:
    def __init__(self, shape: Shape, device: torch.device, dtype: torch.dtype, group: Group = ALONE) -> None:
        """Holds the group's rank's slice of a model of this shape."""

        def empty(*size: int) -> Tensor:
            return torch.empty(size, device=device, dtype=dtype)

        self._whole, self._group, self.shape = shape, group, shape.split(group.size)
        vocab = shape.vocab if shape.vocab % group.size else shape.vocab // group.size
        self.embedding = empty(vocab, shape.hidden)
        self.layers = [empty_layer(self.shape, shape.hidden, empty) for _ in range(shape.layers)]
        self.norm = empty(shape.hidden)
        self.head = self.embedding if shape.tied else empty(vocab, shape.hidden)
        self.has_head = True

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for _, tensor in self._destinations())

    def randomize(self) -> None:
        generator = torch.Generator(self.norm.device).manual_seed(0)
        for name, tensor in self._destinations():
            tensor.fill_(1) if name.endswith("norm.weight") else tensor.normal_(0, 0.02, generator=generator)

    def load(self, files: list[Path]) -> None:
        """Checks every name and shape before it changes anything. The model is never held twice."""
        destinations = dict(self._destinations())
        whole = dict(Weights(self._whole, torch.device("meta"), self.norm.dtype)._destinations())
        sources: dict[str, tuple[Any, str]] = {}  # by our name: the stored tensor, not yet read, and its name
        for path in files:
            try:
                file = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise EngineError(f"cannot read the weights in {path}: {error}") from error
            for stored in file.keys():  # noqa: SIM118 (not a dict)
                name, source = _our_name(stored), file.get_slice(stored)
                if name in whole and (size := source.get_shape()) != (expected := list(whole[name].shape)):
                    raise EngineError(f"the tensor {stored} is {size}, but config.json implies {expected}")
                if name not in destinations and name != HEAD and not name.endswith("rotary_emb.inv_freq"):
                    raise EngineError(f"{path} holds the tensor {stored}, which its config.json has no use for")
                sources[name] = source, stored
        missing = destinations.keys() - sources.keys()
        # Embedding models are saved without the head, and then also without the prefix.
        headless = missing == {HEAD} and sources["norm.weight"][1] == "norm.weight"
        if missing and not headless:
            raise EngineError(f"the model's safetensors files lack {len(missing)} tensors, such as {min(missing)}")
        self.has_head = not headless
        for name, (source, _) in sources.items():
            if name in destinations:
                destinations[name].copy_(source[tuple(map(self._slice, destinations[name].shape, whole[name].shape))])

    def _slice(self, own: int, whole: int) -> slice:
        """This rank's part of one dimension."""
        start = self._group.rank * (whole // own) // self._group.size * own
        return slice(start, start + own)

    def _destinations(self) -> Iterator[tuple[str, Tensor]]:
        shape = self.shape
        yield "embed_tokens.weight", self.embedding
        yield "norm.weight", self.norm
        if not shape.tied:
            yield HEAD, self.head
        for index, layer in enumerate(self.layers):
            yield from ((f"layers.{index}.{name}", tensor) for name, tensor in layer_tensors(shape, layer).items())


def _our_name(stored: str) -> str:
    return ".".join(MIXTRAL_NAMES.get(part, part) for part in stored.removeprefix("model.").split("."))


def layer_tensors(shape: Shape, layer: Layer) -> dict[str, Tensor]:
    """Views of a layer, by their names in a checkpoint."""
    named = {
        "input_layernorm.weight": layer.attention_norm,
        "self_attn.o_proj.weight": layer.out,
        "self_attn.o_proj.bias": layer.out_bias,
        "post_attention_layernorm.weight": layer.mlp_norm,
        "mlp.gate.weight": layer.routing.weight if layer.routing else None,
    }
    experts = {f"mlp.experts.{i}": (layer.gate_up[i], layer.down[i]) for i in range(shape.experts)}
    for mlp, (gate_up, down) in (experts or {"mlp": (layer.gate_up, layer.down)}).items():
        named |= {f"{mlp}.gate_proj.weight": gate_up[0::2], f"{mlp}.up_proj.weight": gate_up[1::2]}
        named[f"{mlp}.down_proj.weight"] = down
    widths = [heads * shape.head_dim for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
    for kind, fused in (("weight", layer.qkv), ("bias", layer.qkv_bias)):
        if fused is not None:
            named |= {f"self_attn.{x}_proj.{kind}": t for x, t in zip("qkv", fused.split(widths), strict=True)}
    if layer.qk_norms is not None:
        named |= {f"self_attn.{x}_norm.weight": t for x, t in zip("qk", layer.qk_norms, strict=True)}
    return {name: tensor for name, tensor in named.items() if tensor is not None}


def empty_layer(shape: Shape, qkv_inputs: int, empty: Callable[..., Tensor]) -> Layer:
    qkv_width = (shape.heads + 2 * shape.kv_heads) * shape.head_dim
    experts = [shape.experts] if shape.experts else []
    return Layer(
        attention_norm=empty(shape.hidden),
        qkv=empty(qkv_width, qkv_inputs),
        qkv_bias=empty(qkv_width) if shape.qkv_bias else None,
        qk_norms=empty(2, shape.head_dim) if shape.qk_norm else None,
        out=empty(shape.hidden, shape.heads * shape.head_dim),
        out_bias=empty(shape.hidden) if shape.out_bias else None,
        mlp_norm=empty(shape.hidden),
        gate_up=empty(*experts, 2 * shape.inner, shape.hidden),
        down=empty(*experts, shape.hidden, shape.inner),
        routing=Routing(empty(*experts, shape.hidden), shape.chosen_experts, shape.normalize_experts)
        if experts
        else None,
    )
