import functools
import gzip
import http.server
import itertools
import json
import random
import threading

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.pipeline.errors import BatchgenError, RunAgainLater
from batchgen.pipeline.input import jsonl, reading
from batchgen.pipeline.input.files import find_inputs
from batchgen.pipeline.input.parquet import read_parquet
from batchgen.pipeline.input.reading import read_blocks
from batchgen.pipeline.input.survey import survey_file

RECORDS = [{"id": number, "prompt": f"Zoë's question\u2028{number}"} for number in range(3)]
CLEAN = "".join(f"{json.dumps(record, ensure_ascii=False)}\n" for record in RECORDS).encode()


def only_file(path):
    (file,) = find_inputs([str(path)]).files
    return file


def read(path, *names):
    """The cells of each record, or its error. The row numbers and the survey's count must agree with them."""
    file, records = only_file(path), []
    for block in read_blocks([file]):
        assert block.first_row == len(records)
        cells = zip(*map(block.values, names), strict=True)
        records += [block.errors.get(index, dict(zip(names, row, strict=True))) for index, row in enumerate(cells)]
    assert survey_file(file, ["absent"]).rows == survey_file(file).rows == len(records)
    return records


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(reading, "_FIRST_BLOCK_BYTES", ())
    monkeypatch.setattr(reading, "BLOCK_BYTES", 300)


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        b"\xef\xbb\xbf" + CLEAN,
        CLEAN.replace(b"\n", b"\r\n"),
        b"\n" + CLEAN.replace(b"\n", b"\n\n"),
        CLEAN.replace(b"\n", b" \n \t\r\n"),
        CLEAN.rstrip(),
        CLEAN.replace(b'"prompt"', b'"Prompt"'),
        CLEAN.replace(b'"prompt"', b'"PROMPT "', 1),
        CLEAN.replace(b"\n{", b"\n\xef\xbb\xbf{"),
        gzip.compress(CLEAN[:50]) + gzip.compress(CLEAN[50:]),
        pa.compress(CLEAN, "zstd", asbytes=True),
    ],
    ids=lambda data: "",
)
def test_untidy_jsonl_reads_like_a_clean_file(write_input, data):
    assert read(write_input("in.jsonl", data), "id", "prompt") == RECORDS


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "cut', "not valid JSON"),
        (b'{"prompt": "a"}{"prompt": "b"}', "not valid JSON"),
        (b'{"id": 1, "prompt": "caf\xe9"}', "not valid Unicode"),
        (b'{"id": 1, "prompt": "\\ud83d"}', "not valid Unicode"),
        (b'{"id": 1, "prompt": "\\udc00"}', "not valid Unicode"),
        (b"null", "not a JSON object"),
        (b'["a"]', "not a JSON object"),
        (b'{"a": ' + b"[" * 50 + b"]" * 50 + b"}", "nested more than 48"),
        (b'{"prompt": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested more than 48"),
        (b'{"id": ' + b"1" * 5000 + b"}", "thousands of digits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("copies", [1, 200])  # within the records that Arrow's schema comes from, and past them
def test_a_bad_line_is_one_error_that_names_it(write_input, line, cause, copies):
    records = read(write_input("in.jsonl", CLEAN * copies + b"\n" + line + b"\n" + CLEAN), "id", "prompt")
    error = records.pop(3 * copies)
    assert f"line {3 * copies + 2} of in.jsonl" in error and cause in error
    assert records == RECORDS * (copies + 1)


@pytest.mark.parametrize("end", [b"\n" + CLEAN, b""])
def test_a_line_over_the_limit_is_one_error(write_input, monkeypatch, small_blocks, end):
    monkeypatch.setattr(jsonl, "MAX_LINE_BYTES", 3 << 20)
    monkeypatch.setattr(reading, "BLOCK_BYTES", 1 << 20)
    records = read(write_input("in.jsonl", CLEAN + b'{"prompt": "' + b"x" * (5 << 20) + b'"}' + end), "id", "prompt")
    assert records.pop(3) == "line 4 of in.jsonl is over the limit of 3 MiB"
    assert records == RECORDS * (2 if end else 1)


def test_values_are_those_of_the_json_module(write_input, small_blocks):
    rng = random.Random(0)
    values = ["2024-01-02", "2024-01-02T03:04:05", "007", "", 2**63 - 1, 2**64, 1.5, True, None, [1, 2], [], "é" * 400]
    cells = [value for value in rng.choices(values, k=200) for _ in range(rng.choice([1, 30]))]
    found = [record["a"] for record in read(write_input("in.jsonl", [{"a": cell} for cell in cells]), "a")]
    assert list(map(repr, found)) == list(map(repr, cells))


def test_tool_definitions_keep_their_order_and_nulls(write_input):
    tools = [[{"function": {"b": 1, "a": None}}], [{"function": {"a": 2, "b": 3}}]]
    found = read(write_input("in.jsonl", [{"tools": cell} for cell in tools]), "tools")
    assert json.dumps([record["tools"] for record in found]) == json.dumps(tools)


def test_token_ids_stay_in_arrow(write_input):
    records = [{"prompt_token_ids": [1, 2], "settings": {"temperature": value}} for value in (0, 0.5)]
    (block,) = read_blocks([only_file(write_input("in.jsonl", records))])
    assert isinstance(block.column("prompt_token_ids"), pa.ListArray)


def parquet_bytes(table):
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (CLEAN.decode().encode("utf-16"), "UTF-16"),
        (CLEAN.decode().encode("utf-16-le"), "UTF-16"),
        (json.dumps(RECORDS).encode(), "JSON array"),
        (json.dumps(RECORDS, indent=2).encode(), "JSON array"),
        (json.dumps(RECORDS[0], indent=2).encode(), "several lines"),
        (CLEAN.replace(b"\n", b"\r"), "carriage return"),
        (b"id,prompt\n1,hello\n", "CSV"),
        (parquet_bytes(pa.Table.from_pylist(RECORDS))[:-20], "truncated"),
        (gzip.compress(CLEAN)[:-20], "Truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_format_is_refused_by_name(write_input, data, cause):
    with pytest.raises(BatchgenError, match=rf"odd\.data.*{cause}"):
        read(write_input("odd.data", data), "prompt")


def test_parquet_text_that_is_not_utf8_is_one_error(write_input):
    prompts = pa.array([b"fine", b"caf\xe9", b"also"]).view(pa.string())
    first, error, last = read(write_input("in.parquet", pa.table({"prompt": prompts})), "prompt")
    assert (first, last) == ({"prompt": "fine"}, {"prompt": "also"})
    assert "row 1 of in.parquet" in error


def test_a_pandas_index_that_is_only_in_the_footer_is_a_column(tmp_path):
    path, frame = tmp_path / "in.parquet", pd.DataFrame({"prompt": ["a"] * 3000}, pd.RangeIndex(7, 6007, 2, name="id"))
    frame.to_parquet(path, row_group_size=500)
    assert pq.read_schema(path).names == ["prompt"]
    assert read(path, "id") == [{"id": each} for each in frame.index]
    assert survey_file(only_file(path)).types["id"] == pa.int64()
    with path.open("rb") as raw:
        blocks = list(read_parquet(only_file(path), raw, itertools.repeat(1), ["id"], range(700, 1900)))
    assert len(blocks) > 1 and [each for block in blocks for each in block.values("id")] == list(frame.index[700:1900])

    for without in [pq.read_table(path).slice(1), pa.Table.from_pandas(frame.reset_index(drop=True))]:
        pq.write_table(without, path)
        assert list(survey_file(only_file(path)).types) == ["prompt"]


def test_over_two_gibibytes_in_one_column_of_one_row_group(tmp_path):
    texts = pa.DictionaryArray.from_arrays(np.arange(8400, dtype=np.int32) % 2, ["a" * 2**18, "b" * 2**18])
    pq.write_table(pa.table({"prompt": texts}), tmp_path / "in.parquet", store_schema=False)
    sizes = [block.column("prompt").nbytes for block in read_blocks([only_file(tmp_path / "in.parquet")])]
    assert sum(sizes) > 2**31 and max(sizes) < 2**26


def test_a_file_that_grows_while_it_is_read_is_noticed(write_input, small_blocks):
    path = write_input("in.jsonl", CLEAN * 1000)
    blocks = read_blocks([only_file(path)])
    next(blocks)
    with path.open("ab") as file:
        file.write(CLEAN)
    with pytest.raises(RunAgainLater, match="changed while it was read"):
        list(blocks)


def test_a_store_that_fails_now_and_then_is_asked_again(monkeypatch):
    store = fsspec.filesystem("memory")
    store.pipe_file("/flaky/in.jsonl", CLEAN)
    failures, cat_file = [OSError("503 Slow Down")], type(store).cat_file

    def flaky(*arguments, **options):
        if failures:
            raise failures.pop()
        return cat_file(*arguments, **options)

    monkeypatch.setattr(type(store), "cat_file", flaky)
    assert read("memory://flaky/in.jsonl", "id", "prompt") == RECORDS
    assert not failures


def test_a_web_server_without_ranges(write_input, tmp_path):
    pytest.importorskip("aiohttp")
    texts = [random.Random(number).randbytes(50_000).hex() for number in range(100)]
    assert write_input("in.parquet", pa.table({"prompt": texts})).stat().st_size > 4 << 20
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/in.parquet?signature=secret"
        assert only_file(url).source == "in.parquet"
        assert read(url, "prompt") == [{"prompt": text} for text in texts]
        server.shutdown()
