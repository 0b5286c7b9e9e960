"""Log-probabilities as columns, with no Python for a token."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from batchgen.pipeline.answers.completion import Completion
from batchgen.pipeline.model.files import Model


def lists(arrays: Sequence[NDArray[Any] | None], dtype: type[np.generic]) -> pa.ListArray:
    """A list for each array, and null for None."""
    values = np.concatenate([np.empty(0, dtype), *(array for array in arrays if array is not None)])
    return _grouped(pa.array(values), arrays)


def score_columns(completions: Sequence[Completion]) -> dict[str, pa.Array]:
    scored = [(each.tokens, each.logprobs) for each in completions if each.logprobs]
    if not scored:
        return {}
    chosen = lists([each.logprobs.chosen if each.logprobs else None for each in completions], np.float32)
    starts = np.cumsum([0, *(len(tokens) for tokens, _ in scored[:-1])])
    likeliest = np.concatenate([logprobs.top_ids[:, 0] for _, logprobs in scored])
    is_likeliest = likeliest == np.concatenate([tokens for tokens, _ in scored])
    places = pa.array(np.cumsum(np.asarray(chosen.is_valid())) - 1, mask=np.asarray(chosen.is_null()))
    return {
        "logprob": pa.array(np.add.reduceat(chosen.values.to_numpy(), starts, dtype=np.float64)).take(places),
        "token_logprobs": chosen,
        "is_greedy": pa.array(np.logical_and.reduceat(is_likeliest, starts)).take(places),
    }


class LogprobColumns:
    def __init__(self, model: Model) -> None:
        self._model = model

    def build(self, completions: Sequence[Completion], with_tokens: bool) -> dict[str, pa.Array]:
        records = [each.logprobs for each in completions if each.logprobs]
        if not records:
            return {}
        chosen = [each.logprobs.chosen if each.logprobs else None for each in completions]
        ids = pa.array(np.concatenate([record.top_ids.ravel() for record in records]))
        values = np.concatenate([record.top_values.ravel() for record in records])
        top = pa.StructArray.from_arrays([ids, self._texts.take(ids), values], ["id", "token", "logprob"])
        lengths, widths = np.array([record.top_ids.shape for record in records]).T
        by_token = pa.ListArray.from_arrays(_offsets(np.repeat(widths, lengths)), top)
        columns = {"logprobs": lists(chosen, np.float32), "top_logprobs": _grouped(by_token, chosen)}
        if with_tokens:
            tokens = np.concatenate([each.tokens for each in completions if each.logprobs])
            columns["logprob_tokens"] = _grouped(self._texts.take(tokens), chosen)
        return columns

    @cached_property
    def _texts(self) -> pa.Array:
        texts = self._model.token_texts
        return pa.array(texts, pa.string()) if texts else pa.nulls(self._model.vocab_size, pa.string())


def _grouped(values: pa.Array, like: Sequence[NDArray[Any] | None]) -> pa.ListArray:
    offsets = _offsets([0 if array is None else len(array) for array in like])
    return pa.ListArray.from_arrays(offsets, values, mask=pa.array([array is None for array in like]))


def _offsets(lengths: Sequence[int] | NDArray[np.integer]) -> pa.Array:
    return pa.array(np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]), pa.int32())
