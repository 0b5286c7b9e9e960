"""The columns of a result."""

from collections.abc import Collection, Sequence

import pyarrow as pa

KEY = pa.schema([("source", pa.string()), ("row", pa.int64()), ("sample", pa.int32())])
OVERFLOW = "_overflow"  # it goes with the copied columns, which `export` takes from the input itself

_TOOL_CALL = pa.struct([("name", pa.string()), ("arguments", pa.string())])
_TOKEN_LOGPROB = pa.struct([("id", pa.int32()), ("token", pa.string()), ("logprob", pa.float32())])
_FLOATS = pa.list_(pa.float32())
# By task, the columns between the input's and `finish_reason`.
_ANSWERS = {
    "generate": [("output", pa.string()), ("reasoning", pa.string())],
    "score": [("logprob", pa.float64()), ("token_logprobs", _FLOATS), ("is_greedy", pa.bool_())],
    "embed": [("embedding", _FLOATS)],
}


def result_schema(
    carried: pa.Schema,
    token_ids: bool = False,
    parsed: pa.DataType | None = None,
    task: str = "generate",
    batch_lines: bool = False,
) -> pa.Schema:
    """The schema of every part. `carried` holds the input's id and kept columns, under the input's names."""
    details = [
        ("tool_calls", pa.list_(_TOOL_CALL)),
        ("choice_probs", pa.map_(pa.string(), pa.float32())),
        *([("parsed", parsed)] if parsed is not None else []),
        *([("output_token_ids", pa.list_(pa.int32()))] if token_ids else []),
        ("logprobs", _FLOATS),
        ("top_logprobs", pa.list_(pa.list_(_TOKEN_LOGPROB))),
        *([("logprob_tokens", pa.list_(pa.string())), *_ANSWERS["embed"]] if batch_lines else []),
    ]
    generated = [
        *_ANSWERS[task],
        ("finish_reason", pa.string()),
        ("prompt_tokens", pa.int32()),
        ("output_tokens", pa.int32()),
        ("error", pa.string()),
        *(details if task == "generate" else []),
        ("truncated", pa.bool_()),
    ]
    names = input_names(carried.names, ours=[*KEY.names, *(name for name, _ in generated)])
    return pa.schema([*KEY, *zip(names, carried.types, strict=True), *generated])


def has_overflow(schema: pa.Schema, carried: Collection[str]) -> bool:
    return OVERFLOW in schema.names and OVERFLOW not in carried


def generated_fields(schema: pa.Schema) -> list[pa.Field]:
    """The columns of a result that are neither its key nor carried over from the input."""
    end = schema.get_field_index("finish_reason")
    answer = next(columns for columns in _ANSWERS.values() if columns[-1][0] == schema.names[end - 1])
    return list(schema)[end - len(answer) :]


def input_names(names: Sequence[str], ours: Collection[str]) -> list[str]:
    """What the input's columns are called beside ours."""
    taken, renamed = {*ours, *names}, []
    for name in names:
        if name in ours:
            while name in taken:  # an earlier run's output may have both `output` and `input_output`
                name = f"input_{name}"
            taken.add(name)
        renamed.append(name)
    return renamed


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Orders and casts the columns by name. Those left out are null."""
    given = dict(zip(table.column_names, table.columns, strict=True))
    if unknown := given.keys() - set(schema.names):
        raise ValueError(f"Columns outside the schema: {sorted(unknown)}")
    columns = [given[field.name] if field.name in given else pa.nulls(len(table), field.type) for field in schema]
    return pa.Table.from_arrays(columns, schema=schema)
