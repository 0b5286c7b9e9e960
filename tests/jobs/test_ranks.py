"""Tensor parallelism on CPU ranks, over gloo."""

import contextlib
import os
import sys
from functools import partial

import numpy as np
import psutil
import pytest

from batchgen.engine.request import EngineError, EngineOptions, Sampling
from batchgen.jobs import worker
from batchgen.jobs.engine_process import EngineProcess
from batchgen.jobs.ranks import start_ranks
from tests.engine.drive import generate, make_requests, nested_prompts, unpack
from tests.engine.tiny import save_tiny_model, start
from tests.jobs.launch import Job

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
PROMPTS = nested_prompts(np.random.default_rng(4), 95)
SAMPLING = [Sampling(20), Sampling(20, temperature=0.8, top_p=0.9, frequency_penalty=0.2)] * 6 + [Sampling(60)]
MODELS = {
    "dense": ("llama", {"attention_bias": True}),
    "one KV head, tied, odd vocabulary": (
        "qwen2",
        {"num_key_value_heads": 1, "tie_word_embeddings": True, "vocab_size": 95},
    ),
    "experts": ("qwen3_moe", {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}),
}


def ranks(folder, size=2):
    options = EngineOptions(str(folder), device="cpu", kv_tokens=400)
    return contextlib.closing(EngineProcess(options, partial(start_ranks, size)))


def generate_on(engine):
    engine.start()
    engine.submit(make_requests(PROMPTS, SAMPLING, n=2))
    outputs = {}
    while len(outputs) < 2 * len(PROMPTS):
        outputs |= {result.key: result.tokens for results in engine.receive(60) for result in unpack(results)}
    return outputs


@pytest.mark.parametrize("name", MODELS)
def test_two_ranks_give_the_output_of_one(tmp_path, name):
    model = save_tiny_model(tmp_path / "first", MODELS[name][0], **MODELS[name][1])
    model.model.layers[0].self_attn.o_proj.weight.data.neg_()
    model.save_pretrained(tmp_path / "second")
    with ranks(tmp_path / "first") as engine:
        assert generate_on(engine) == generate(start(tmp_path / "first"), PROMPTS, SAMPLING, n=2)
        assert engine.call(worker.load_weights, str(tmp_path / "second")) is None
        assert generate_on(engine) == generate(start(tmp_path / "second"), PROMPTS, SAMPLING, n=2)


def test_a_dead_rank_ends_the_engine(tmp_path):
    save_tiny_model(tmp_path)
    with ranks(tmp_path) as engine:
        engine.wait_until_ready()
        (other,) = psutil.Process(engine._process.pid).children()
        os.kill(other.pid, 9)
        with pytest.raises(EngineError):
            generate_on(engine)


def test_ranks_that_do_not_divide_the_heads_are_wrong_usage(tmp_path):
    job = Job(tmp_path, rows=1)
    save_tiny_model(job.model)
    assert "does not divide a model with 4 heads" in job.run("--tensor-parallel", 3, code=2)
    assert not job.output.exists()
