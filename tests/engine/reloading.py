"""Compares an engine with what transformers loads from the same folder."""

import pytest
import torch
from transformers import AutoConfig

from batchgen.engine.diagnostics.logits import plain_kernels
from batchgen.engine.model.hosted.build import auto_class
from batchgen.engine.request import Sampling
from tests.engine.drive import results_of


@plain_kernels()
def assert_as_transformers(loop, folder, **loading):
    prompt, output = list(range(3, 50)), (7, 8, 9)
    kind = auto_class(AutoConfig.from_pretrained(folder))
    model = kind.from_pretrained(folder, attn_implementation="eager", **loading)
    expected = model(torch.tensor([[*prompt, *output]])).logits[0, -4:-1].log_softmax(1)[range(3), output]
    result = results_of(loop, [prompt], Sampling(3, forced=(output,), logprobs=0))[0, 0]
    assert result.logprobs.chosen == pytest.approx(expected.tolist(), abs=2e-4)
