"""`batchgen.Engine` on a tiny model, against transformers."""

import copy
import random
import signal
import threading

import pytest
import torch

import batchgen
from tests.engine.tiny import save_tiny_model


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    model = save_tiny_model(folder, tie_word_embeddings=True, eos_token_id=None)
    with batchgen.Engine(folder, device="cpu", kv_tokens=4000, speculate=False) as engine:
        yield engine, model, folder


def prompts(seed, count=3, length=100):
    chance = random.Random(seed)
    return [[3 + row, *chance.choices(range(3, 96), k=length - 1)] for row in range(count)]


def generated(engine, rows, **options):
    return engine.generate(rows, **{"max_tokens": 20} | options)["output_token_ids"].to_pylist()


def reference(model, rows):
    ids = torch.tensor(rows)
    tokens = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=20, do_sample=False)
    return tokens[:, ids.shape[1] :].tolist()


def test_generate_branch_continue_computes_each_prefix_once(loaded):
    engine, model, folder = loaded
    engine.load_weights(folder)
    roots = prompts(0)
    trunks = [root + output for root, output in zip(roots, generated(engine, roots, temperature=1), strict=True)]
    assert engine.counters.computed_prompt_tokens == 300

    branches = [trunk + [first] * 5 for trunk in trunks for first in (10, 11, 12, 13)]
    outputs = generated(engine, branches)
    assert outputs == reference(model, branches)
    # An output's last token was drawn but never read, so it is computed now.
    assert engine.counters.computed_prompt_tokens <= 300 + (3 + 12 * 5)

    leaves = [branch + output + [7, 8] for branch, output in zip(branches, outputs, strict=True)]
    assert generated(engine, leaves) == reference(model, leaves)
    assert engine.counters.computed_prompt_tokens <= 300 + (3 + 12 * 5) + 12 * 3
    assert engine.counters.prompt_tokens == 300 + 12 * 125 + 12 * 147


def test_new_weights_answer_from_the_next_call_and_wrong_ones_change_nothing(loaded):
    engine, model, folder = loaded
    rows, trained = prompts(1), copy.deepcopy(model)
    for parameter in trained.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    before, after, weights = reference(model, rows), reference(trained, rows), trained.state_dict()
    assert generated(engine, rows) == before != after

    for wrong, message in [
        (weights | {"model.norm.weight": torch.ones(3)}, "norm.weight is"),
        ({name: tensor for name, tensor in weights.items() if "layers.1.mlp" not in name}, "lack 3 tensors"),
        (folder.parent, "no model.safetensors"),
    ]:
        with pytest.raises(batchgen.UsageError, match=message):
            engine.load_weights(wrong)
    assert generated(engine, rows) == before

    engine.load_weights(weights)
    assert generated(engine, rows) == after  # the cache held these prompts under the old weights
    engine.load_weights(folder)
    assert generated(engine, rows) == before


def test_an_interrupted_call_leaves_no_work_behind(loaded):
    engine, model, _ = loaded
    threading.Timer(0.5, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        engine.generate(prompts(2, count=90), n=100, max_tokens=400, temperature=1)
    rows = prompts(3)
    assert generated(engine, rows) == reference(model, rows)
    assert engine.counters.output_tokens == 3 * 20


@torch.no_grad()
def test_scores_and_embeddings_equal_transformers(loaded):
    engine, model, _ = loaded
    rows = prompts(4, length=30)
    ids = torch.tensor(rows)
    logprobs = model(ids).logits.log_softmax(-1)[:, 24:-1].gather(2, ids[:, 25:, None]).sum((1, 2))
    scores = engine.score(
        [{"prompt_token_ids": row[:25], "answer": row[25:]} for row in rows], continuation_column="answer"
    )
    assert scores["logprob"].to_pylist() == pytest.approx(logprobs.tolist(), abs=1e-3)

    *vectors, failed = engine.embed([*rows, []])["embedding"].to_pylist()
    similarity = torch.cosine_similarity(torch.tensor(vectors), model.model(ids).last_hidden_state[:, -1])
    assert similarity.tolist() == pytest.approx([1] * 3, abs=1e-5) and failed is None
