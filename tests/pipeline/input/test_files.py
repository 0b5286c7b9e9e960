import os
import shutil
import subprocess
import sys

import pytest

from batchgen.pipeline.errors import UsageError
from batchgen.pipeline.input import identity, unfinished
from batchgen.pipeline.input.files import find_inputs, stem
from batchgen.pipeline.input.identity import identify
from batchgen.pipeline.input.unfinished import find_unfinished

LINE = b'{"prompt": "a"}\n'


def sources(*arguments, output=None):
    return [file.source for file in find_inputs(list(map(str, arguments)), output and str(output)).files]


def test_sources_are_relative_to_their_input(write_input, tmp_path):
    for name in ("b.jsonl", "a.parquet", "sub/c.jsonl.gz", "sub/d.json", "notes.txt", "_SUCCESS", ".e.jsonl"):
        write_input(f"data/{name}", LINE)
    data = tmp_path / "data"
    assert sources(data) == sources(f"{data}/") == sources(data / "*") == ["a.parquet", "b.jsonl", "sub/c.jsonl.gz"]
    assert find_inputs([str(data)]).ignored == [".e.jsonl", "notes.txt", "sub/d.json"]
    assert sources(data / "**/*.json") == ["sub/d.json"]
    assert sources(data / "sub/d.json", data / "b.jsonl", data / "b.jsonl") == ["d.json", "b.jsonl"]
    assert sources(f"file://{data}/b.jsonl") == ["b.jsonl"]


def test_linked_folders_and_names_like_globs_are_read(write_input, tmp_path):
    write_input("elsewhere/a[1].jsonl", LINE)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/link").symlink_to(tmp_path / "elsewhere")
    assert sources(tmp_path / "data") == sources(tmp_path / "data/*") == ["link/a[1].jsonl"]
    assert sources(tmp_path / "elsewhere/a[1].jsonl") == ["a[1].jsonl"]


def test_the_output_is_no_input(write_input, tmp_path):
    write_input("a.jsonl", LINE)
    write_input("out/part-0of1-000000.parquet", LINE)
    assert sources(tmp_path, output=tmp_path / "out") == ["a.jsonl"]
    with pytest.raises(UsageError, match="lies in the output folder"):
        sources(tmp_path, output=tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["x/a.jsonl", "y/a.jsonl"], "would both be called a.jsonl"),
        (["x", "x/../*/a.jsonl"], "in the input twice"),
        (["z.jsonl"], "does not exist"),
        (["x/*.parquet"], "has no Parquet or JSONL file"),
        (["pipe"], "is a pipe"),
    ],
)
def test_mistakes_are_refused(write_input, tmp_path, arguments, message):
    write_input("x/a.jsonl", LINE)
    write_input("y/a.jsonl", LINE)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UsageError, match=message):
        sources(*(tmp_path / argument for argument in arguments))


@pytest.mark.parametrize(
    ("argument", "expected"),
    [("a/b.v2.jsonl.gz", "b.v2"), ("a/b/", "b"), ("a/b/*/c-*.parquet", "b"), ("memory://x/y.parquet", "y")],
)
def test_stem(argument, expected):
    assert stem(argument) == expected


def test_identity_follows_the_contents(write_input, tmp_path, monkeypatch):
    data = LINE * 400_000
    path = write_input("a/in.jsonl", data)

    def now(path, recorded):
        return identify(find_inputs([str(path)]).files, {"in.jsonl": recorded})[0]

    first = now(path, None)
    assert now(shutil.copy(path, tmp_path), first) == first
    assert now(write_input("b/in.jsonl", data[:5_000_000] + b"?" + data[5_000_001:]), first) != first
    monkeypatch.setattr(identity, "_checksum", None)  # an untouched file is not read again
    assert now(path, first) == first


def test_files_still_being_written_are_found(write_input, tmp_path, monkeypatch):
    write_input("old-and-cut.jsonl", LINE[:-5])
    fresh = {"whole.jsonl": LINE, "no-newline.jsonl": LINE[:-1], "cut.jsonl": LINE[:-5], "cut.parquet": b"PAR1 data"}
    for name, data in (fresh | {"empty.jsonl": b"", "growing.jsonl": LINE, "open.jsonl": LINE}).items():
        (tmp_path / name).write_bytes(data)
    monkeypatch.setattr(unfinished.time, "sleep", lambda _: (tmp_path / "growing.jsonl").write_bytes(LINE * 2))
    with (tmp_path / "open.jsonl").open("ab") as file:
        writer = subprocess.Popen([sys.executable, "-c", "import sys; sys.stdin.read()"], stdin=-1, stdout=file)
    with writer:
        found = find_unfinished(find_inputs([str(tmp_path)]).files)
    held_open = {"open.jsonl"} if sys.platform == "linux" else set()
    assert set(found) == {"cut.jsonl", "cut.parquet", "empty.jsonl", "growing.jsonl"} | held_open
