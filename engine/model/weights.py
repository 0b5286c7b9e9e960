"""The decoder's tensors, and where each tensor of a checkpoint goes in them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from batchgen.engine.model.shape import Shape
from batchgen.engine.request import EngineError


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


class Weights:
    def __init__(self, shape: Shape, device: torch.device, dtype: torch.dtype) -> None:
        def empty(*size: int) -> Tensor:
            return torch.empty(size, device=device, dtype=dtype)

        self._shape = shape
        self.embedding = empty(shape.vocab, shape.hidden)
        self.layers = [_empty_layer(shape, empty) for _ in range(shape.layers)]
        self.norm = empty(shape.hidden)
        self.head = self.embedding if shape.tied else empty(shape.vocab, shape.hidden)

    def randomize(self) -> None:
        generator = torch.Generator(self.norm.device).manual_seed(0)
        for name, tensor in self._destinations():
            tensor.fill_(1) if name.endswith("norm.weight") else tensor.normal_(0, 0.02, generator=generator)

    def load(self, files: list[Path]) -> None:
        """Reads one tensor at a time, so the model is never held twice."""
        missing = dict(self._destinations())
        for path in files:
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (not a dict)
                        if name in missing:
                            _copy(name, file.get_tensor(name), missing.pop(name))
                        elif name != "lm_head.weight" and not name.endswith("rotary_emb.inv_freq"):
                            raise EngineError(f"{path} holds the tensor {name}, which its config.json has no use for")
            except (SafetensorError, OSError) as error:
                raise EngineError(f"cannot read the weights in {path}: {error}") from error
        if missing:
            raise EngineError(f"the model's safetensors files lack {len(missing)} tensors, such as {min(missing)}")

    def _destinations(self) -> Iterator[tuple[str, Tensor]]:
        shape = self._shape
        yield "model.embed_tokens.weight", self.embedding
        yield "model.norm.weight", self.norm
        if not shape.tied:
            yield "lm_head.weight", self.head
        widths = [heads * shape.head_dim for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
        for index, layer in enumerate(self.layers):
            named = {
                "input_layernorm.weight": layer.attention_norm,
                "self_attn.o_proj.weight": layer.out,
                "self_attn.o_proj.bias": layer.out_bias,
                "post_attention_layernorm.weight": layer.mlp_norm,
                "mlp.gate_proj.weight": layer.gate_up[0::2],
                "mlp.up_proj.weight": layer.gate_up[1::2],
                "mlp.down_proj.weight": layer.down,
            }
            for kind, fused in (("weight", layer.qkv), ("bias", layer.qkv_bias)):
                if fused is not None:
                    named |= {f"self_attn.{x}_proj.{kind}": t for x, t in zip("qkv", fused.split(widths), strict=True)}
            if layer.qk_norms is not None:
                named |= {f"self_attn.{x}_norm.weight": t for x, t in zip("qk", layer.qk_norms, strict=True)}
            yield from ((f"model.layers.{index}.{name}", t) for name, t in named.items() if t is not None)


def _empty_layer(shape: Shape, empty: Callable[..., Tensor]) -> Layer:
    qkv_width = (shape.heads + 2 * shape.kv_heads) * shape.head_dim
    return Layer(
        attention_norm=empty(shape.hidden),
        qkv=empty(qkv_width, shape.hidden),
        qkv_bias=empty(qkv_width) if shape.qkv_bias else None,
        qk_norms=empty(2, shape.head_dim) if shape.qk_norm else None,
        out=empty(shape.hidden, shape.heads * shape.head_dim),
        out_bias=empty(shape.hidden) if shape.out_bias else None,
        mlp_norm=empty(shape.hidden),
        gate_up=empty(2 * shape.inner, shape.hidden),
        down=empty(shape.hidden, shape.inner),
    )


def _copy(name: str, source: Tensor, destination: Tensor) -> None:
    if source.shape != destination.shape:
        raise EngineError(f"the tensor {name} is {list(source.shape)}, but config.json implies {list(destination.shape)}")
    destination.copy_(source)
