import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from batchgen.pipeline.errors import BatchgenError, UsageError
from batchgen.pipeline.output.claim import Claim
from batchgen.pipeline.output.store import MissingFile, open_store
from batchgen.pipeline.shard import WHOLE_JOB
from tests.s3_server import failure


@pytest.fixture
def s3_store(server, monkeypatch):
    return open_store(server.new_bucket(monkeypatch)[1] + "/out")


@pytest.fixture(params=["local", "s3"])
def store(request, tmp_path):
    return (
        open_store(tmp_path / "new" / "out [1]*") if request.param == "local" else request.getfixturevalue("s3_store")
    )


def test_files_come_and_go(store):
    assert store.names() == []
    assert store.create("state/a", b"first")
    assert not store.create("state/a", b"second")
    assert store.read("state/a") == b"first"
    store.replace("state/a", b"third")
    assert (store.names(), store.names("state"), store.read("state/a")) == (["state"], ["a"], b"third")
    store.remove("state/a")
    with pytest.raises(MissingFile, match="state/a"):
        store.read("state/a")


def test_of_many_creators_exactly_one_wins(store):
    start = threading.Barrier(8)

    def create(name, contents):
        start.wait()
        return store.create(name, contents)

    with ThreadPoolExecutor(8) as pool:
        for name in map(str, range(5)):
            contents = [bytes([number]) * 10_000 for number in range(8)]
            won = list(pool.map(create, [name] * 8, contents))
            assert won.count(True) == 1
            assert store.read(name) == contents[won.index(True)]


def test_a_write_that_fails_halfway_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    store = open_store(tmp_path)
    store.create("a", b"old")

    def full_disk(_):
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr(os, "fsync", full_disk)
    for write, name in [(store.replace, "a"), (store.create, "b")]:
        with pytest.raises(BatchgenError, match=f"Cannot write .*/{name}: No space left"):
            write(name, b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a": b"old"}


@pytest.mark.parametrize("stored", [False, True], ids=["request lost", "answer lost"])
def test_a_passing_error_is_retried(server, s3_store, stored):
    failures = [failure(500, "InternalError")]

    def intercept(request, forward):
        if request.method != "PUT" or not failures:
            return forward()
        if stored:
            forward()
        return failures.pop()

    server.intercept = intercept
    assert s3_store.create("a", b"data")
    assert not failures
    assert s3_store.read("a") == b"data"


def test_an_upload_that_fails_halfway_leaves_no_object(server, s3_store):
    def intercept(request, forward):
        if request.args.get("partNumber") != "2":
            return forward()
        request.get_data()
        return failure(403, "AccessDenied")

    server.intercept = intercept
    with pytest.raises(BatchgenError, match="AccessDenied"):
        s3_store.create("large", bytes(101 << 20))  # s3fs sends this much in pieces
    assert any(exchange.method == "PUT" and exchange.status == 200 for exchange in server.exchanges)
    assert s3_store.names() == []


def test_an_error_that_does_not_pass_is_given_up_on(server, s3_store):
    server.intercept = lambda request, forward: failure(503, "ServiceUnavailable")
    with pytest.raises(BatchgenError, match=r"Cannot write s3://.*/out/a: ServiceUnavailable"):
        s3_store.with_patience(1).create("a", b"data")


def test_a_server_that_ignores_conditional_writes_is_refused(server, s3_store):
    def intercept(request, forward):
        request.environ.pop("HTTP_IF_NONE_MATCH", None)
        return forward()

    server.intercept = intercept
    with pytest.raises(BatchgenError, match="ignores conditional writes"):
        Claim(s3_store, WHOLE_JOB)


def test_a_file_system_without_exclusive_writes_is_refused():
    with pytest.raises(UsageError, match="cannot hold results"):
        open_store("memory://out")
