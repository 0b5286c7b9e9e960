"""A decoder layer's tensors, laid out for the kernels, and their names in a checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from batchgen.engine.kernels.arguments import Matrix, Routing
from batchgen.engine.model.shape import Shape

EmptyMatrix = Callable[[str, tuple[int, ...]], Matrix]  # from the name of its first part, and its size


@dataclass(frozen=True)
class SharedExpert:
    gate_up: Matrix
    down: Matrix
    share: Tensor  # [1, hidden] before a sigmoid


@dataclass(frozen=True)
class Delta:
    """What a Gated DeltaNet layer has besides its two large products."""

    rates: Tensor  # [2 * value heads, hidden] how much of a value is written, then how fast the state fades
    convolution: Tensor  # [queries, keys and values, taps] stored tap by tap
    fade_bias: Tensor  # [value heads]
    log_fade_scale: Tensor
    norm: Tensor  # [value_dim]


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Matrix  # [queries, keys, values and any gate, hidden]
    qkv_bias: Tensor | None
    qk_norms: Tensor | None  # [2, head_dim]
    delta: Delta | None
    out: Matrix
    out_bias: Tensor | None
    mlp_norm: Tensor
    gate_up: Matrix  # [2 * inner, hidden] alternating, so that any tile of the product holds whole pairs
    down: Matrix
    routing: Routing | None  # for a mixture, whose `gate_up` and `down` lead with the expert
    shared: SharedExpert | None
    post_norms: Tensor | None  # [2, hidden] after attention, and after the MLP


def empty_layer(
    shape: Shape, layer_type: str, qkv_inputs: int, like: Tensor, matrix: EmptyMatrix | None = None
) -> Layer:
    def norm(*size: int) -> Tensor:
        return like.new_empty(size, dtype=torch.float32 if shape.centered_norms else None)

    matrix = matrix or (lambda _, size: like.new_empty(size))
    empty, hidden = like.new_empty, shape.hidden
    linear = shape.delta if layer_type == "linear_attention" else None
    projections, out = _projections(shape, is_delta=bool(linear))
    width, mixed = sum(projections.values()), linear.widths[2] if linear else shape.heads * shape.head_dim
    experts, mlp = ((shape.experts,), "mlp.experts.0") if shape.experts else ((), "mlp")
    delta = shared = None
    if linear:
        heads, convolution = linear.value_count, empty(linear.taps, sum(linear.widths)).T
        fade = [empty(heads, dtype=torch.float32) for _ in range(2)]
        delta = Delta(empty(2 * heads, hidden), convolution, fade[0], fade[1], norm(linear.value_dim))
    if inner := shape.shared_inner:
        gate_up = matrix("mlp.shared_expert.gate_proj", (2 * inner, hidden))
        shared = SharedExpert(gate_up, matrix("mlp.shared_expert.down_proj", (hidden, inner)), empty(1, hidden))
    return Layer(
        attention_norm=norm(hidden),
        qkv=matrix(next(iter(projections)), (width, qkv_inputs)),
        qkv_bias=empty(width) if shape.qkv_bias and not linear else None,
        qk_norms=norm(2, shape.head_dim) if shape.qk_norm and not linear else None,
        delta=delta,
        out=matrix(out, (hidden, mixed)),
        out_bias=empty(hidden) if shape.out_bias and not linear else None,
        mlp_norm=norm(hidden),
        gate_up=matrix(f"{mlp}.gate_proj", (*experts, 2 * shape.inner, hidden)),
        down=matrix(f"{mlp}.down_proj", (*experts, hidden, shape.inner)),
        routing=Routing(empty(*experts, hidden), shape.chosen_experts, shape.normalize_experts) if experts else None,
        shared=shared,
        post_norms=norm(2, hidden) if shape.post_norms else None,
    )


def layer_tensors(shape: Shape, layer: Layer) -> dict[str, Matrix]:
    """Views of a layer, by the names that `read_checkpoint` gives."""
    projections, out = _projections(shape, is_delta=bool(layer.delta))
    weights: dict[str, Matrix | None] = {
        "input_layernorm": layer.attention_norm,
        out: layer.out,
        "post_attention_layernorm": layer.mlp_norm,
        "mlp.gate": layer.routing.weight if layer.routing else None,
    }
    weights |= zip(projections, layer.qkv.split(list(projections.values())), strict=True)
    others: dict[str, Matrix | None] = {f"{out}.bias": layer.out_bias}
    if layer.qkv_bias is not None:
        others |= zip([f"{x}.bias" for x in projections], layer.qkv_bias.split(list(projections.values())), strict=True)
    if layer.qk_norms is not None:
        weights["self_attn.q_norm"], weights["self_attn.k_norm"] = layer.qk_norms
    if layer.post_norms is not None:
        weights["post_attention_layernorm"], weights["post_feedforward_layernorm"] = layer.post_norms
        weights["pre_feedforward_layernorm"] = layer.mlp_norm
    if layer.delta and shape.delta:
        delta = layer.delta
        weights["linear_attn.in_proj_b"], weights["linear_attn.in_proj_a"] = delta.rates.chunk(2)
        convolutions = delta.convolution[:, None].split(shape.delta.widths)
        weights |= zip([f"linear_attn.conv1d_{x}" for x in "qkv"], convolutions, strict=True)
        weights["linear_attn.norm"] = delta.norm
        others |= {"linear_attn.dt_bias": delta.fade_bias, "linear_attn.A_log": delta.log_fade_scale}
    mlps = {f"mlp.experts.{i}": (layer.gate_up[i], layer.down[i]) for i in range(shape.experts)}
    mlps = mlps or {"mlp": (layer.gate_up, layer.down)}
    if layer.shared:
        mlps["mlp.shared_expert"] = layer.shared.gate_up, layer.shared.down
        weights["mlp.shared_expert_gate"] = layer.shared.share
    for mlp, (gate_up, down) in mlps.items():
        weights |= {f"{mlp}.gate_proj": gate_up[0::2], f"{mlp}.up_proj": gate_up[1::2], f"{mlp}.down_proj": down}
    named = {f"{name}.weight": tensor for name, tensor in weights.items()} | others
    return {name: tensor for name, tensor in named.items() if tensor is not None}


def _projections(shape: Shape, is_delta: bool) -> tuple[dict[str, int], str]:
    """The parts of `qkv` with their widths, and the name of `out`."""
    if is_delta and shape.delta:
        widths = zip("qkvz", [*shape.delta.widths, shape.delta.widths[2]], strict=True)
        return {f"linear_attn.in_proj_{x}": width for x, width in widths}, "linear_attn.out_proj"
    heads = {"q": shape.heads, "k": shape.kv_heads, "v": shape.kv_heads, "g": shape.heads * shape.attention_gate}
    return {f"self_attn.{x}_proj": count * shape.head_dim for x, count in heads.items() if count}, "self_attn.o_proj"
