import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from batchgen.engine.model.rope import rope_table

TRAINED = {"original_max_position_embeddings": 8192}


@pytest.mark.parametrize(
    "scaling",
    [
        None,
        {"type": "linear", "factor": 4.0},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | TRAINED,
        {"type": "yarn", "factor": 4.0} | TRAINED,
        {"type": "yarn", "factor": 2.0},
        {"rope_type": "yarn", "factor": 4.0, "beta_fast": 16, "truncate": False, "attention_factor": 1.2} | TRAINED,
    ],
)
def test_the_table_is_that_of_transformers_in_both_config_layouts(scaling):
    published = {"head_dim": 128, "max_position_embeddings": 32768, "rope_theta": 5e5, "rope_scaling": scaling}
    config = LlamaConfig(**published | {"rope_scaling": scaling and dict(scaling)})
    cos, sin = LlamaRotaryEmbedding(config)(torch.zeros(1), torch.arange(2000)[None])
    expected = torch.cat([cos[0, :, :64], sin[0, :, :64]], 1)
    for layout in (published, config.to_dict()):
        torch.testing.assert_close(rope_table(layout, 128, 2000, "cpu"), expected, atol=2e-4, rtol=0)
