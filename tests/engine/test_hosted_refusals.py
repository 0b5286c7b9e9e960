"""What cannot run rightly is refused by name. No folder here has weights, so none is needed for that."""

import json

import pytest
from transformers import AutoConfig
from transformers.models.olmo2 import modeling_olmo2

from batchgen.engine.request import EngineError, EngineOptions, Sampling
from batchgen.engine.start import start_engine
from tests.engine.drive import generate
from tests.engine.tiny import SIZES, greedy, save_tiny_model, start

REMOTE_CODE = """
from transformers import Olmo2Config, Olmo2ForCausalLM

class OwnConfig(Olmo2Config):
    model_type = "own"

class OwnForCausalLM(Olmo2ForCausalLM):
    config_class = OwnConfig
"""


def save_config(folder, family, architecture, **overrides):
    config = AutoConfig.for_model(family, **SIZES | {"pad_token_id": 0} | overrides)
    config.architectures = [architecture]
    config.save_pretrained(folder)


@pytest.mark.parametrize(
    ("family", "architecture", "overrides", "cause"),
    [
        ("lfm2", "Lfm2ForCausalLM", {"layer_types": ["conv", "full_attention"]}, "layers of the type conv"),
        ("falcon_h1", "FalconH1ForCausalLM", {}, "layers of the type hybrid"),
        ("nemotron_h", "NemotronHForCausalLM", {}, "layers of the type"),
        ("qwen3_next", "Qwen3NextForCausalLM", {}, "layers of the type linear_attention"),
        ("deepseek_v32", "DeepseekV32ForCausalLM", {}, "layers of the type"),
        ("bloom", "BloomForCausalLM", {}, "attention interface"),
        ("falcon", "FalconForCausalLM", {"alibi": True}, "attention interface"),
        ("bert", "BertModel", {}, "bidirectional"),
        ("gemma3_text", "Gemma3TextModel", {"use_bidirectional_attention": True}, "bidirectional"),
        ("t5", "T5ForConditionalGeneration", {}, "encoder-decoder"),
        ("olmo2", "Olmo2ForSequenceClassification", {}, "not a causal language model"),
        ("olmo2", "Olmo2ForCausalLM", {"head_dim": 1024}, "size of 1024"),
        ("roberta", "RobertaForCausalLM", {"is_decoder": True}, "more than its id and its position"),
    ],
)
def test_a_family_is_refused_by_name(tmp_path, family, architecture, overrides, cause):
    save_config(tmp_path, family, architecture, **overrides)
    with pytest.raises(EngineError, match=f"{architecture} is not supported: .*{cause}"):
        start(tmp_path)


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [("gpt2", {"max_context": 513}, "only 512 positions"), ("olmoe", {"quantize": "fp8"}, "in FP8, experts")],
)
def test_an_option_that_a_family_cannot_honour_is_refused(tmp_path, family, options, cause):
    save_config(tmp_path, family, "SomeForCausalLM")
    with pytest.raises(EngineError, match=cause):
        start(tmp_path, **options)


@pytest.mark.parametrize(
    "leak", [lambda x: x + x.roll(1, 1), lambda x: x - x.mean(1, keepdim=True)], ids=["neighbour", "batch"]
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tokens_that_meet_in_a_layer_of_a_known_type_are_noticed(tmp_path, monkeypatch, leak, dtype):
    save_config(tmp_path, "olmo2", "Olmo2ForCausalLM")
    forward = modeling_olmo2.Olmo2MLP.forward
    monkeypatch.setattr(modeling_olmo2.Olmo2MLP, "forward", lambda self, x: forward(self, leak(x)))
    with pytest.raises(EngineError, match="more than its id and its position"):
        start_engine(EngineOptions(str(tmp_path), device="cpu", dtype=dtype))


def test_a_repositorys_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder, ran = tmp_path / "model", tmp_path / "ran"
    model = save_tiny_model(folder, "olmo2")
    (folder / "own.py").write_text(f"{REMOTE_CODE}\nopen({str(ran)!r}, 'w').close()\n")
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(EngineError, match="--trust-remote-code"):
        start(folder)
    assert not ran.exists()
    assert generate(start(folder, trust_remote_code=True), [[5, 6]], Sampling(4))[0, 0] == greedy(model, [5, 6], 4)
    assert ran.exists()
