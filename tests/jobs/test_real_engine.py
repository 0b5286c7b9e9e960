"""The whole path on a tiny model, against transformers."""

import json
import random
import shutil

import torch
from transformers import AutoTokenizer

from tests.engine.tiny import save_tiny_model

CPU = "--device", "cpu"


def test_text_in_text_out_equals_transformers(run_job, write_input, chat_model, tmp_path):
    folder = shutil.copytree(chat_model, tmp_path / "model")
    model, tokenizer = save_tiny_model(folder, vocab_size=49152), AutoTokenizer.from_pretrained(folder)
    prompts, expected = ["Name a colour.", "Name a city.", "Count to  3."], []
    for prompt in prompts:
        inputs = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
        ids = torch.tensor([inputs["input_ids"]])
        tokens = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=40, do_sample=False)
        expected.append(tokenizer.decode(tokens[0, ids.shape[1] :], skip_special_tokens=True))
    stop = expected[0][20:27]
    records = [{"prompt": prompt} for prompt in prompts]
    records += [{"prompt": prompts[0], "settings": {"stop": stop}}, {"prompt_token_ids": [5] * 400}]

    options = *CPU, "--max-tokens", 40, "--kv-tokens", 300
    outcome = run_job(write_input("in.jsonl", records), *options, model=folder, engine=None)
    assert outcome.column("output") == [*expected, expected[0].split(stop)[0], None]
    assert outcome.column("finish_reason") == ["length"] * 3 + ["stop", "error"]
    assert "400" in outcome.rows[-1]["error"] and "300" in outcome.rows[-1]["error"]


def test_prefixes_are_shared_across_files_through_a_spill(command_line, write_input, tmp_path):
    save_tiny_model(tmp_path / "model", num_hidden_layers=1)
    rng = random.Random(0)
    documents = [rng.choices(range(3, 96), k=200) for _ in range(120)]
    prompts = [document + rng.choices(range(3, 96), k=5) for document in documents for _ in range(6)]
    rng.shuffle(prompts)
    for shard in range(20):
        write_input(f"data/{shard}.jsonl", [{"prompt_token_ids": prompt} for prompt in prompts[shard::20]])
    options = *CPU, "--max-tokens", 2, "--kv-tokens", 4000, "--sort-memory", "60KB"
    outcome = command_line("bench", "data", "--model", "model", *options, "--json", engine=None)
    (figures,) = json.loads(outcome.text)["files"]
    distinct = len({tuple(prompt[: end + 1]) for prompt in prompts for end in range(len(prompt))})
    assert (figures["rows"], figures["errors"]) == (720, 0)
    assert distinct <= figures["computed_prompt_tokens"] <= 1.05 * distinct
