"""Real engines on a tiny model in float32: each route must give a single process's rows."""

import json
import random
import sys

import pytest
from numpy.testing import assert_allclose
from transformers import AddedToken, AutoTokenizer

import batchgen
from tests.engine.tiny import save_tiny_model
from tests.jobs.typed.reference import THINKING_TEMPLATE

OPTIONS = "--device", "cpu", "--max-tokens", 6, "--kv-tokens", 20_000


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny_model(folder, num_hidden_layers=1)
    return folder


def questions(documents):
    rng = random.Random(0)
    instruction = rng.choices(range(3, 96), k=15)
    texts = [instruction + rng.choices(range(3, 96), k=rng.randint(100, 300)) for _ in range(documents)]
    prompts = [text + rng.choices(range(3, 96), k=3) for text in texts for _ in range(6)]
    rng.shuffle(prompts)
    return prompts


@pytest.mark.skipif(sys.platform != "linux", reason="tensor parallelism needs Linux")
def test_two_engines_of_two_ranks_give_the_rows_of_one_process(run_job, write_input, model):
    settings = [{}, {"temperature": 0.8, "n": 2}]
    rows = [{"prompt_token_ids": prompt, "settings": settings[n % 2]} for n, prompt in enumerate(questions(6))]
    options, how = (write_input("in.jsonl", rows), *OPTIONS), {"model": model, "engine": None}
    expected = run_job(*options, output="single", **how).rows
    outcome = run_job(*options, "--gpus", 4, "--tensor-parallel", 2, **how)
    assert outcome.rows == expected and "2 x cpu" in outcome.text
    assert set(outcome.column("error")) == {None}


def test_choices_after_thinking_and_new_weights(chat_model, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<think>", "</think>")])
    tokenizer.chat_template = THINKING_TEMPLATE
    tokenizer.save_pretrained(tmp_path)
    weights = save_tiny_model(tmp_path, vocab_size=len(tokenizer), num_hidden_layers=1).state_dict()
    weights["lm_head.weight"][tokenizer.convert_tokens_to_ids("</think>")] *= 12  # so that it soon stops thinking
    prompts, tables = [f"Is {n} odd?" for n in range(6)], []
    for gpus in (None, 2):
        with batchgen.Engine(tmp_path, device="cpu", kv_tokens=4000, gpus=gpus) as engine:
            engine.load_weights(weights)
            options = {"thinking": "on", "choices": ["yes", "no way"], "temperature": 3, "max_tokens": 40}
            tables.append(engine.generate(prompts, seed=1, **options))
    single, pooled = (table.drop_columns("choice_probs").to_pylist() for table in tables)
    assert pooled == single and sum(bool(row["reasoning"] and row["output"]) for row in pooled) >= 2
    shares = ([row[0][1] for row in table["choice_probs"].to_pylist() if row] for table in tables)
    assert_allclose(*shares, rtol=1e-3)


def test_prefix_reuse_survives(command_line, write_input, model):
    prompts = questions(90)
    path = write_input("in.jsonl", [{"prompt_token_ids": prompt} for prompt in prompts])
    outcome = command_line("bench", path, "--model", model, *OPTIONS, "--gpus", 2, "--json", engine=None)
    (figures,) = json.loads(outcome.text)["files"]
    distinct = len({bytes(prompt[: end + 1]) for prompt in prompts for end in range(len(prompt))})
    assert (figures["rows"], figures["errors"]) == (540, 0)
    assert distinct <= figures["computed_prompt_tokens"] <= 1.05 * distinct
