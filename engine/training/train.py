"""From examples to a trained head: what is held out, the head's design, and its config in speculators' layout."""

import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from batchgen.engine.model.families import architecture_of, rope_settings
from batchgen.engine.request import EngineError
from batchgen.engine.speculation.head import Head
from batchgen.engine.speculation.head_config import LAYER_IDS, parse_head_config, target_config
from batchgen.engine.speculation.layouts import empty_head
from batchgen.engine.training.acceptance import Acceptance, measure_acceptance
from batchgen.engine.training.fit import TURN_WEIGHTS, fit
from batchgen.engine.training.target import MARGIN, MAX_LENGTH, Example, Target

DRAFT_VOCABULARY = 8192  # an output matrix for every token would cost several times as much as the layer
MAX_HELD_OUT = 500  # prompts; with fewer than ten times as many, a tenth of them
# cuDNN's attention is left out because it builds a plan for each new shape, and batches have many.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Trained:
    head: Head
    config: dict[str, Any]
    acceptance: Acceptance  # on the held-out rows


def train_head(
    target: Target,
    name: str,
    config: dict[str, Any],
    examples: Sequence[Example],
    seconds: float,
    say: Callable[[str], None],
) -> Trained:
    """`name` and `config` are the target's. It may read the examples for about as long again as the head trains."""
    training, held_out = _split(examples)
    outputs = np.concatenate([tokens[prompt_length:] for tokens, prompt_length in training])
    counts = np.bincount(outputs, minlength=len(target.embedding))
    frequent = np.sort(np.argsort(-counts, kind="stable")[:DRAFT_VOCABULARY])
    ids = torch.from_numpy(frequent).to(target.device)

    saved = _head_config(name, config, target.taps, len(ids))
    output = target.output[ids] * target.logit_scale
    # The head starts out reading a state as the target does, last norm included, but with less confidence.
    start = 0.5 * output.float() * target.norm.float()
    head = empty_head(parse_head_config(name, saved, config), target.embedding, start, MAX_LENGTH + MARGIN)
    head = replace(head, target_ids=ids.int() if len(ids) < len(counts) else None)

    with sdpa_kernel(BACKENDS):
        began = time.monotonic()
        batches, unseen = target.read(training, seconds), target.read(held_out, seconds / 4)
        rows, tokens = sum(len(b.ids) for b in batches), int(sum(b.is_output.sum() for b in batches))
        say(f"The model read {rows:,} results with {tokens:,} output tokens in {time.monotonic() - began:.0f} s.")
        say(f"The head drafts {len(ids):,} tokens, which make up {counts[frequent].sum() / len(outputs):.1%} of them.")
        say(f"Training for {seconds:.0f} s.")
        head, steps = fit(head, output, batches, _clock(seconds))
        say(f"Took {steps:,} steps, which is {steps / len(batches):.1f} passes over the results.")
        return Trained(head, saved, measure_acceptance(head, unseen))


def _clock(seconds: float) -> Iterator[float]:
    start = time.monotonic()
    while (elapsed := time.monotonic() - start) < seconds:
        yield elapsed / seconds


def _split(examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """By prompt, so that neither a row's samples nor a repeated row fall on both sides."""
    # An output's first token comes from the prompt's own step, so one of a single token has nothing to draft.
    cut = [example._replace(tokens=example.tokens[:MAX_LENGTH]) for example in examples]
    usable = [example for example in cut if len(example.tokens) > example.prompt_length + 1]
    hashes = [zlib.crc32(tokens[:prompt_length].tobytes()) for tokens, prompt_length in usable]
    distinct = sorted(set(hashes))
    if len(distinct) < 10:
        raise EngineError(
            f"training needs results for at least 10 different prompts of under {MAX_LENGTH - 1:,} tokens, "
            f"each with 2 or more output tokens; this run has {len(distinct)}"
        )
    bound = distinct[min(len(distinct) // 10, MAX_HELD_OUT)]
    pairs = list(zip(usable, hashes, strict=True))
    return [example for example, key in pairs if key >= bound], [example for example, key in pairs if key < bound]


def _head_config(name: str, target: dict[str, Any], taps: tuple[int, ...], draft_vocabulary: int) -> dict[str, Any]:
    """One Llama layer of the target's sizes. The norms keep each state near one scale, which allows a high rate."""
    text = target_config(target)
    hidden, heads = text["hidden_size"], text["num_attention_heads"]
    inner, rope = text.get("intermediate_size"), rope_settings(text)
    return {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": len(TURN_WEIGHTS)}],
            "verifier": {"name_or_path": name, "architectures": [architecture_of(target)]},
        },
        "transformer_layer_config": {
            "model_type": "llama",
            "num_hidden_layers": 1,
            "hidden_size": hidden,
            "intermediate_size": inner if isinstance(inner, int) else 3 * hidden,
            "num_attention_heads": heads,
            "num_key_value_heads": text.get("num_key_value_heads") or heads,
            "head_dim": text.get("head_dim") or hidden // heads,
            "vocab_size": text["vocab_size"],
            "rms_norm_eps": text.get("rms_norm_eps") or 1e-6,
            "max_position_embeddings": text.get("max_position_embeddings") or MAX_LENGTH,
            "rope_parameters": {"rope_type": "default", "rope_theta": rope.get("full_attention", rope)["rope_theta"]},
        },
        "draft_vocab_size": draft_vocabulary,
        LAYER_IDS: list(taps),
        "fc_norm": True,
        "norm_before_residual": True,
        "norm_output": True,
        "dtype": "bfloat16",
    }
