"""The RoPE table. transformers has these formulas too, but importing them doubles a warm start."""

import math
from typing import Any

import torch
from torch import Tensor

from batchgen.engine.model.families import rope_settings


def rope_table(
    config: dict[str, Any], head_dim: int, positions: int, device: torch.device, layer_type: str = "full_attention"
) -> Tensor:
    """[positions, the part of a head that turns] in float32: the cosines, then the sines."""
    rope = rope_settings(config, layer_type)
    head_dim = int(head_dim * rope["partial_rotary_factor"])
    kind, theta, trained = rope["rope_type"], rope["rope_theta"], rope["original_max_position_embeddings"]
    pairs = torch.arange(head_dim // 2)
    frequencies = 1 / theta ** (2 * pairs / head_dim)
    factor, gain = rope.get("factor") or config["max_position_embeddings"] / trained, 1.0
    # Each kind of scaling slows a share of each frequency down by `factor`.
    if kind == "llama3":
        turns, low, high = trained * frequencies / math.tau, rope["low_freq_factor"], rope["high_freq_factor"]
        slowed = ((high - turns) / (high - low)).clamp(0, 1)
    elif kind == "yarn":
        first, last = (
            head_dim / 2 * math.log(trained / (turns * math.tau), theta)
            for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
        )
        if rope.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_dim - 1)
        slowed = ((pairs - first) / (last - first or 0.001)).clamp(0, 1)
        gain = rope.get("attention_factor") or 1 + 0.1 * math.log(max(factor, 1))
    else:
        slowed = torch.tensor(float(kind == "linear"))
    frequencies = frequencies / factor * slowed + frequencies * (1 - slowed)
    angles = torch.arange(positions, device=device)[:, None] * frequencies.to(device)
    return torch.cat([angles.cos(), angles.sin()], 1) * gain
