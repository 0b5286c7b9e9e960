"""Rows as the engine takes them."""

import hashlib
from collections.abc import Sequence

import numpy as np

from batchgen.engine.request import Requests, Sampling
from batchgen.pipeline.model.files import Model
from batchgen.pipeline.rows import Row
from batchgen.pipeline.settings import Settings

_COLDEST = 1e-5  # dividing by less can overflow, and is greedy in all but name


def to_requests(rows: Sequence[Row], first_id: int, model: Model, seed: int) -> Requests:
    sampling = {settings: _sampling(settings, model) for settings in {row.settings for row in rows}}
    return Requests(
        ids=np.arange(first_id, first_id + len(rows), dtype=np.int64),
        tokens=np.frombuffer(bytearray().join([row.tokens for row in rows]), np.int32),
        offsets=np.cumsum([0, *(row.prompt_tokens for row in rows)], dtype=np.int64),
        seeds=np.frombuffer(bytearray().join([_seed(row, seed) for row in rows]), "<u8"),
        sampling=[sampling[row.settings] for row in rows],
        samples=[row.samples for row in rows],
    )


def _seed(row: Row, run_seed: int) -> bytes:
    name = f"{run_seed} {row.row} {row.source}" if row.settings.seed is None else str(row.settings.seed)
    return hashlib.blake2b(name.encode(), digest_size=8).digest()


def _sampling(settings: Settings, model: Model) -> Sampling:
    stop_ids = set(settings.stop_token_ids) | (frozenset() if settings.ignore_eos else model.end_tokens)
    if model.tokenizer:
        # A special token is never in the decoded text, so as a stop string it would never be found.
        stop_ids.update(token for token in map(model.tokenizer.special_id, settings.stop) if token is not None)
    return Sampling(
        max_tokens=settings.max_tokens,
        temperature=settings.temperature if settings.temperature >= _COLDEST else 0.0,
        top_k=settings.top_k if settings.top_k < model.vocab_size else 0,
        top_p=settings.top_p,
        min_p=settings.min_p,
        stop_token_ids=frozenset(stop_ids),
        watched=bool(settings.stop),
    )
