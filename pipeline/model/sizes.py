"""The few numbers that the pipeline needs from a model's config, wherever its family keeps them."""

from dataclasses import dataclass
from typing import Any

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions", "seq_length")


@dataclass(frozen=True)
class Sizes:
    vocab: int | None
    context: int | None  # by default
    rope_changes: bool  # in a longer context than that, for every token


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """A multimodal model nests its text model's."""
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def read_sizes(text: dict[str, Any]) -> Sizes:
    context = next(filter(None, (_count(text.get(key)) for key in _CONTEXT_KEYS)), None)
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    changes = False
    for each in (rope, *(rope.values() if isinstance(rope, dict) else ())):  # it may be given by layer type
        kind = each.get("rope_type", each.get("type")) if isinstance(each, dict) else None
        # Phi-3's first configs have two other names for LongRoPE.
        if kind in ("longrope", "su") or (kind == "yarn" and "long_factor" in each):
            original = (_count(place.get("original_max_position_embeddings")) for place in (text, each))
            context, changes = next(filter(None, original), context), True
        changes |= kind == "dynamic"
    return Sizes(_count(text.get("vocab_size")), context, changes)


def _count(value: Any) -> int | None:
    return value if isinstance(value, int) and value > 0 else None
