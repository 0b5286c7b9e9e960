"""A model's sizes and end tokens are found wherever its family keeps them, and its code runs only when trusted."""

import json
import shutil

import pytest

from batchgen.pipeline.errors import UsageError
from batchgen.pipeline.model import files
from batchgen.pipeline.model.files import Model

LONG = {"vocab_size": 50, "max_position_embeddings": 900, "original_max_position_embeddings": 70}


def model_of(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return Model(str(folder))


@pytest.mark.parametrize(
    ("config", "rope_length"),
    [
        ({"vocab_size": 50, "n_positions": 70}, None),
        ({"vocab_size": 50, "max_seq_len": 70}, None),
        ({"text_config": {"vocab_size": 50, "max_position_embeddings": 70}}, None),
        (LONG | {"rope_scaling": {"type": "longrope"}}, 71),
        (LONG | {"rope_scaling": {"type": "su"}}, 71),
        ({"vocab_size": 50, "max_position_embeddings": 70, "rope_parameters": {"rope_type": "dynamic"}}, 71),
    ],
)
def test_sizes_that_are_written_down_need_no_transformers(tmp_path, monkeypatch, config, rope_length):
    monkeypatch.delattr(files, "ask_transformers")
    model = model_of(tmp_path, config)
    assert (model.vocab_size, model.max_context) == (50, 70)
    assert (model.rope_length(70), model.rope_length(71)) == (None, rope_length)


def test_sizes_that_are_left_out_are_the_familys_defaults(tmp_path):
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "eos_token_id": 7}
    model = model_of(tmp_path, {"model_type": "gemma3", "eos_token_id": [1, 106], "text_config": text})
    assert (model.vocab_size, model.max_context, model.end_tokens) == (262208, 131072, {1, 7, 106})


def test_a_tokenizers_own_code_runs_only_when_trusted(chat_model, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, ran = tmp_path / "model", tmp_path / "ran"
    folder.mkdir()
    shutil.copy(chat_model / "tokenizer.json", folder)
    code = "from transformers import PreTrainedTokenizerFast\nclass Own(PreTrainedTokenizerFast): pass\n"
    (folder / "own.py").write_text(f"{code}open({str(ran)!r}, 'w').close()\n")
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "the processor's"}))
    with pytest.raises(UsageError, match="--trust-remote-code"):
        _ = model_of(folder, {"model_type": "own"}).tokenizer
    assert not ran.exists()
    assert Model(str(folder), trust_remote_code=True).tokenizer.chat_template == "the processor's"
    assert ran.exists()
