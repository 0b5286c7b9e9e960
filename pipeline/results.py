"""Completions as rows of the output."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from batchgen.pipeline.completions import Completion
from batchgen.pipeline.input.types import stored_type, to_array
from batchgen.pipeline.output.schema import KEY, result_schema


class ResultTables:
    def __init__(self, carried: Sequence[str], types: Mapping[str, pa.DataType], token_ids: bool) -> None:
        """`carried` names the cells of `Row.carried`, and `types` has those that the input really holds."""
        self._carried = [(index, types[name]) for index, name in enumerate(carried) if name in types]
        self._token_ids = token_ids
        stored = pa.schema([(name, stored_type(types[name])) for name in carried if name in types])
        self.schema = result_schema(stored, token_ids)

    def build(self, completions: Sequence[Completion]) -> pa.Table:
        """The columns left out are null."""
        rows, samples, reasons, tokens, texts, errors = zip(*completions, strict=True)
        lengths = list(map(len, tokens))
        values = {
            "source": [row.source for row in rows],
            "row": [row.row for row in rows],
            "sample": samples,
            "output": texts,
            "finish_reason": reasons,
            "prompt_tokens": [row.prompt_tokens for row in rows],
            "output_tokens": lengths,
            "error": errors,
            "truncated": [row.truncated for row in rows],
        }
        columns = {name: pa.array(cells, self.schema.field(name).type) for name, cells in values.items()}
        for name, (index, kind) in zip(self.schema.names[len(KEY) :], self._carried, strict=False):
            columns[name] = to_array([row.carried[index] for row in rows], kind)
        if self._token_ids:
            offsets = pa.array(np.cumsum([0, *lengths], dtype=np.int32))
            failed = pa.array([reason == "error" for reason in reasons])
            columns["output_token_ids"] = pa.ListArray.from_arrays(offsets, np.concatenate(tokens), mask=failed)
        return pa.table(columns)
