import json
import shutil
from datetime import datetime

import pytest
import torch
from transformers import AddedToken, AutoTokenizer

from batchgen.jobs.options import Options
from batchgen.jobs.plan import make_plan
from batchgen.pipeline.input.files import find_inputs
from batchgen.pipeline.job_input import JobInput
from tests.engine.tiny import save_tiny_model
from tests.jobs.typed.reference import THINKING_TEMPLATE, Reference


@pytest.fixture(scope="session")
def tiny(chat_model, tmp_path_factory):
    """A random model with SmolLM2's tokenizer and chat template."""
    folder = shutil.copytree(chat_model, tmp_path_factory.mktemp("tiny"), dirs_exist_ok=True)
    return Reference(folder, save_tiny_model(folder, vocab_size=49152), AutoTokenizer.from_pretrained(folder))


@pytest.fixture(scope="session")
def thinker(chat_model, tmp_path_factory):
    """A random model whose tokenizer and template have thinking and tools."""
    folder, tokenizer = tmp_path_factory.mktemp("thinker"), AutoTokenizer.from_pretrained(chat_model)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<think>", "</think>")])
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<|python_tag|>"], special_tokens=True)
    tokenizer.chat_template = THINKING_TEMPLATE
    tokenizer.save_pretrained(folder)
    model = save_tiny_model(folder, vocab_size=len(tokenizer), tie_word_embeddings=False)
    with torch.no_grad():
        model.lm_head.weight[tokenizer.convert_tokens_to_ids("</think>")] *= 8  # so that it soon stops thinking
    model.save_pretrained(folder)
    return Reference(folder, model, tokenizer)


@pytest.fixture
def real(command_line, write_input):
    """Runs a command on these records with the real engine."""

    def run(command, model, records, *options, output="out"):
        arguments = write_input(f"{output}.jsonl", records), "--model", model, "-o", output, *options
        return command_line(command, *arguments, "--device", "cpu", "--kv-tokens", 4000, engine=None, output=output)

    return run


@pytest.fixture
def scripted(run_job, write_input, thinker, tmp_path, monkeypatch):
    """Runs a job in which the model says these texts, one for each request in turn."""

    def run(records, texts, *options):
        (tmp_path / "script.json").write_text(json.dumps([thinker.ids(text) for text in texts]))
        monkeypatch.setenv("STANDIN_SCRIPT", str(tmp_path / "script.json"))
        return run_job(write_input("in.jsonl", records), "--overwrite", *options, model=thinker.folder)

    return run


@pytest.fixture
def rows_of(write_input, cached_tokenizers):
    """The rows as they would go to the engine."""

    def make(model, records, **options):
        plan = make_plan(Options((str(write_input("rows.jsonl", records)),), model=str(model), **options))
        job_input = JobInput(find_inputs(plan.options.inputs).files, plan.rows, None)
        arrivals = job_input.arrivals(plan.model, datetime.now(), lambda: None, print)
        return [row for arrival in arrivals for row in arrival.rows]

    return make
