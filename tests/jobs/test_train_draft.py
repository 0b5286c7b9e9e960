"""train-draft reads a run back exactly, and its head is accepted in the engine as often as it reports."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from transformers import AutoTokenizer

from batchgen.engine.request import Sampling
from batchgen.engine.training import train
from batchgen.jobs.past_run import PastRun
from batchgen.pipeline.errors import BatchgenError
from tests import standin
from tests.engine.drive import generate
from tests.engine.tiny import save_tiny_model, start

LENGTH, DRAFTS = 17, 2


def tokens_a_step(model, prompts, draft):
    """In the real engine, with DRAFTS drafts for every row and step."""
    loop, row_steps = start(model, kv_tokens=4000, draft=draft), []
    policy = loop.scheduler.planner.drafts
    policy.choose = lambda matches, _: (np.full(len(matches), DRAFTS), DRAFTS if draft else 0)
    policy.observe = lambda matches, *_: row_steps.append(len(matches))
    outputs = generate(loop, prompts, Sampling(LENGTH))
    return len(prompts) * (LENGTH - 1) / sum(row_steps), outputs


def test_a_trained_head_beats_lookup_by_what_it_reports(command_line, run_job, write_input, tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path / "model", num_hidden_layers=3)
    for layer in model.model.layers:  # at full strength, random layers make text that nothing small can predict
        layer.self_attn.o_proj.weight.data *= 0.02
        layer.mlp.down_proj.weight.data *= 0.02
    model.save_pretrained(tmp_path / "model")
    prompts = np.random.default_rng(0).integers(3, 96, (1000, 5)).tolist()
    records = [{"prompt_token_ids": prompt, "settings": {"ignore_eos": True}} for prompt in prompts[:900]]
    options = "--device", "cpu", "--max-tokens", LENGTH, "--speculate", "off", "--kv-tokens", 20000
    run_job(write_input("in.jsonl", [*records, {"prompt": "fails"}]), *options, model="model", engine=None)
    # Steps in place of seconds, so that a busy machine learns as much.
    monkeypatch.setattr(train, "_clock", lambda _: np.linspace(0, 1, 100))
    monkeypatch.setattr(train, "DRAFT_VOCABULARY", 80)
    outcome = command_line("train-draft", "out", "-o", "draft", "--model", "model")
    assert outcome.code == 0 and "read 810 results" in outcome.text and "On 90 held-out" in outcome.text

    reported = float(re.search("tokens a step(.*)", outcome.text)[1].split()[DRAFTS - 1])
    with_lookup, expected = tokens_a_step("model", prompts[900:], None)
    with_head, outputs = tokens_a_step("model", prompts[900:], "draft")
    assert outputs == expected
    assert with_head - 1 > 2 * (with_lookup - 1)
    assert with_head == pytest.approx(reported, abs=0.12)

    write_input("unseen.jsonl", [{"prompt_token_ids": prompt} for prompt in prompts[900:903]])
    options = "--model", "model", "--device", "cpu", "--max-tokens", LENGTH, "--kv-tokens", 4000, "--draft", "draft"
    for weights in ((), ("--random-weights",)):
        command = [sys.executable, "-m", "batchgen", "bench", "unseen.jsonl", "--json", *map(str, options), *weights]
        report = subprocess.run(command, env=standin.environment(), capture_output=True, check=True).stdout
        assert json.loads(report)["files"][0]["drafted_tokens"] > 0


def test_prompts_are_made_again_and_outputs_tokenised_again(run_job, write_input, chat_model):
    tokenizer, questions = AutoTokenizer.from_pretrained(chat_model), ["Name a colour.", None, "Count to three."]
    outcome = run_job(
        write_input("in.jsonl", [{"q": q} for q in questions]), "--prompt-column", "q", "-n", 2, model=chat_model
    )
    expected = []
    for row in outcome.rows:
        if question := questions[row["row"]]:
            chat = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
            expected.append((chat["input_ids"], row["output"]))
    texts = PastRun("out", str(chat_model), ()).texts(10**6)
    found = [(ids[:length].tolist(), tokenizer.decode(ids[length:], skip_special_tokens=True)) for ids, length in texts]
    assert len(found) == 4 and sorted(found) == sorted(expected)


def test_a_large_run_is_sampled_evenly_within_the_room(run_job, write_input, shape_model):
    for name in "ab":
        write_input(
            f"in/{name}.jsonl", [{"prompt_token_ids": [ord(name), 3 + row % 90, 3 + row // 90]} for row in range(400)]
        )
    rows = run_job("in", "--max-tokens", 6).rows
    results = {(ord(r["source"][0]), 3 + r["row"] % 90, 3 + r["row"] // 90, *r["output_token_ids"]) for r in rows}
    found = [tuple(ids.tolist()) for ids, _ in PastRun("out", str(shape_model), ()).texts(1000)]
    assert set(found) <= results and 750 < sum(map(len, found)) <= 1000
    assert 0.3 < np.mean([ids[0] == ord("a") for ids in found]) < 0.7
    assert 750 < sum(len(ids) + 15 for ids, _ in PastRun("out", str(shape_model), ()).texts(1000, padding=15)) <= 1000


def test_one_shard_of_a_moved_input_is_read_back(run_job, write_input, shape_model, tmp_path):
    write_input("in/a.jsonl", [{"prompt_token_ids": [5, 3 + row]} for row in range(20)])
    rows = run_job("in", "--shard", "1/2", "--max-tokens", 3).rows
    (tmp_path / "in").rename("moved")
    found = [ids.tolist() for ids, _ in PastRun("out", str(shape_model), ["moved"]).texts(1000)]
    assert len(found) == 10 and sorted(found) == sorted([5, 3 + r["row"], *r["output_token_ids"]] for r in rows)


@pytest.mark.parametrize("option", [("--regex", "[a-z]+"), ("--json-schema", "schema.json")])
def test_a_run_whose_rows_take_no_drafts_is_refused(run_job, write_input, chat_model, option):
    write_input("schema.json", b'{"type": "string"}')
    run_job(write_input("in.jsonl", [{"prompt": "Say something."}]), *option, model=chat_model)
    with pytest.raises(BatchgenError, match=f"was run with {option[0]}"):
        PastRun("out", str(chat_model), ())


def test_a_misspelt_draft_folder_is_refused_before_anything_is_written(run_job, write_input, tmp_path):
    source = write_input("in.jsonl", [{"prompt_token_ids": [5, 6]}])
    for name in ("./nope", "in.jsonl"):
        outcome = run_job(source, "--draft", name)
        assert outcome.code == 2 and f"no draft folder at {name}" in outcome.text and not (tmp_path / "out").exists()


def test_a_prompt_that_comes_out_differently_is_refused(run_job, write_input, shape_model, tmp_path):
    run_job(write_input("in.jsonl", [{"prompt_token_ids": [5] * 40}]), "--max-context", 20, "--on-too-long", "truncate")
    assert [length for _, length in PastRun("out", str(shape_model), ()).texts(1000)] == [10]
    manifest = tmp_path / "out/_batchgen/manifest.json"
    manifest.write_text(manifest.read_text().replace('length)": 20', 'length)": 30'))
    with pytest.raises(BatchgenError, match="had 10 tokens in the run and has 15 now"):
        list(PastRun("out", str(shape_model), ()).texts(1000))


def test_mistakes_are_refused_before_training(command_line, run_job, write_input, tmp_path):
    model = tmp_path / "model"
    save_tiny_model(model)
    source = write_input("in.jsonl", [{"prompt_token_ids": [5, 6]}])
    run_job(source, "--max-tokens", 4, model=model)
    other = shutil.copytree(model, tmp_path / "other")
    (other / "generation_config.json").write_text(json.dumps({"temperature": 0.5}))

    def refused(*arguments):
        outcome = command_line("train-draft", *arguments)
        assert outcome.code in (1, 2)
        return outcome.text

    assert "is not the output of a run" in refused("model", "-o", "draft")
    assert "--minutes" in refused("out", "-o", "draft", "--minutes", "nan")
    assert "Say where it is with --model" in refused("out", "-o", "draft")
    assert "is not the model that made" in refused("out", "-o", "draft", "--model", other)
    for taken in ("model", "out", "in.jsonl"):
        assert "is not a draft head" in refused("out", "-o", taken, "--model", model)
    assert "inside the output folder" in refused("out", "-o", "out/draft", "--model", model)
    assert not (tmp_path / "out/draft").exists()
    assert "Cannot write" in refused("out", "-o", "in.jsonl/draft", "--model", model)
    source.rename("moved.jsonl")
    assert "--input" in refused("out", "-o", "draft", "--model", model)
    (tmp_path / "moved.jsonl").rename(source)
    assert "at least 10 different prompts" in refused("out", "-o", "draft", "--model", model)


def test_the_real_command_trains_by_the_clock_and_replaces_a_head(run_job, write_input, tmp_path):
    save_tiny_model(tmp_path / "model", vocab_size=standin.VOCABULARY)
    run_job(
        write_input("in.jsonl", [{"prompt_token_ids": [5, i]} for i in range(40)]), "--max-tokens", 8, model="model"
    )
    shutil.copytree(standin.ROOT / "tests/engine/speculators_heads/plain", "draft")
    command = standin.command("train-draft", "out", "-o", "draft", "--model", "model", "--minutes", 0.005)
    done = subprocess.run(command, env=standin.environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert start("model", draft="draft", kv_tokens=100).device.drafter.head.taps == (0, 1)


def test_templates_and_system_prompts_are_applied_again(run_job, write_input, chat_model):
    options = "--template", "Spell {{ word }}.", "--system", "Be brief.", "--token-ids"
    (row,) = run_job(write_input("in.jsonl", [{"word": "cat"}]), *options, model=chat_model).rows
    run = PastRun("out", str(chat_model), ())
    ((ids, length),) = run.texts(10**6)
    (prompt,) = run.plan.model.tokenizer.decode([ids[:length].tolist()])
    assert prompt == "system\nBe brief.\nuser\nSpell cat.\nassistant\n"
    assert ids[length:].tolist() == row["output_token_ids"]
