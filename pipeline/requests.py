"""Rows as the engine takes them."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from batchgen.engine.request import Grammar, Requests, Sampling
from batchgen.pipeline.answers.choices import Labels
from batchgen.pipeline.answers.thinking import Thinking, Thoughts
from batchgen.pipeline.model.files import Model
from batchgen.pipeline.model.tokenizer import TOKEN_BYTES
from batchgen.pipeline.rows.row import Row
from batchgen.pipeline.settings.grammars import regex_grammar, schema_grammar, with_control_tokens_as_text
from batchgen.pipeline.settings.values import Settings

COLDEST = 1e-5  # dividing by less can overflow, and is greedy in all but name


def scores_labels(row: Row) -> bool:
    """Whether the row's request has a sample for each label. One that thinks first gets such a request afterwards."""
    return bool(row.settings.choices) and row.thinking != Thinking.OPEN


def _without_seed(settings: Settings) -> Settings:
    """Rows that differ only in their seeds can share one `Sampling`."""
    return settings if settings.seed is None else settings._replace(seed=None)


class RequestMaker:
    def __init__(self, model: Model, seed: int, cache_output: bool) -> None:
        self._model, self._seed, self._cache_output = model, seed, cache_output
        self._sampling = lru_cache(256)(self._make_sampling)  # rows that share one object also share its pickle

    def make(self, rows: Sequence[Row], first_id: int) -> Requests:
        prompts = [self._prompt(row) for row in rows]
        return Requests(
            ids=np.arange(first_id, first_id + len(rows), dtype=np.int64),
            tokens=np.frombuffer(bytearray().join(prompts), np.int32),
            offsets=np.cumsum([0, *map(len, prompts)], dtype=np.int64) // TOKEN_BYTES,
            seeds=np.frombuffer(bytearray().join([self.seed(row) for row in rows]), "<u8"),
            sampling=[self._sampling(_without_seed(row.settings), row.thinking, row.scored) for row in rows],
            samples=[range(len(row.scored)) if scores_labels(row) else row.samples for row in rows],
        )

    def seed(self, row: Row) -> bytes:
        name = f"{self._seed} {row.row} {row.source}" if row.settings.seed is None else str(row.settings.seed)
        return hashlib.blake2b(name.encode(), digest_size=8).digest()

    def _prompt(self, row: Row) -> bytes:
        # In a decoder, the first token's state depends on no other.
        is_first = row.settings.task == "embed" and self._model.pooling.mode == "cls"
        return row.tokens[:TOKEN_BYTES] if is_first else row.tokens

    def _make_sampling(self, settings: Settings, thinking: Thinking, scored: Labels) -> Sampling:
        if settings.task == "embed":
            mode = self._model.pooling.mode
            return Sampling(1, pooling="last" if mode == "cls" else mode)
        if settings.task == "score":
            return Sampling(1, logprobs=1, forced=scored)
        if settings.choices and thinking != Thinking.OPEN:
            return Sampling(1, logprobs=settings.logprobs or 0, forced=scored)
        sampling, thoughts = self._generating(settings), Thoughts.of(self._model.tokenizer)
        if settings.choices and thoughts:
            stops = self._model.end_tokens | {thoughts.end}
            return replace(sampling, stop_token_ids=stops, watched=False, cache_output=True)
        if settings.has_grammar:
            grammar = self._grammar(settings, thinking, thoughts)
            return replace(sampling, grammar=grammar, stop_token_ids=sampling.stop_token_ids | self._model.end_tokens)
        return sampling

    def _generating(self, settings: Settings) -> Sampling:
        model = self._model
        stop_ids = set(settings.stop_token_ids) | (frozenset() if settings.ignore_eos else model.end_tokens)
        if model.tokenizer:
            # A special token is never in the decoded text, so as a stop string it would never be found.
            stop_ids.update(token for token in map(model.tokenizer.special_id, settings.stop) if token is not None)
        return Sampling(
            max_tokens=settings.max_tokens,
            temperature=settings.temperature if settings.temperature >= COLDEST else 0.0,
            top_k=settings.top_k if settings.top_k < model.vocab_size else 0,
            top_p=settings.top_p,
            min_p=settings.min_p,
            stop_token_ids=frozenset(stop_ids),
            watched=bool(settings.stop),
            repetition_penalty=settings.repetition_penalty,
            frequency_penalty=settings.frequency_penalty,
            presence_penalty=settings.presence_penalty,
            logit_bias=settings.logit_bias,
            min_tokens=settings.min_tokens,
            logprobs=settings.logprobs,
            cache_output=self._cache_output,
        )

    def _grammar(self, settings: Settings, thinking: Thinking, thoughts: Thoughts | None) -> Grammar:
        if settings.json_schema is None:
            source = regex_grammar(settings.regex or "")
        else:
            source = schema_grammar(settings.json_schema, after_thinking=thinking != Thinking.NO)
        assert self._model.tokenizer
        source = with_control_tokens_as_text(source, self._model.tokenizer)
        ends = tuple(sorted(self._model.end_tokens))
        if not thoughts or thinking == Thinking.NO:
            return Grammar(source, ends)
        return Grammar(source, ends, thinking == Thinking.OPEN, thoughts.start, thoughts.end)
