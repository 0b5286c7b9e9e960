import pytest
import torch
from transformers import AutoTokenizer

from batchgen.engine.diagnostics.latency import measure_latency
from batchgen.engine.diagnostics.logits import check_logits
from batchgen.engine.request import EngineError, EngineOptions
from batchgen.engine.start import start_engine
from tests.engine.drive import SMOL
from tests.engine.tiny import save_tiny_model


def test_the_logit_check_passes_the_right_weights_and_fails_wrong_ones(tmp_path):
    save_tiny_model(tmp_path)
    options = EngineOptions(str(tmp_path), device="cpu")
    loop = start_engine(options)
    assert check_logits(loop, options)["engine_worst_error"] < 1e-4
    loop.device.model.weights.layers[0].down.mul_(1.1)
    assert check_logits(loop, options)["engine_mean_error"] > 1e-2


def test_latency_counts_steps_and_refuses_what_cannot_fit(tmp_path):
    save_tiny_model(tmp_path)
    loop = start_engine(EngineOptions(str(tmp_path), device="cpu", kv_tokens=2000))
    assert measure_latency(loop, batch=8, length=100)["prefill_steps"] == 2
    with pytest.raises(EngineError, match="2000 KV tokens"):
        measure_latency(loop, batch=80, length=100)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_logits_on_the_gpu_are_as_close_as_those_of_transformers(dtype):
    options = EngineOptions(SMOL, device="cuda", dtype=dtype, kv_tokens=50_000)
    loop, tokenizer = start_engine(options), AutoTokenizer.from_pretrained(SMOL)
    if dtype == "float16":  # on Triton alone, as when FlashInfer is missing
        loop.device.attention.chunks.library.prepare = lambda wait=False: None
    ledger = " ".join(f"On day {day} the shop sold {day * 7 % 31} loaves." for day in range(100))
    notes = [" ".join(f"Shelf {shelf} holds {shelf * 3} {good}." for shelf in range(30)) for good in ("jars", "tins")]
    texts = [f"{ledger}\n{note}\nCopy the line about shelf {shelf}." for note in notes for shelf in range(24)]
    chats = [[{"role": "user", "content": text}] for text in [*texts, "Count to twenty."]]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    figures = check_logits(loop, options, prompts)
    print(dtype, figures)
    assert figures["engine_mean_error"] < 1.25 * figures["transformers_mean_error"]
    assert figures["engine_worst_error"] < 2 * figures["transformers_worst_error"]
