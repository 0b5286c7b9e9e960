"""Completions as rows of the output."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from batchgen.pipeline.answers.completion import Completion
from batchgen.pipeline.answers.logprobs import LogprobColumns, lists, score_columns
from batchgen.pipeline.answers.parsed import Parsed
from batchgen.pipeline.errors import UsageError
from batchgen.pipeline.input.types import stored_type, to_array
from batchgen.pipeline.model.files import Model
from batchgen.pipeline.output.overflow import Overflow
from batchgen.pipeline.output.schema import KEY, OVERFLOW, result_schema
from batchgen.pipeline.rows.row import Row, RowOptions
from batchgen.pipeline.settings.batch_lines import may_hold_lines


class ResultTables:
    def __init__(
        self,
        model: Model,
        options: RowOptions,
        token_ids: bool,
        types: Mapping[str, pa.DataType],
        overflow: Overflow | None = None,
    ) -> None:
        """`types` are those of the census. With `overflow` it was a sample, so the rest may hold anything."""
        if overflow and OVERFLOW in options.carried:
            raise UsageError(f"--keep cannot copy a column called `{OVERFLOW}` from large JSONL. `export` joins it.")
        self._model, self._defaults, self._token_ids = model, options.defaults, token_ids
        self._carried, self._overflow = options.carried, overflow
        self._types = {name: types[name] for name in options.carried if name in types}
        self._parsed = Parsed(options.defaults.json_schema) if options.defaults.json_schema else None
        self._logprobs = LogprobColumns(model)
        self._batch_lines = options.takes_lines and (bool(overflow) or may_hold_lines(types))
        stored = [(name, stored_type(kind)) for name, kind in self._types.items()]
        stored += [(OVERFLOW, pa.string())] if overflow else []
        parsed = self._parsed.type if self._parsed else None
        self.schema = result_schema(pa.schema(stored), token_ids, parsed, options.defaults.task, self._batch_lines)

    def build(self, completions: Sequence[Completion]) -> pa.Table:
        """The columns left out are null."""
        rows = [each.row for each in completions]
        values: dict[str, Sequence[object]] = {
            "source": [row.source for row in rows],
            "row": [row.row for row in rows],
            "sample": [each.sample for each in completions],
            "finish_reason": [each.finish_reason for each in completions],
            "prompt_tokens": [row.prompt_tokens for row in rows],
            "output_tokens": [len(each.tokens) for each in completions],
            "error": [each.error for each in completions],
            "truncated": [row.truncated for row in rows],
        }
        columns = self._arrays(values)
        columns.update(zip(self.schema.names[len(KEY) :], self._copied(rows), strict=False))
        if self._defaults.task == "score":
            columns |= score_columns(completions)
        elif self._defaults.task == "generate":
            columns |= self._generated(completions)
        if any(each.embedding is not None for each in completions):
            columns["embedding"] = self._embeddings(completions)
        return pa.table(columns)

    def _copied(self, rows: Sequence[Row]) -> list[pa.Array]:
        cells = {name: [row.carried[index] for row in rows] for index, name in enumerate(self._carried)}
        misfits = [self._overflow.take_misfits(rows, cells)] if self._overflow else []
        return [*(to_array(cells[name], kind) for name, kind in self._types.items()), *misfits]

    def _generated(self, completions: Sequence[Completion]) -> dict[str, pa.Array]:
        columns = self._arrays(
            {
                "output": [each.text for each in completions],
                "reasoning": [each.reasoning for each in completions],
                "tool_calls": [each.tool_calls for each in completions],
                "choice_probs": [_choice_probs(each) for each in completions],
            }
        )
        if self._parsed:
            columns["parsed"] = self._parsed.array([each.text if self._fits(each) else None for each in completions])
        if self._token_ids:
            columns["output_token_ids"] = lists([None if each.error else each.tokens for each in completions], np.int32)
        return columns | self._logprobs.build(completions, with_tokens=self._batch_lines)

    def _fits(self, completion: Completion) -> bool:
        """Whether its output is a whole value of the job's schema. A row may have a constraint of its own."""
        return completion.finish_reason == "stop" and completion.row.settings.json_schema == self._defaults.json_schema

    def _embeddings(self, completions: Sequence[Completion]) -> pa.Array:
        vectors = np.stack([each.embedding for each in completions if each.embedding is not None])
        if self._model.pooling.normalize:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        each_vector = iter(vectors)
        return lists([None if each.embedding is None else next(each_vector) for each in completions], np.float32)

    def _arrays(self, values: Mapping[str, Sequence[object]]) -> dict[str, pa.Array]:
        return {name: pa.array(cells, self.schema.field(name).type) for name, cells in values.items()}


def _choice_probs(completion: Completion) -> list[tuple[str, float]] | None:
    if completion.shares is None:
        return None
    return list(zip(completion.row.settings.choices or (), completion.shares.tolist(), strict=True))
