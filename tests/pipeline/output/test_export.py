import datetime
import decimal
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.pipeline.errors import BatchgenError
from batchgen.pipeline.input.files import find_inputs
from batchgen.pipeline.input.identity import identify
from batchgen.pipeline.output import export
from batchgen.pipeline.output.export import export_results
from batchgen.pipeline.output.folder import open_output
from batchgen.pipeline.output.manifest import InputRecord
from batchgen.pipeline.output.schema import result_schema


def commit(tmp_path, keys, **columns):
    """Adds a part to `out`, as a run on the folder `in` would."""
    files = find_inputs([str(tmp_path / "in")]).files
    pairs = zip(files, identify(files, {}), strict=True)
    inputs = [InputRecord(file.source, file.location.name, identity) for file, identity in pairs]
    rows = [dict(zip(["source", "row", "sample"], key, strict=True), output=str(key), **columns) for key in keys]
    with open_output(tmp_path / "out", {}, inputs) as output:
        table = pa.Table.from_pylist(rows).append_column("finish_reason", [["stop"] * len(rows)])
        output.start_writing(result_schema(pa.schema([]))).add(table)


def exported(tmp_path, name):
    export_results(str(tmp_path / "out"), str(tmp_path / name))
    if name.endswith(".parquet"):
        return pq.read_table(tmp_path / name)
    with open(tmp_path / name, encoding="utf-8") as lines:
        return [json.loads(line, parse_constant=pytest.fail) for line in lines]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


def test_shuffled_results_with_gaps_meet_their_own_rows(tmp_path, folder, monkeypatch):
    monkeypatch.setattr(export, "BATCH_ROWS", 333)
    chance, keys = random.Random(0), []
    for name in ["a.jsonl", "c.parquet", "b.jsonl"]:  # the last to arrive belongs in the middle
        rows = [{"prompt": f"{name} {row} {'x' * 200}"} for row in range(3000)]  # several blocks
        if name.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist(rows), folder / name)
        else:
            (folder / name).write_text("\n\n".join(map(json.dumps, rows)))
        new = [(name, row, sample) for row in range(3000) for sample in range(chance.randrange(3)) if row // 1000 != 1]
        chance.shuffle(new)
        commit(tmp_path, new[::2])
        commit(tmp_path, new[1::2])
        keys += new

    rows = exported(tmp_path, "all.parquet").to_pylist()
    assert [(row["source"], row["row"], row["sample"]) for row in rows] == sorted(keys)
    assert [row["output"] for row in rows] == list(map(str, sorted(keys)))
    assert [row["prompt"] for row in rows] == [f"{name} {row} {'x' * 200}" for name, row, _ in sorted(keys)]
    assert exported(tmp_path, "all.jsonl") == rows


def test_parquet_types_survive(tmp_path, folder):
    table = pa.table(
        {
            "id": pa.array([2**64 - 1], pa.uint64()),
            "when": pa.array([datetime.datetime(2024, 5, 6, 7, 8)], pa.timestamp("ns", "UTC")),
            "price": [decimal.Decimal("1.10")],
            "blob": [b"\xff"],
            "tags": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())),
            "score": [float("nan")],
            'odd "name"; --': [[{"a": 1, "A": 2}]],
        }
    )
    pq.write_table(table, folder / "a.parquet")
    commit(tmp_path, [("a.parquet", 0, 0)], logprobs=[-0.5])

    kept = [name for name in table.column_names if name != "score"]
    assert exported(tmp_path, "all.parquet").select(kept) == pq.read_table(folder / "a.parquet", columns=kept)
    (row,) = exported(tmp_path, "all.jsonl")
    expected = [2**64 - 1, "2024-05-06T07:08:00+00:00", "1.10", "/w==", {"k": 1}, None, [{"a": 1, "A": 2}], [-0.5]]
    assert [row[name] for name in [*table.column_names, "logprobs"]] == expected


def test_columns_are_aligned_by_name_and_nothing_is_dropped(tmp_path, folder):
    (folder / "a.jsonl").write_text('{"id": 1, "output": "gold"}\nnot json\n')
    (folder / "b.jsonl").write_text('{"extra": [1], "id": "1"}\n')
    commit(tmp_path, [("a.jsonl", 0, 0), ("a.jsonl", 1, 0), ("b.jsonl", 0, 0)])

    table = exported(tmp_path, "all.parquet").select(["id", "input_output", "extra"])
    assert table.to_pydict() == {
        "id": ["1", None, '"1"'],
        "input_output": ["gold", None, None],
        "extra": [None, None, [1]],
    }
    assert [row["id"] for row in exported(tmp_path, "all.jsonl")] == [1, None, "1"]


def test_a_failed_export_names_the_part_and_leaves_the_old_file(tmp_path, folder):
    (folder / "a.jsonl").write_text('{"prompt": "p"}\n')
    commit(tmp_path, [("a.jsonl", 0, 0)])
    before = exported(tmp_path, "all.jsonl")
    (part,) = (tmp_path / "out").glob("*.parquet")
    column = pq.read_metadata(part).row_group(0).column(3)
    data = bytearray(part.read_bytes())
    # In the text of `output`, where only the page's checksum can tell.
    data[column.data_page_offset + column.total_compressed_size - 2] ^= 1
    part.write_bytes(data)

    with pytest.raises(BatchgenError, match=f"^Cannot read .*{part.name}"):
        exported(tmp_path, "all.jsonl")
    assert [json.loads((tmp_path / "all.jsonl").read_text())] == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["all.jsonl", "in", "out"]
