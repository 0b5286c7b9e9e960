"""What a second run does again, and what it refuses."""

import json
import shutil
import subprocess
import sys
from datetime import datetime

import pytest

from batchgen.jobs import feeder, job
from batchgen.pipeline.model import files
from batchgen.pipeline.order import prefix_order
from tests import standin
from tests.conftest import SMOLLM


def prompts(count, start=0):
    return [{"prompt_token_ids": [1, number % 1000, number // 1000]} for number in range(start, start + count)]


@pytest.fixture
def engine_log(tmp_path, monkeypatch):
    """Returns how many engines started and how many samples they were given, since it was last called."""
    path = tmp_path / "engine.log"
    monkeypatch.setenv("STANDIN_LOG", str(path))

    def take():
        lines = path.read_text().splitlines() if path.exists() else []
        path.unlink(missing_ok=True)
        return lines.count("start"), sum(int(line.split()[2]) for line in lines if line != "start")

    return take


def test_only_new_files_are_done(run_job, write_input, tmp_path, engine_log):
    write_input("data/b.jsonl", prompts(5))
    run_job("data")
    assert engine_log() == (1, 5)
    write_input("data/a.jsonl", prompts(3))
    write_input("data/empty.jsonl", b"")
    assert len(run_job("data").rows) == 8 and engine_log() == (1, 3)
    again = run_job("data")
    assert (again.code, engine_log()) == (0, (0, 0)) and "nothing to do" in again.text


def test_limit_counts_rows_in_input_order(run_job, write_input, engine_log):
    write_input("data/a.jsonl", prompts(4))
    write_input("data/b.jsonl", prompts(4))
    for limit, work in ((3, (1, 6)), (3, (0, 0)), (6, (1, 6)), (7, (1, 2)), (100, (1, 2))):
        outcome = run_job("data", "--limit", limit, "-n", 2)
        keys = [(source, row) for source in ("a.jsonl", "b.jsonl") for row in range(4) for _ in range(2)]
        assert list(zip(outcome.column("source"), outcome.column("row"), strict=True)) == keys[: 2 * limit]
        assert engine_log() == work


def test_with_nothing_to_do_nothing_heavy_is_imported(run_job, write_input, chat_model, tmp_path):
    path = write_input("in.jsonl", [{"prompt": "a"}])
    run_job(path, model=chat_model)
    command = [sys.executable, "-m", "batchgen", "run", path, "--model", chat_model, "-o", tmp_path / "out"]
    environment = standin.environment() | {"PYTHONPROFILEIMPORTTIME": "1"}  # which a child would inherit
    log = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "pyarrow" in modules and not modules & {"torch", "transformers", "duckdb"}


def test_an_engine_fault_keeps_what_was_done_and_a_resume_does_the_rest(run_job, write_input, monkeypatch, engine_log):
    path, options = write_input("in.jsonl", prompts(10)), ("-n", 4, "--temperature", 1)
    with monkeypatch.context() as faulty:
        faulty.setenv("STANDIN_BATCH", "7")
        faulty.setenv("STANDIN_FAULT_AFTER", "14")
        broken = run_job(path, *options)
    assert (broken.code, len(broken.rows)) == (1, 14) and "illegal memory access" in broken.text
    engine_log()
    resumed = run_job(path, *options).rows
    assert engine_log() == (1, 26)
    assert resumed == run_job(path, *options, output="at-once").rows


def test_errors_count_as_done_until_they_are_retried(run_job, write_input, monkeypatch, engine_log):
    path = write_input("in.jsonl", prompts(30))
    monkeypatch.setenv("STANDIN_FAIL_EVERY", "3")
    errors = run_job(path).column("finish_reason").count("error")
    monkeypatch.delenv("STANDIN_FAIL_EVERY")
    engine_log()
    assert run_job(path).column("finish_reason").count("error") == errors > 0 and engine_log() == (0, 0)
    assert run_job(path, "--retry-errors").column("finish_reason") == ["stop"] * 30 and engine_log() == (1, errors)


def test_a_job_larger_than_the_window_gives_the_same_rows(run_job, write_input, monkeypatch):
    rows = [row if number % 7 else {"prompt_token_ids": []} for number, row in enumerate(prompts(3000))]
    path = write_input("in.jsonl", [{"id": f"row {number}"} | row for number, row in enumerate(rows)])
    expected = run_job(path, "--temperature", 1, output="small").rows
    monkeypatch.setattr(feeder, "WINDOW_SAMPLES", 200)
    monkeypatch.setattr(prefix_order, "_BATCH_SAMPLES", 100)
    monkeypatch.setattr(job, "_TABLE_ROWS", 100)
    assert run_job(path, "--temperature", 1, "--sort-memory", "50KB").rows == expected


def test_a_changed_setting_is_refused_by_name(run_job, write_input, monkeypatch):
    path = write_input("in.jsonl", [row | {"n": 1} for row in prompts(3)])
    same = "--on-too-long", "truncate"
    run_job(path, *same, "--limit", 1)
    changes = {
        "--max-tokens": [9],
        "--temperature": [0.5],
        "--top-p": [0.5],
        "--top-k": [5],
        "--min-p": [0.5],
        "-n": [2],
        "--seed": [1],
        "--raw": [],
        "--random-weights": [],
        "--dtype": ["float16"],
        "--quantize": ["fp8"],
        "--kv-dtype": ["fp8"],
        "--max-context": [100],
        "--on-too-long": ["error"],
        "--keep": ["n"],
        "--settings-from": ["n"],
        "--prompt-column": ["prompt_token_ids"],
    }
    for option, values in changes.items():
        outcome = run_job(path, *same, option, *values)
        assert outcome.code == 2 and f"\n  {option.lstrip('-')} " in outcome.text, option
    monkeypatch.setenv("STANDIN_DTYPE", "bfloat16")  # as when `auto` meets a GPU
    outcome = run_job(path, *same)
    assert outcome.code == 2 and 'dtype was "float32" and is now "bfloat16"' in outcome.text
    assert len(outcome.rows) == 1


def test_a_changed_input_or_model_is_refused_by_name(run_job, write_input, shape_model, tmp_path):
    model = shutil.copytree(shape_model, tmp_path / "model")
    (model / "model.safetensors").write_bytes(b"a" * (2 << 20))
    path = write_input("in.jsonl", prompts(3))
    run_job(path, model=model)
    write_input("in.jsonl", prompts(3, start=1))
    outcome = run_job(path, model=model)
    assert outcome.code == 2 and "in.jsonl has changed" in outcome.text

    write_input("in.jsonl", prompts(3))
    (model / "model.safetensors").write_bytes(b"b" * (2 << 20))
    (model / "chat_template.jinja").write_text("{{ messages }}")
    outcome = run_job(path, model=model)
    assert outcome.code == 2 and "model.safetensors was" in outcome.text and "chat_template.jinja was" in outcome.text


def test_what_does_not_decide_results_is_no_change(run_job, write_input, shape_model, tmp_path, monkeypatch):
    write_input("data/sub/in.jsonl", prompts(6))
    run_job("data", "--limit", 1)
    tuning = "--kv-tokens", 999, "--speculate", "off", "--sort-memory", "1MB", "--commit-every", 1, "--dtype", "float32"
    assert run_job("./data/../data/", "--limit", 2, "--temperature", 0, *tuning).code == 0
    (tmp_path / "link.jsonl").symlink_to("data/sub/in.jsonl")
    assert run_job("link.jsonl", "--limit", 3).column("source") == ["sub/in.jsonl"] * 3
    shutil.move(tmp_path / "data", tmp_path / "mount")
    write_input("mount/sub/in.jsonl", prompts(6))
    monkeypatch.chdir(tmp_path / "mount")
    outcome = run_job(".", model=shutil.copytree(shape_model, tmp_path / "moved"), output=tmp_path / "out")
    assert (outcome.code, outcome.column("row")) == (0, list(range(6)))


def test_a_resumed_run_keeps_the_first_runs_date(run_job, write_input, chat_model, tmp_path, monkeypatch):
    model = shutil.copytree(chat_model, tmp_path / "dated")
    config = json.loads((model / "tokenizer_config.json").read_text())
    config["chat_template"] = "{{ strftime_now('%Y') }} {{ messages[0].content }}"
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    path = write_input("in.jsonl", [{"prompt": "a"}] * 2)
    run_job(path, "--limit", 1, model=model)

    class Later(datetime):
        @classmethod
        def now(cls):
            return cls(2099, 1, 1)

    monkeypatch.setattr(job, "datetime", Later)
    first, resumed = run_job(path, model=model).column("output")
    assert first == resumed != run_job(path, model=model, output="fresh").column("output")[0]


def test_a_file_being_written_is_left_for_the_next_run(run_job, write_input, tmp_path):
    write_input("data/a.jsonl", prompts(2))
    (tmp_path / "data/b.jsonl").write_text('{"prompt_token_ids": [1]}\n{"prompt_tok')
    early = run_job("data")
    assert (early.code, early.column("source")) == (75, ["a.jsonl"] * 2) and "Leaving b.jsonl" in early.text
    write_input("data/b.jsonl", prompts(2))
    later = run_job("data")
    assert (later.code, later.column("finish_reason")) == (0, ["stop"] * 4)


def test_a_model_on_the_hub_is_known_by_its_commit(run_job, write_input, monkeypatch):
    path = write_input("in.jsonl", prompts(2))
    commit = files.Model(SMOLLM).folder
    run_job(path, "--limit", 1, model=SMOLLM)
    assert run_job(path, "--limit", 1, "--revision", commit.name, model=SMOLLM).code == 0
    updated = shutil.copytree(commit, path.parent / "f00d", ignore=shutil.ignore_patterns("*.safetensors"))
    monkeypatch.setattr(files, "_download", lambda *_: updated)
    outcome = run_job(path, model=SMOLLM)
    assert outcome.code == 2 and f'revision was "{commit.name}" and is now "f00d"' in outcome.text
