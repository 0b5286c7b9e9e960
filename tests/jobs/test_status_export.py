import json
import shutil

import pandas as pd
import pytest

from tests.jobs.launch import SAMPLES, SLOW, Job


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def status(job):
    return json.loads(job.command("status", job.output, "--json").stdout)


def test_status_follows_a_job_and_agrees_with_pandas(job):
    with job.started("--max-tokens", 10, batch=4, step_seconds=1) as process:
        job.wait_for_a_part()
        running = status(job)
    assert (running["state"], running["input_rows"]) == ("running", 600)
    assert str(process.pid) in running["worker"] and running["seconds_left"] > 0
    assert status(job)["state"] == "stopped"

    job.run("--max-tokens", 10, fail_every=4)
    job.run("--max-tokens", 10, "--retry-errors", fail_every=8)
    table, found = pd.read_parquet(job.output), status(job)
    reasons = table["finish_reason"].value_counts()
    expected = {
        "state": "finished",
        "input_files": 2,
        "rows": 600,
        "results": len(table),
        "errors": reasons["error"],
        "cut_off": reasons["length"],
        "prompt_tokens": sum(map(len, job.prompts.values())),
        "output_tokens": table["output_tokens"].sum(),
        "seconds_left": None,
    }
    assert {name: found[name] for name in expected} == expected
    assert found["output_tokens_per_second"] > 0
    assert "600 of 600 (100%)" in job.command("status", job.output).stdout


def test_export_follows_the_input_also_in_mid_run(job):
    with job.started(**SLOW):
        job.wait_for_a_part()
        assert "no result yet" in job.command("export", job.output, "early.parquet").stderr
    results = job.resume(fail_every=5)
    job.command("export", job.output, "all.jsonl")

    rows = [json.loads(line) for line in (job.folder / "all.jsonl").read_text().splitlines()]
    names = ["source", "row", "sample", "id", "output_token_ids", "prompt_token_ids"]
    assert [[row[name] for name in names] for row in rows] == [
        [*key, sample, *results[*key, sample], prompt]
        for key, prompt in job.prompts.items()
        for sample in range(SAMPLES)
    ]
    early = pd.read_parquet(job.folder / "early.parquet")
    assert len(early) and list(early["id"]) == [
        f"{s}:{row}" for s, row in sorted(early[["source", "row"]].values.tolist())
    ]


def test_export_finds_moved_input_and_refuses_changed_input(job):
    job.run()
    shutil.move(job.input, job.folder / "moved")
    assert "--input" in job.command("export", "out", "all.parquet", code=2).stderr
    job.command("export", "out", "all.parquet", "--input", "moved")
    assert len(pd.read_parquet(job.folder / "all.parquet")) == job.size

    assert "is an input" in job.command("export", "out", "moved/a.jsonl", "--input", "moved", code=2).stderr
    (job.folder / "moved" / "a.jsonl").write_text('{"prompt_token_ids": [5]}\n')
    assert "has changed" in job.command("export", "out", "all.parquet", "--input", "moved", code=2).stderr


def test_mistakes_get_a_message(job):
    job.run("--limit", 1)
    for arguments, code, message in [
        (["status", "nowhere"], 2, "not the output of a run"),
        (["status", "in/a.jsonl"], 1, "Not a directory"),
        (["export", "in", "all.jsonl"], 2, "not the output of a run"),
        (["export", "out", "all.csv"], 2, ".parquet or .jsonl"),
        (["export", "out", "out/all.parquet"], 2, "inside the output folder"),
        (["export", "out", "nowhere/all.parquet"], 1, "Cannot write"),
    ]:
        assert message in job.command(*arguments, code=code).stderr
    assert not (job.folder / "nowhere").exists()
