"""The id and kept columns, whose type must be the same in every part."""

import datetime
import decimal
import json
import subprocess
import uuid

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests import standin


def records(**columns):
    return [
        {"prompt_token_ids": [1]} | dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
    ]


def test_every_part_has_the_schema_that_the_last_line_calls_for(run_job, write_input, tmp_path):
    rows = [{"prompt_token_ids": [1], "id": number, "pad": "x" * 1000} for number in range(3000)]
    path = write_input("in.jsonl", [*rows, {"prompt_token_ids": [], "id": "last", "custom_id": 1}])
    assert run_job(path, "--limit", 10).code == 0
    outcome = run_job(path)
    schemas = [pq.read_schema(part) for part in (tmp_path / "out").glob("*.parquet")]
    assert len(schemas) >= 3 and all(schema.equals(schemas[0]) for schema in schemas)
    assert outcome.column("id") == [*map(str, range(3000)), '"last"']
    assert outcome.column("custom_id") == [*[None] * 3000, 1]


def test_shards_are_aligned_by_name(run_job, write_input, tmp_path):
    write_input("data/a.parquet", pa.table({"id": pa.array([1], pa.int8()), "prompt_token_ids": [[1]], "tag": [7]}))
    write_input("data/b.parquet", pa.table({"tag": ["x"], "score": [1], "prompt_token_ids": [[1]], "ID": [2**40]}))
    write_input("data/c.jsonl", records(score=[0.5], output=["theirs"]))
    outcome = run_job(tmp_path / "data", "--keep", "tag,score", "--keep", "output")
    assert outcome.table.select(["id", "tag", "score", "input_output"]).to_pydict() == {
        "id": [1, 2**40, None],
        "tag": ["7", '"x"', None],
        "score": [None, 1.0, 0.5],
        "input_output": [None, None, "theirs"],
    }


@pytest.mark.parametrize("form", ["parquet", "escaped", "utf-8"])
@pytest.mark.parametrize("first", ["id", "tag", "prompt_token_ids"])
def test_a_byte_order_mark_in_a_name_makes_no_difference(run_job, command_line, write_input, tmp_path, form, first):
    plain = {"id": 7, "tag": "x", "prompt_token_ids": [1]}
    record = {"\ufeff" * (name == first) + name: value for name, value in plain.items()}
    line = json.dumps(record, ensure_ascii=form == "escaped").encode()
    path = write_input("in", pa.Table.from_pylist([record]) if form == "parquet" else line + b"\n")
    (row,) = run_job(path, "--keep", "tag").rows
    assert (row["id"], row["tag"], row["error"]) == (7, "x", None)
    assert command_line("export", "out", "all.jsonl").code == 0
    assert json.loads((tmp_path / "all.jsonl").read_text()).items() >= record.items()


def test_a_missing_column_shows_what_is_invisible_in_the_others(run_job, write_input):
    outcome = run_job(write_input("in.parquet", pa.table({"prompt\u200b": ["a"], "id": [1]})))
    assert outcome.code == 2 and r"Its columns are 'prompt\u200b', 'id'." in outcome.text


def test_json_values_keep_their_types(run_job, write_input):
    columns = {
        "id": [2**63 - 1, -1],
        "day": ["2024-01-02", "2024-01-03"],
        "nested": [{"a": [1], "b": {"c": "d"}}, {"a": [], "b": None}],
        "huge": [2**64, 1],
        "empty": [{}, {}],
        "nothing": [None, None],
    }
    table = run_job(write_input("in.jsonl", records(**columns)), "--keep", ",".join(columns)).table
    assert table.select(list(columns)).to_pydict() == columns | {"huge": [str(2**64), "1"], "empty": ["{}", "{}"]}


def test_parquet_values_come_through_a_spill_unchanged(write_input, shape_model, tmp_path):
    kept = pa.table(
        {
            "id": pa.array([uuid.UUID(int=1).bytes, None], pa.uuid()),
            "when": pa.array([1_700_000_000_123_456_789, None], pa.timestamp("ns", "Europe/Paris")),
            "naive": pa.array([1_700_000_000_123, None], pa.timestamp("ms")),
            "day": [datetime.date(2024, 1, 2), None],
            "took": pa.array([1_500_000_001, None], pa.duration("ns")),
            "price": [decimal.Decimal("1.10"), None],
            "blob": [b"\xff", None],
            "big": pa.array([2**64 - 1, None], pa.uint64()),
            "small": pa.array([0.1, None], pa.float32()),
            "pairs": pa.array([[("a", 1)], None], pa.map_(pa.string(), pa.int32())),
            "events": pa.array([[{"at": 1_000_000_001}], None], pa.list_(pa.struct({"at": pa.timestamp("ns")}))),
        }
    )
    others = {"label": pa.array(["a", None]).dictionary_encode(), "document": pa.array(['{"a": 1}', None], pa.json_())}
    table = pa.table(
        {**dict(zip(kept.column_names, kept.columns, strict=True)), **others, "prompt_token_ids": [[1]] * 2}
    )
    options = "--model", shape_model, "-o", tmp_path / "out", "--sort-memory", 1
    # In a process of its own, where Arrow has no pandas to lean on.
    command = standin.command("run", write_input("in.parquet", table), *options, "--keep", ",".join(table.column_names))
    subprocess.run(command, env=standin.environment(), check=True)
    results = pq.read_table(tmp_path / "out").sort_by("row")
    assert results["error"].null_count == 2
    assert results.select(kept.column_names).equals(kept)
    assert results.select(list(others)).to_pydict() == {"label": ["a", None], "document": ['{"a": 1}', None]}


@pytest.mark.parametrize(("later", "code"), [({"id": [2]}, 0), ({}, 0), ({"id": ["b"]}, 2), ({"custom_id": [2]}, 2)])
def test_a_later_file_must_fit_the_results_so_far(run_job, write_input, tmp_path, later, code):
    write_input("data/a.jsonl", records(id=[1]))
    run_job(tmp_path / "data")
    write_input("data/b.jsonl", records(other=[0], **later))
    outcome = run_job(tmp_path / "data")
    assert (outcome.code, len(outcome.rows)) == (code, 1 if code else 2)
    assert not code or "b.jsonl has the column" in outcome.text


@pytest.mark.parametrize("option", [("--keep", "lable"), ("--settings-from", "top_k")])
def test_a_missing_column_is_refused_and_binds_nothing(run_job, write_input, option):
    path = write_input("in.jsonl", records(label=["a"]))
    refused = run_job(path, *option)
    assert refused.code == 2 and f"`{option[1]}`, which the input does not have" in refused.text
    assert run_job(path, "--keep", "label").column("label") == ["a"]


def test_a_six_megabyte_result_survives_a_resume(run_job, write_input):
    texts = ["x" * 6_000_000, "y"]
    path = write_input("in.jsonl", records(text=texts))
    run_job(path, "--keep", "text", "--limit", 1)
    assert run_job(path, "--keep", "text").column("text") == texts


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_long_ids_are_not_rounded_by_a_file_of_floats(run_job, write_input, suffix):
    def add(name, ids):
        records = [{"prompt_token_ids": [1], "id": each} for each in ids]
        return write_input(f"data/{name}.{suffix}", records if suffix == "jsonl" else pa.Table.from_pylist(records))

    add("a", [0.5])
    add("b", [1, None])
    assert run_job("data").column("id") == [0.5, 1.0, None]
    add("c", [2**60 + 1])
    assert run_job("data").code == 2
    assert run_job("data", "--overwrite").column("id") == ["0.5", "1", None, str(2**60 + 1)]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("nest", [lambda number: [number], lambda number: {"user": {"ids": [number]}}])
def test_long_integers_inside_a_cell_are_not_rounded_either(run_job, write_input, suffix, nest):
    for name, number in (("a", 0.5), ("b", 2**60 + 1)):
        records = [{"prompt_token_ids": [1], "meta": nest(number), "apart": {"id": 2**60 + 1, "score": 0.5}}]
        write_input(f"data/{name}.{suffix}", records if suffix == "jsonl" else pa.Table.from_pylist(records))
    outcome = run_job("data", "--keep", "meta,apart")
    assert list(map(json.loads, outcome.column("meta"))) == [nest(0.5), nest(2**60 + 1)]
    assert outcome.column("apart") == [{"id": 2**60 + 1, "score": 0.5}] * 2


@pytest.mark.parametrize("sampled", [False, True])
def test_a_long_integer_inside_a_cell_survives_many_floats_before_it(run_job, write_input, monkeypatch, sampled):
    if sampled:
        monkeypatch.setattr("batchgen.pipeline.input.survey.SAMPLE_BYTES", 1)
    numbers = [0.5] * 4000 + [2**60 + 1]
    write_input("in.jsonl", [{"prompt_token_ids": [1], "meta": [number]} for number in numbers])
    last = run_job("in.jsonl", "--keep", "meta", "--max-tokens", 1).rows[-1]
    assert (json.loads(last["_overflow"])["meta"] if sampled else json.loads(last["meta"])) == [2**60 + 1]


def test_an_empty_argument_is_not_the_current_folder(run_job, write_input):
    write_input("in.jsonl", [{"prompt_token_ids": [1]}])
    assert run_job("").code == 2
