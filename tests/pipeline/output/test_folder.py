import contextlib
import json
import random
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.pipeline.errors import BatchgenError, RunAgainLater, UsageError
from batchgen.pipeline.output import claim, writer
from batchgen.pipeline.output.export import export_results
from batchgen.pipeline.output.folder import open_output
from batchgen.pipeline.output.manifest import InputRecord, Manifest
from batchgen.pipeline.output.schema import input_names, result_schema
from batchgen.pipeline.output.status import read_status
from batchgen.pipeline.output.store import open_store
from batchgen.pipeline.shard import WHOLE_JOB, Shard

SCHEMA = result_schema(pa.schema([]))
SETTINGS = {"model": "m", "sampling": {"temperature": 0.5, "stop": ("a",)}}
INPUTS = [InputRecord("a", "/data/a", {"size": 1}), InputRecord("b", "/data/b", {"size": 2})]


def results(keys, reason="stop", output="text"):
    rows = [{"source": source, "row": row, "sample": sample} for source, row, sample in keys]
    return pa.Table.from_pylist([{**row, "finish_reason": reason, "output": output} for row in rows])


def run(out, *tables, settings=SETTINGS, inputs=INPUTS, **options):
    with open_output(out, settings, inputs, **options) as output:
        part_writer = output.start_writing(SCHEMA)
        for table in tables:
            part_writer.add(table)
    return output


def stored(out):
    rows = pd.read_parquet(out).to_dict("records")
    return sorted((row["source"], row["row"], row["sample"], row["finish_reason"]) for row in rows)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("seed", range(5))
def test_runs_and_retries_agree_with_a_dictionary(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(writer, "ERROR_PART_ROWS", 7)
    chance, expected = random.Random(seed), {}
    rows = [*range(15), 5_000_000_000]
    keys = [(source, row, sample) for source in "ab" for row in rows for sample in range(3)]
    for retry in [False, False, True, False, True, True]:
        done = {key for key, reason in expected.items() if not (retry and reason == "error")}
        with open_output(tmp_path, SETTINGS, INPUTS, retry_errors=retry) as output:
            for source in "ab":
                missing = [[sample for sample in range(3) if (source, row, sample) not in done] for row in rows]
                assert [output.finished.missing(source, row, 3) for row in rows] == missing
                assert output.finished.counts(source, np.array(rows)).tolist() == [3 - len(m) for m in missing]
            new = {key: chance.choice(["stop", "error"]) for key in keys if key not in done and chance.random() < 0.5}
            tables = [results([key], reason) for key, reason in new.items()]
            part_writer = output.start_writing(SCHEMA, commit_every=0.001)
            for table in chance.sample(tables, len(tables)):
                part_writer.add(table)
        expected |= new
        assert stored(tmp_path) == sorted((*key, reason) for key, reason in expected.items())
        assert (output.totals().results, output.totals().errors) == (len(expected), [*expected.values()].count("error"))


def test_the_folder_reads_before_any_result_and_every_part_has_one_schema(tmp_path):
    with open_output(tmp_path, SETTINGS, INPUTS):
        assert pd.read_parquet(tmp_path).empty
    run(tmp_path, results([("a", 0, 0)]), results([("a", 1, 0)], "error", output=None))
    assert [pq.read_schema(part) for part in tmp_path.glob("*.parquet")] == [SCHEMA, SCHEMA]


def test_results_are_committed_on_time_with_no_further_call(tmp_path):
    with open_output(tmp_path, SETTINGS, INPUTS) as output:
        output.start_writing(SCHEMA, commit_every=0.1).add(results([("a", 0, 0)]))
        wait_until(lambda: list(tmp_path.glob("*.parquet")))
        assert stored(tmp_path) == [("a", 0, 0, "stop")]


def test_parts_are_cut_by_size_however_results_arrive(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "ROW_GROUP_BYTES", 50_000)
    monkeypatch.setattr(writer, "PART_BYTES", 500_000)
    small = [results([("a", row, 0)], output="x" * 2000) for row in range(500)]
    run(tmp_path, *small, results([("b", row, 0) for row in range(1000)], output="x" * 2000))
    rows = [pq.read_metadata(part).num_rows for part in sorted(tmp_path.glob("*.parquet"))]
    assert sum(rows) == 1500
    assert all(200 <= count <= 320 for count in rows[:-1]) and len(rows) > 4


def test_a_6_mb_result_survives_a_resume(tmp_path):
    text = random.Random(0).randbytes(3_000_000).hex()
    run(tmp_path, results([("a", 0, 0)], output=text))
    assert run(tmp_path, results([("a", 1, 0)])).finished.results("a") == 1
    assert list(pd.read_parquet(tmp_path)["output"]) == [text, "text"]


@pytest.fixture
def held_commits(monkeypatch):
    """Holds the first commit, just after its claim was checked, until `proceed` is set."""
    entered, proceed, confirm = threading.Event(), threading.Event(), claim.Claim.confirm

    def slow_confirm(self, *patience):
        confirm(self, *patience)
        if threading.current_thread().name == "batchgen-writer" and not entered.is_set():
            entered.set()
            proceed.wait(60)

    monkeypatch.setattr(claim.Claim, "confirm", slow_confirm)
    yield entered, proceed
    proceed.set()


def test_a_stuck_store_holds_up_the_caller_only_once_the_queue_is_full(tmp_path, monkeypatch, held_commits):
    monkeypatch.setattr(writer, "QUEUE_BYTES", 100_000)
    entered, proceed = held_commits
    with open_output(tmp_path, SETTINGS, INPUTS) as output, ThreadPoolExecutor(1) as pool:
        part_writer = output.start_writing(SCHEMA, commit_every=0)
        part_writer.add(results([("a", 0, 0)]))
        entered.wait()
        part_writer.add(results([("a", 1, 0)], output="x" * 200_000))
        late = pool.submit(part_writer.add, results([("a", 2, 0)]))
        with pytest.raises(TimeoutError):
            late.result(timeout=0.3)
        proceed.set()
    assert len(stored(tmp_path)) == 3


def test_an_exception_in_the_run_still_commits(tmp_path):
    with pytest.raises(ZeroDivisionError), open_output(tmp_path, SETTINGS, INPUTS) as output:
        output.start_writing(SCHEMA).add(results([("a", 0, 0)]))
        raise ZeroDivisionError
    assert run(tmp_path).finished.results("a") == 1


def test_a_run_that_loses_its_claim_in_mid_commit_repeats_no_row(tmp_path, monkeypatch, held_commits):
    entered, proceed = held_commits
    with pytest.raises(RunAgainLater, match="took it over"), open_output(tmp_path, SETTINGS, INPUTS) as output:
        output.start_writing(SCHEMA, commit_every=0).add(results([("a", 0, 0), ("a", 1, 0)]))
        entered.wait()
        monkeypatch.setattr(claim, "EXPIRY_SECONDS", 0)
        run(tmp_path, results([("a", 0, 0)]))
        proceed.set()
    assert stored(tmp_path) == [("a", 0, 0, "stop")]


@pytest.mark.parametrize(
    ("place", "change"),
    [*(("folder", change) for change in ("overwrite", "removed", "0/2", "1/2")), ("s3", "0/2"), ("s3", "1/2")],
)
def test_a_suspended_commit_never_lands_after_others_have_run(
    tmp_path, monkeypatch, held_commits, request, place, change
):
    entered, proceed = held_commits
    out = tmp_path / "out" if place == "folder" else f"{request.getfixturevalue('server').new_bucket(monkeypatch)[1]}/o"
    suspended = open_output(out, SETTINGS, INPUTS, shard=Shard(1, 2))
    with pytest.raises(RunAgainLater, match="took it over"), suspended as output:
        output.start_writing(output.remember_schema(SCHEMA), commit_every=0).add(results([("a", 0, 0)]))
        entered.wait()
        monkeypatch.setattr(claim, "EXPIRY_SECONDS", 0)
        if change == "removed":
            shutil.rmtree(out)
        elif change != "overwrite":
            run(out, shard=Shard.parse(change))  # it finds the task silent, and commits nothing
        run(out, results([("a", 0, 0)]), overwrite=change == "overwrite")
        proceed.set()
    with pytest.raises(RunAgainLater, match="took it over"):
        output.record_rows({"a": 1})
    assert run(out).totals().results == 1


@pytest.fixture
def bucket(server, monkeypatch):
    client, url = server.new_bucket(monkeypatch)
    return client, f"{url}/out"


@contextlib.contextmanager
def held_upload(server, arrives_first=False):
    """The next upload of a part hangs, before or after the store has taken it, until the second event is set."""
    entered, proceed = threading.Event(), threading.Event()

    def intercept(request, forward):
        if request.method != "PUT" or "/part-" not in request.path or entered.is_set():
            return forward()
        answer = forward() if arrives_first else None
        entered.set()
        proceed.wait(60)
        return answer or forward()

    server.intercept = intercept
    try:
        yield entered, proceed
    finally:
        proceed.set()


@pytest.mark.parametrize("change", ["overwrite", "removed"])
@pytest.mark.parametrize("upload", ["new", "retry", "arrived"])
def test_an_upload_leaves_nothing_in_a_bucket_that_started_afresh(server, bucket, monkeypatch, change, upload):
    (client, out), shard = bucket, WHOLE_JOB if upload == "arrived" else Shard(1, 2)
    if upload == "retry":
        run(out, results([("a", 0, 0)], "error"), shard=shard)
    with (
        held_upload(server, arrives_first=upload == "arrived") as (entered, proceed),
        pytest.raises(RunAgainLater, match="took it over"),
        open_output(out, SETTINGS, INPUTS, shard=shard, retry_errors=True) as output,
    ):
        output.start_writing(SCHEMA, commit_every=0).add(results([("a", 0, 0)], output="old"))
        assert entered.wait(60)
        monkeypatch.setattr(claim, "EXPIRY_SECONDS", 0)
        if change == "removed":
            client.rm(out, recursive=True)
        run(out, results([("a", 0, 0)], output="new"), overwrite=change == "overwrite")
        proceed.set()
    assert list(pd.read_parquet(out, storage_options={"use_listings_cache": False})["output"]) == ["new"]
    assert run(out).totals().results == 1


@pytest.mark.parametrize("name", ["part-0of1-000001.parquet", "_batchgen/manifest-000001.json"])
def test_a_late_upload_of_a_run_that_then_died_is_refused_by_name(bucket, tmp_path, name):
    client, out = bucket
    run(out, results([("a", 0, 0)]))
    run(out, results([("a", 1, 0)]))
    with open_output(out, SETTINGS, INPUTS) as output:
        output.record_rows({"a": 2})
    late = client.cat_file(f"{out}/{name}")
    run(out, results([("a", 0, 0), ("a", 1, 0)]), overwrite=True)
    client.pipe_file(f"{out}/{name}", late)
    for read in [run, read_status, lambda out: export_results(out, str(tmp_path / "all.jsonl"))]:
        with pytest.raises(BatchgenError, match=f"{name} belongs to another job"):
            read(out)
    client.rm_file(f"{out}/{name}")
    assert run(out).totals().results == 2


def test_a_claim_in_a_folder_made_anew_is_not_the_old_one(tmp_path):
    old = claim.Claim(open_store(tmp_path / "out"), WHOLE_JOB)
    shutil.rmtree(tmp_path / "out")
    new = claim.Claim(open_store(tmp_path / "out"), WHOLE_JOB)
    with pytest.raises(RunAgainLater):
        old.confirm(0)
    old.release(seconds=60)
    assert claim.last_claim(open_store(tmp_path / "out"), WHOLE_JOB.name)[1].run == new.holder.run
    new.release(seconds=60)


def test_of_many_runs_at_once_one_gets_the_claim(tmp_path):
    start = threading.Barrier(8)

    def take(_):
        start.wait()
        try:
            return claim.Claim(open_store(tmp_path), WHOLE_JOB)
        except RunAgainLater:
            return None

    with ThreadPoolExecutor(8) as pool:
        for _ in range(10):
            (winner,) = filter(None, pool.map(take, range(8)))
            winner.release(seconds=60)
    assert len(list(tmp_path.glob("_batchgen/claim-*"))) == 1


def test_the_heartbeat_renews_the_claim(tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "HEARTBEAT_SECONDS", 0.01)
    with open_output(tmp_path, SETTINGS, INPUTS):
        now = time.time()
        wait_until(lambda: claim.last_claim(open_store(tmp_path), WHOLE_JOB.name)[1].heartbeat > now)


def test_each_change_is_refused_by_name(tmp_path):
    run(tmp_path, results([("a", 0, 0)], "error"))
    settings = {"model": "m", "sampling": {"temperature": 0.7, "stop": ["a"]}, "system": "s", "added_later": None}
    with pytest.raises(UsageError) as refusal:
        run(tmp_path, settings=settings, inputs=[InputRecord("a", "/data/a", {"size": 9})], retry_errors=True)
    assert str(refusal.value).splitlines()[1:-1] == [
        "  sampling.temperature was 0.5 and is now 0.7",
        '  system was not set and is now "s"',
        "  input file a has changed (now read from /data/a)",
    ]


def test_moved_files_new_files_and_changed_files_without_results_are_no_change(tmp_path):
    first = run(tmp_path, results([("a", 0, 0)]))
    first.record_rows({"a": 1, "b": 0})
    first.record_results({"a": 1, "b": 0})
    inputs = [
        InputRecord("a", "/moved/a", {"size": 1}),
        InputRecord("b", "/b", {"size": 3}),
        InputRecord("c", "/c", {}),
    ]
    output = run(tmp_path, inputs=inputs)
    assert [output.is_complete(source) for source in "abc"] == [True, False, False]
    assert [file.location for file in Manifest(open_store(tmp_path)).inputs.values()] == ["/moved/a", "/b", "/c"]


def test_late_settings_and_facts_bind_only_once_there_are_results(tmp_path):
    with open_output(tmp_path, {"model": "mistyped"}, INPUTS) as output:
        output.resolve({"dtype": "float16"})
        output.remember("date", "Monday")
    with open_output(tmp_path, SETTINGS, INPUTS) as output:
        output.resolve({"dtype": "float32"})
        assert output.remember("date", "Tuesday") == "Tuesday"
        output.start_writing(output.remember_schema(SCHEMA)).add(results([("a", 0, 0)]))
    with open_output(tmp_path, SETTINGS, INPUTS) as output:
        assert output.remember("date", "Wednesday") == "Tuesday"
        assert output.remember_schema(pa.schema([])) == SCHEMA
        with pytest.raises(UsageError, match='dtype was "float32" and is now "float16"'):
            output.resolve({"dtype": "float16"})


def test_two_writers_of_a_manifest_agree(tmp_path):
    first, second = Manifest(open_store(tmp_path)), Manifest(open_store(tmp_path))
    first.begin(SETTINGS, INPUTS, lambda source: True)
    with pytest.raises(UsageError, match="model"):
        second.begin({**SETTINGS, "model": "other"}, INPUTS, lambda source: True)
    assert (first.remember("date", 1), second.remember("date", 2)) == (1, 1)


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("_batchgen/manifest.json", None),
        ("_batchgen/manifest.json", b'{"format": 1, "sett'),
        ("_batchgen/manifest.json", json.dumps({"format": 2}).encode()),
        ("part-0of1-000000.parquet", b"PAR1"),
    ],
)
def test_damage_is_named_and_never_a_fresh_start(tmp_path, name, contents):
    run(tmp_path, results([("a", 0, 0)]))
    (tmp_path / name).write_bytes(contents) if contents else (tmp_path / name).unlink()
    with pytest.raises(BatchgenError, match=name) as failure:
        run(tmp_path)
    assert failure.value.exit_code == 1
    assert (tmp_path / "part-0of1-000000.parquet").exists()
    assert run(tmp_path, overwrite=True).totals().results == 0


def test_overwrite_removes_only_our_own_files(tmp_path):
    run(tmp_path, results([("a", 0, 0)]))
    foreign = [tmp_path / name for name in ["notes.txt", "part-00000.parquet", ".mine.tmp", "_batchgen/mine.json"]]
    for path in foreign:
        path.write_text("mine")
    run(tmp_path, settings={"model": "other"}, overwrite=True)
    assert [path.read_text() for path in foreign] == ["mine"] * 4
    assert not list(tmp_path.glob("part-0of1-*"))


def test_a_folder_of_other_data_is_refused_and_left_alone(tmp_path):
    (tmp_path / "input.parquet").write_text("mine")
    with pytest.raises(UsageError, match=r"input\.parquet"):
        run(tmp_path, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["input.parquet"]


def test_clashing_input_columns_get_a_free_name():
    names = input_names(["id", "output", "input_output", "row"], ours=SCHEMA.names)
    assert names == ["id", "input_input_output", "input_output", "input_row"]
