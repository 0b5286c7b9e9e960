import json
import os
import pty
import subprocess
import sys
import termios
from itertools import islice

import numpy as np
import pyarrow.parquet as pq
import pytest

from batchgen.jobs import progress, workloads
from batchgen.jobs.arguments import model_options, run_options
from tests import standin

ROWS = [{"prompt_token_ids": [1, 2, number]} for number in range(5)]


def test_command_line_beats_variable_beats_config(run_job, write_input, tmp_path, monkeypatch):
    (tmp_path / "job.toml").write_text('max-tokens = 1\ntop_k = 5\nn = 2\ntoken-ids = true\nkeep = ["a", "b"]\n')
    monkeypatch.setenv("BATCHGEN_MAX_TOKENS", "2")
    monkeypatch.setenv("BATCHGEN_TOP_K", "6")
    path = write_input("in.jsonl", [ROWS[0] | {"a": 1, "b": 2}])
    outcome = run_job(path, "--config", "job.toml", "--max-tokens", 3)
    assert (outcome.column("output_tokens"), outcome.column("b")) == ([3, 3], [2, 2])
    for shown in ("3  (command line)", "6  (BATCHGEN_TOP_K)", "2  (job.toml)", "0.0  (default)"):
        assert shown in outcome.text


def test_a_stop_string_from_a_variable_keeps_its_spaces(run_job, write_input, chat_model, monkeypatch):
    monkeypatch.setenv("BATCHGEN_STOP", "the end, at last")
    assert "['the end, at last']" in run_job(write_input("in.jsonl", ROWS), "--dry-run", model=chat_model).text


def test_the_default_output_and_the_summary(command_line, write_input, shape_model, tmp_path):
    path = write_input("data/my rows.jsonl", [*ROWS, {"prompt_token_ids": []}])
    outcome = command_line("run", path, "--model", shape_model, "--max-tokens", 2)
    assert len(pq.read_table(tmp_path / "my rows.out")) == 6
    assert "6 rows, 6 results, 1 errors, 5 cut off by length" in outcome.text
    assert "1 like my rows.jsonl row 5: `prompt_token_ids` is empty" in outcome.text
    assert f"batchgen export '{tmp_path}/my rows.out'" in outcome.text


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--temperature", "-1"], 2, "`temperature` must be"),
        (["-n", "0"], 2, "`n` must be"),
        (["--stop", "x"], 2, "`stop` needs a tokenizer"),
        (["--stop", ""], 2, "not empty"),
        (["--sort-memory", "lots"], 2, "not a size"),
        (["--max-runtime", "1:30"], 2, "not a time"),
        (["--settings-from", "colour"], 2, "not one of the settings"),
        (["--prompt-column", "text"], 2, "in.jsonl has no column `text`. Its columns are 'prompt_token_ids'"),
        (["--model", "./nowhere"], 2, "no model folder"),
        (["--model", "."], 2, "has no config.json"),
        (["--model", "awq"], 1, "quantised with awq are not supported"),
        (["--config", "absent.toml"], 2, "Cannot read absent.toml"),
        (["--config", "in.jsonl"], 2, "Cannot read in.jsonl"),
        (["--config", "typo.toml"], 2, "Did you mean `max_tokens`"),
        (["--config", "half.toml"], 2, "'1.5' is not a valid integer"),
        (["-o", "in.jsonl/out"], 1, "Not a directory"),
        (["-o", "nothing://here"], 2, "Cannot open"),
        (["absent.jsonl"], 2, "does not exist"),
    ],
)
def test_a_mistake_is_a_message_before_the_model_loads(
    run_job, write_input, tmp_path, monkeypatch, arguments, code, message
):
    monkeypatch.setenv("STANDIN_LOG", str(tmp_path / "engine.log"))
    standin.save_shape(tmp_path / "awq", quantization_config={"quant_method": "awq"})
    (tmp_path / "typo.toml").write_text("max_token = 1")
    (tmp_path / "half.toml").write_text("max_tokens = 1.5")
    outcome = run_job(write_input("in.jsonl", ROWS), *arguments)
    assert outcome.code == code and message in outcome.text
    assert not (tmp_path / "engine.log").exists()


def test_an_empty_input_fails(run_job, write_input):
    outcome = run_job(write_input("in.jsonl", b"\n"))
    assert outcome.code == 1 and "no rows" in outcome.text


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("max_runtime", "90", 90),
        ("max_runtime", "1h30m", 5400),
        ("max_runtime", "0.5s", 0.5),
        ("max_runtime", "1-02:00:03", 93603),
        ("sort_memory", "1.5GB", 3 << 29),
        ("sort_memory", "64MiB", 64 << 20),
        ("sort_memory", "1000", 1000),
    ],
)
def test_times_and_sizes(name, text, value):
    option = next(option for option in (*run_options(), *model_options()) if option.name == name)
    assert option.type.convert(text, option, None) == value


def test_dry_run_shows_the_job_and_writes_nothing(run_job, write_input, chat_model, tmp_path):
    records = [{"id": 1, "prompt": "a b c"}, {"id": 2, "prompt": "a b c"}, {"id": 3, "prompt": ""}]
    outcome = run_job(write_input("in.jsonl", records), "--dry-run", "-n", 2, model=chat_model, engine=None)
    assert outcome.code == 0 and not (tmp_path / "out").exists()
    for shown in (
        "<|im_start|>user\na b c<|im_end|>\n<|im_start|>assistant\n",
        "3, giving 6 results",
        "saves about 50.0%",
        "1 like in.jsonl row 2: `prompt` is empty",
        "id: int64",
    ):
        assert shown in outcome.text


def test_bench_times_each_file_from_an_empty_engine(command_line, write_input, shape_model, tmp_path):
    paths = write_input("a.jsonl", ROWS), write_input("b.jsonl", ROWS[:2])
    report = json.loads(command_line("bench", *paths, "--model", shape_model, "--max-tokens", 2, "--json").text)
    assert [(file["rows"], file["prompt_tokens"], file["output_tokens"]) for file in report["files"]] == [
        (5, 15, 10),
        (2, 6, 4),
    ]
    assert all(
        0 < f["first_submitted_seconds"] <= f["last_submitted_seconds"] < f["job_seconds"] for f in report["files"]
    )
    assert "b.jsonl" in command_line("bench", *paths, "--model", shape_model).text
    assert sorted(os.listdir(tmp_path)) == ["a.jsonl", "b.jsonl"]


def test_progress_is_plain_lines_in_a_log(run_job, write_input, monkeypatch):
    monkeypatch.setattr(progress, "_LINE_SECONDS", (0, 0))
    text = run_job(write_input("in.jsonl", ROWS)).text
    assert "5 of 5 rows, tokens/s: " in text and "\r" not in text


def test_progress_is_a_bar_on_a_terminal(write_input, shape_model, tmp_path):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    command = standin.command("run", write_input("in.jsonl", ROWS), "--model", shape_model, "-o", tmp_path / "out")
    subprocess.run(command, env=standin.environment(), stderr=theirs, check=True)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours)
    os.close(theirs)
    assert "100%|" in shown and "5/5" in shown and "tokens/s" in shown


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "batchgen", "run", "--help"]
    done = subprocess.run(command, env=standin.environment(), capture_output=True, text=True, check=True)
    modules = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--max-tokens" in done.stdout and "click" in modules and not modules & {"numpy", "pyarrow", "fsspec"}


def test_a_quiet_run_speaks_only_of_its_new_error_rows(run_job, write_input):
    assert run_job(write_input("in.jsonl", ROWS), "--quiet").text == ""
    path = write_input("in.jsonl", [*ROWS, {"prompt_token_ids": [10**9]}])
    first = run_job(path, "--quiet", "--overwrite")
    assert first.code == 0 and "wrote error rows" in first.text and "1 like in.jsonl row 5" in first.text
    assert run_job(path, "--quiet").text == ""


def test_the_draft_head_s_workloads_share_no_prompt(write_input, tmp_path):
    write_input("banking77_test.csv", b"text,category\n" + b"".join(b"card %d,lost\n" % (i % 7) for i in range(12)))
    for name in ("test", "train_2000"):
        write_input(f"gsm8k_{name}.jsonl", [{"question": f"What is {{{name}}}?"}])
    timed, trained = (
        {row["prompt"] for row in kind(tmp_path)} for kind in (workloads.answers, workloads.other_answers)
    )
    assert (len(timed), len(trained)) == (3 * 4, 3 * 5) and not timed & trained


def test_the_token_workloads_are_valid_input(run_job, tmp_path):
    rng = np.random.default_rng(0)
    kinds = workloads.chat, workloads.fewshot, workloads.docqa, workloads.samples, workloads.classify
    workloads.write(tmp_path / "all.jsonl", (row for kind in kinds for row in islice(kind(rng, 1), 4)), rng)
    model = standin.save_shape(tmp_path / "wide", vocab_size=100_000, max_position_embeddings=32768)
    assert run_job("all.jsonl", model=model).column("finish_reason") == ["length"] * (4 * 4 + 4 * 16)
