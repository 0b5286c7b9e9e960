import contextlib
import functools
import http.server
import json
import random
import threading

import pandas as pd
import pyarrow as pa
import pytest

from batchgen.pipeline.output.folder import open_output
from batchgen.pipeline.output.schema import result_schema
from tests.jobs.launch import SLOW, UNCACHED, Job, ended
from tests.s3_server import ACCESS_KEY, SECRET_KEY, failure


@pytest.fixture
def bucket(server, monkeypatch):
    return server.new_bucket(monkeypatch)


@pytest.fixture
def job(tmp_path, bucket):
    (client, url), job = bucket, Job(tmp_path)
    for path in job.input.iterdir():
        client.pipe_file(f"{url}/in/{path.name}", path.read_bytes())
        path.unlink()
    job.input, job.output = f"{url}/in", f"{url}/out"
    return job


def is_part_upload(exchange):
    return exchange.method == "PUT" and "/part-" in exchange.path


def uploads(server, status=200):
    return sum(is_part_upload(exchange) and exchange.status == status for exchange in list(server.exchanges))


def test_s3_to_s3_with_a_kill_a_retry_and_an_export(server, bucket, job, tmp_path_factory, monkeypatch):
    client, url = bucket
    with job.started(fail_every=3, batch=4, step_seconds=0.5) as first:
        job.wait_until(lambda: uploads(server) >= 2)
        printed = job.run(code=75)
        assert f"process {first.pid}" in printed

    job.folder = tmp_path_factory.mktemp("empty disk")
    for name in ["HOME", "TMPDIR"]:
        monkeypatch.setenv(name, str(job.folder))
    printed += job.run(fail_every=3)
    assert job.resume("--retry-errors") == Job(tmp_path_factory.mktemp("local")).resume()

    status = job.command("status", job.output, "--json").stdout
    assert json.loads(status)["state"] == "finished"
    printed += status + job.command("export", job.output, f"{url}/all.parquet").stderr
    exported = pd.read_parquet(f"{url}/all.parquet", storage_options=UNCACHED)
    assert list(exported["prompt_token_ids"][::2].map(list)) == list(job.prompts.values())
    written = printed + str(client.cat(client.find(f"{job.output}/_batchgen"))) + exported.to_csv()
    assert ACCESS_KEY not in written and SECRET_KEY not in written


def test_the_engine_keeps_working_while_passing_errors_are_retried(server, job):
    outage = threading.Event()
    outage.set()

    def intercept(request, forward):
        return failure(500, "InternalError") if outage.is_set() and is_part_upload(request) else forward()

    server.intercept = intercept
    with job.started(batch=40, step_seconds=0.05) as process:
        job.wait_until(lambda: uploads(server, 500) >= 5)
        outage.clear()
        ended(process, 0)
    job.complete_results()
    # All that was generated during the outage went out together, where a stalled engine would give many small parts.
    assert uploads(server) < 8


def test_a_store_that_refuses_writes_ends_the_run_with_a_message(server, job):
    with job.started(**SLOW) as process:
        job.wait_until(lambda: uploads(server))
        server.intercept = lambda request, forward: (
            failure(403, "AccessDenied") if request.method == "PUT" else forward()
        )
        assert f"Cannot write {job.output}/part-" in ended(process, 1)
    assert "AccessDenied" in job.run(code=1)
    assert not job.engine_started
    server.intercept = None
    assert 0 < len(job.results()) < job.size
    job.resume()


def test_a_signal_does_not_wait_for_a_store_that_is_down(server, job):
    with job.started(**SLOW) as process:
        job.wait_until(lambda: uploads(server))
        server.intercept = lambda request, forward: failure(503, "ServiceUnavailable")
        job.wait_until(lambda: any(exchange.status == 503 for exchange in list(server.exchanges)))
        process.terminate()
        ended(process, 75)
    server.intercept = None
    job.resume()


def test_a_missing_bucket_fails_before_the_model_loads(job):
    job.output = "s3://no-such-bucket/out"
    assert "bucket does not exist" in job.run(code=1)
    assert not job.engine_started


def test_a_resume_fetches_only_the_key_columns(server, bucket):
    client, url = bucket
    chance, rows = random.Random(0), 5000
    table = pa.table({"row": range(rows), "output": [chance.randbytes(2000).hex() for _ in range(rows)]})
    for name, value in [("source", "a"), ("sample", 0), ("finish_reason", "stop")]:
        table = table.append_column(name, pa.repeat(value, rows))
    with open_output(f"{url}/out", {}, []) as output:
        assert pd.read_parquet(f"{url}/out", storage_options=UNCACHED).empty
        output.start_writing(result_schema(pa.schema([]))).add(table)

    server.exchanges.clear()
    with open_output(f"{url}/out", {}, []) as output:
        assert output.finished.results("a") == rows
    assert sum(exchange.bytes_sent for exchange in server.exchanges) < client.du(f"{url}/out") / 50


def test_the_secrets_in_a_signed_url_reach_no_file_and_no_log(tmp_path):
    job = Job(tmp_path)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=job.input)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        job.input = f"http://me:hidden@127.0.0.1:{web.server_port}/missing.jsonl?signature=hidden"
        printed = job.run(code=2)
        job.input = job.input.replace("missing", "a")
        printed += job.run()
        web.shutdown()
    assert {source for source, _, _ in job.results()} == {"a.jsonl"}
    state = "".join(path.read_text() for path in job.output.glob("_batchgen/*"))
    assert "/a.jsonl" in state and "hidden" not in state + printed


def test_shards_that_start_together_share_a_bucket(job):
    with contextlib.ExitStack() as array:
        for task in [array.enter_context(job.started("--shard", f"{index}/3")) for index in range(3)]:
            ended(task, 0)
    job.complete_results()
    assert json.loads(job.command("status", job.output, "--json").stdout)["state"] == "finished"
