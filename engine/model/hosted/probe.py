"""Learns what each layer asks of attention, and checks that tokens meet nowhere else. Random weights suffice."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from batchgen.engine.attention.heads import Heads
from batchgen.engine.model.hosted.config import Unsupported
from batchgen.engine.model.hosted.halves import Halves
from batchgen.engine.model.hosted.plug import IMPLEMENTATION, call_plug

WITH_MASKS = "batchgen_probe"
TOKENS = 32
MAX_HEAD_DIM = 512
# What these say is in the mask too, or has no bearing on the result.
IGNORED = ("sliding_window", "is_causal", "position_ids", "cache_position", "use_cache", "return_dict")


@dataclass(frozen=True)
class _Mask:
    """Stands in for a causal mask. A family that computes with its mask fails on it, and is refused."""

    window: int

    def __getitem__(self, index: tuple[slice, ...]) -> "_Mask":
        """Gemma 4 cuts out the queries that get logits, which here are all of them."""
        if not all(isinstance(part, slice) and not (part.start or part.stop or part.step) for part in index):
            raise TypeError("a part of a _Mask")
        return self


def _describe_mask(
    mask_function: Callable[..., Tensor], q_length: int, device: torch.device, **options: Any
) -> _Mask | None:
    """None for a mask of any other kind. Some families make masks that no layer uses."""
    if options.get("use_vmap"):  # which transformers sets for a family's own pattern
        return None
    index, window = torch.arange(q_length, device=device), options.get("local_size") or 0
    back = index[:, None] - index
    seen = mask_function(index[0], index[0], index[:, None], index[None])
    return _Mask(window) if (seen == (back >= 0) & (back < (window or q_length))).all() else None


AttentionInterface.register(WITH_MASKS, call_plug)
AttentionMaskInterface.register(WITH_MASKS, _describe_mask)


@dataclass(frozen=True)
class _Call:
    q: Tensor  # [1, heads, tokens, dim]
    k: Tensor
    v: Tensor
    mask: Any
    options: dict[str, Any]


class _Recorder(list[_Call]):
    """An attention in which each token sees only itself."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any) -> Tensor:
        self.append(_Call(q, k, v, attention_mask, options))
        return v.repeat_interleave(q.shape[1] // v.shape[1], 1).transpose(1, 2).contiguous()

    def by_token(self) -> list[Tensor]:
        return [x[0].transpose(0, 1).flatten(1) for call in self for x in (call.q, call.k, call.v)]


@torch.no_grad()
def probe(halves: Halves, context: int) -> tuple[Heads, ...]:
    """Runs one sequence as transformers would, then half of its tokens as a step would, in other company."""
    model, embedding = halves.model, halves.model.get_input_embeddings().weight
    count = min(TOKENS, context)
    index = torch.arange(count, device=embedding.device)
    ids = (index + 10) % len(embedding)
    halves.plug.attend = alone = _Recorder()
    model.config._attn_implementation = WITH_MASKS
    try:
        logits = model(input_ids=ids[None], use_cache=False).logits[0]
    except (AttributeError, TypeError) as error:
        if _Mask.__name__ not in str(error):
            raise
        raise Unsupported("it works on its mask outside transformers' attention interface") from None
    if not alone:
        raise Unsupported("it does not use transformers' attention interface")
    layers = tuple(_heads(call, alone[:layer], count, context) for layer, call in enumerate(alone))

    model.config._attn_implementation = IMPLEMENTATION
    packed, source, kept = _Recorder(), index.flip(0), index % 2 == 0
    states = halves.states(ids[source] * kept, torch.where(kept, source, context - 1), packed)
    ours, theirs = [*packed.by_token(), halves.logits(states.to(embedding.dtype))], [*alone.by_token(), logits]
    if not all(x.isfinite().all() for x in theirs):
        raise Unsupported(f"it computes NaN or infinity in {embedding.dtype}")
    tolerance = 1e-4 if embedding.dtype == torch.float32 else 0.03
    errors = (_error(mine[kept], other[source[kept]]) for mine, other in zip(ours, theirs, strict=True))
    if len(ours) != len(theirs) or not all(error < tolerance for error in errors):
        raise Unsupported("outside attention, a token's result depends on more than its id and its position")
    return layers


def _error(ours: Tensor, theirs: Tensor) -> float:
    """Leaves out the worst tokens, since rounding alone can send one to another expert."""
    errors = (ours.float() - theirs.float()).norm(dim=1) / theirs.float().norm(dim=1).clamp(min=1e-20)
    return float(errors.quantile(0.75))


def _heads(call: _Call, earlier: list[_Call], tokens: int, context: int) -> Heads:
    options = dict(call.options)
    scale, cap, sinks = (options.pop(name, None) for name in ("scaling", "softcap", "s_aux"))
    for name, value in options.items():
        if name not in IGNORED and (isinstance(value, Tensor) or value):
            raise Unsupported(f"its attention takes {name}")
    if not isinstance(call.mask, _Mask):
        raise Unsupported("its attention is bidirectional, or has a mask or a bias of its own")
    if any((x.shape[0], x.shape[2]) != (1, tokens) for x in (call.q, call.k, call.v)):
        raise Unsupported("its attention does not have one query, key and value for each token")
    dim = max(call.q.shape[3], call.v.shape[3])
    if dim > MAX_HEAD_DIM:
        raise Unsupported(f"its heads have a size of {dim}, and the most is {MAX_HEAD_DIM}")
    return Heads(
        count=call.q.shape[1],
        kv_count=call.k.shape[1],
        dim=dim,
        scale=call.q.shape[3] ** -0.5 if scale is None else float(scale),
        window=call.mask.window if call.mask.window < context else 0,
        cap=float(cap or 0),
        sinks=sinks is not None,
        reads=next((layer for layer, other in enumerate(earlier) if other.k is call.k and other.v is call.v), None),
    )
