"""Penalties, logprobs, choices, scores and embeddings through the command line, against transformers in fp32."""

import json
import shutil
import weakref

import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

from batchgen.engine.model.decoder import Decoder
from batchgen.engine.request import Sampling
from batchgen.engine.runner import sampler
from tests.engine.drive import results_of
from tests.engine.tiny import save_tiny_model, start
from tests.jobs.typed.reference import ids_of

PROMPT = "Name a colour, a colour, a colour."


def with_openai_penalties(tiny, prompt, count, frequency, presence, bias):
    output = []
    for _ in range(count):
        logits = tiny.logprobs(prompt, [*output, 0])[-1]
        seen = np.bincount(np.array(output, int), minlength=len(logits))
        logits[list(bias)] += list(bias.values())
        output.append(int((logits - seen * frequency - (seen > 0) * presence).argmax()))
    return output


def test_penalties_biases_and_logprobs_mix_in_one_job(real, tiny, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"repetition_penalty": 0.5}')
    prompt, bias, off = tiny.chat(PROMPT), {500: 8.0, 600: 7.5}, {"repetition_penalty": 1}
    plain = tiny.generate(prompt, max_new_tokens=12)
    settings = [
        {},
        off | {"logprobs": 3},
        off | {"frequency_penalty": 0.7, "presence_penalty": 1.5, "logit_bias": bias, "logprobs": 0},
        off | {"logit_bias": {"2": 100}, "min_tokens": 4},
        off | {"logprobs": 2, "stop": tiny.tokenizer.decode(plain[4])},
        off | {"logprobs": 1, "temperature": 2},
    ]
    records = [{"prompt": PROMPT, "settings": each} for each in settings]
    rows = real("run", folder, records, "--max-tokens", 12, "--token-ids").rows
    assert [row["output_token_ids"] for row in rows[:5]] == [
        tiny.generate(prompt, max_new_tokens=12, repetition_penalty=0.5),
        plain,
        with_openai_penalties(tiny, prompt, 12, 0.7, 1.5, bias),
        [*plain[:4], 2],
        plain[:5],
    ]
    assert rows[0]["output_token_ids"] != plain
    for row, each in zip(rows, settings, strict=True):
        if "logprobs" not in each:
            assert row["logprobs"] is None and row["top_logprobs"] is None
            continue
        assert_allclose(row["logprobs"], tiny.chosen(prompt, row["output_token_ids"]), atol=1e-4)
        for top, expected in zip(row["top_logprobs"], tiny.logprobs(prompt, row["output_token_ids"]), strict=True):
            best = np.argsort(-expected)[: each["logprobs"]].tolist()
            assert [(entry["id"], entry["token"]) for entry in top] == [(i, tiny.tokenizer.decode(i)) for i in best]
            assert_allclose([entry["logprob"] for entry in top], expected[best], atol=1e-4)


def test_choices_with_several_tokens_and_a_common_start(real, tiny):
    prompt = tiny.chat(PROMPT)
    # The longer labels go on as the model would, so that they take a share that can be told from rounding.
    word, more = "card", tiny.logprobs(prompt, [*tiny.ids("card"), 0])[-1]
    second = next(
        text for i in np.argsort(-more) if (text := tiny.tokenizer.decode(i))[0] == " " and text[1:].isalpha()
    )
    labels = [word + second + " now", word, "other", word + second]
    whole = np.exp([tiny.chosen(prompt, tiny.ids(label)).sum(dtype=float) for label in labels])
    own = np.array([whole[0], whole[1] - whole[3], whole[2], whole[3] - whole[0]])
    assert whole[3] / whole[1] > 1e-4

    drawn = {"choices": ["yes", "no", "maybe"], "temperature": 1, "n": 400}
    records = [{"prompt": PROMPT}, {"prompt": PROMPT, "settings": drawn}]
    first, *samples = real("run", tiny.folder, records, "--choices", ", ".join(labels)).rows
    assert [label for label, _ in first["choice_probs"]] == labels
    assert_allclose([share for _, share in first["choice_probs"]], own / own.sum(), rtol=3e-5)
    assert (first["output"], first["finish_reason"]) == (labels[own.argmax()], "stop")
    for label, share in samples[0]["choice_probs"]:
        assert sum(sample["output"] == label for sample in samples) / 400 == pytest.approx(share, abs=0.08)


def test_scores_that_share_a_prefix_equal_those_alone(real, command_line, tiny):
    prompt = tiny.chat(PROMPT)
    texts = ["Red.", "Red and blue.", "x" + " y" * 150]
    greedy = tiny.generate(prompt, max_new_tokens=3)
    records = [{"prompt": PROMPT, "continuation": text, "output": "mine"} for text in [*texts, None, " y" * 500]]
    records.append({"prompt_token_ids": prompt, "continuation": greedy})
    rows = real("score", tiny.folder, records, "--keep", "output").rows
    for row, ids in zip(rows[:3] + rows[5:], [*map(tiny.ids, texts), greedy], strict=True):
        assert_allclose(row["token_logprobs"], tiny.chosen(prompt, ids), atol=1e-4)
        assert row["logprob"] == pytest.approx(tiny.chosen(prompt, ids).sum(), rel=1e-5)
    assert [row["is_greedy"] for row in rows] == [False, False, False, None, None, True]
    assert "`continuation` must be text" in rows[3]["error"] and "500 more" in rows[4]["error"]

    assert command_line("export", "out", "all.parquet").code == 0
    assert pq.read_table("all.parquet", columns=["output", "logprob"]).to_pylist()[0] == {
        "output": "mine",
        "logprob": rows[0]["logprob"],
    }
    again = command_line("embed", "out.jsonl", "--model", tiny.folder, "-o", "out")
    assert again.code == 2 and 'command was "score" and is now "embed"' in again.text


def test_a_long_score_holds_a_bounded_number_of_logits(tmp_path, monkeypatch):
    """A small vocabulary keeps it quick, and a small bound makes even a CPU's steps too large to take whole."""
    vocabulary, bound = 300, 256 * 300
    sizes = {"vocab_size": vocabulary, "max_position_embeddings": 8192, "hidden_size": 16, "num_hidden_layers": 1}
    save_tiny_model(tmp_path, **sizes, num_attention_heads=1, num_key_value_heads=1)
    alive, held, compute = weakref.WeakSet(), [], Decoder.logits

    def watched(*arguments):
        logits = compute(*arguments)
        alive.add(logits.untyped_storage())
        held.append(sum(storage.nbytes() for storage in alive) // logits.element_size())
        return logits

    monkeypatch.setattr(sampler, "LOGITS_AT_ONCE", bound)
    monkeypatch.setattr(Decoder, "logits", watched)
    scoring = Sampling(1, logprobs=1, forced=(tuple(token % vocabulary for token in range(8000)),))
    (result,) = results_of(start(tmp_path, kv_tokens=9000), [[5]], scoring).values()
    assert len(result.logprobs.chosen) == 8000
    assert max(held) == bound


def save_pooling(tiny, folder, pooling, modules=("Pooling", "Normalize"), **files):
    shutil.copytree(tiny.folder, folder)
    names = enumerate(("Transformer", *modules))
    files["modules"] = [
        {"path": f"{i}_{n}" if i else "", "type": f"sentence_transformers.models.{n}"} for i, n in names
    ]
    (folder / "1_Pooling").mkdir()
    for name, contents in (files | {"1_Pooling/config": pooling}).items():
        (folder / f"{name}.json").write_text(json.dumps(contents))
    return folder


@pytest.mark.parametrize(
    ("pooling", "weights"),
    [
        (None, lambda place: place == place[-1]),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": False}, np.ones_like),
        ({"pooling_mode": "weightedmean"}, lambda place: place),
        ({"pooling_mode_cls_token": True}, lambda place: place == 1),
    ],
)
def test_embeddings_follow_the_pooling_config(real, tiny, tmp_path, pooling, weights):
    folder = save_pooling(tiny, tmp_path / "model", pooling) if pooling else tiny.folder
    texts = ["a", "The cat sat.", "The cat sat. And then it left."]
    *rows, failed = real("embed", folder, [{"prompt": text} for text in [*texts, ""]]).rows
    for row, text in zip(rows, texts, strict=True):
        states = tiny.states(tiny.ids(text))
        expected = np.average(states, 0, weights(np.arange(1, len(states) + 1)))
        assert_allclose(row["embedding"], expected / np.linalg.norm(expected) if pooling else expected, atol=1e-4)
    assert failed["embedding"] is None and "is empty" in failed["error"]


def test_a_text_to_embed_is_prepared_as_the_model_says(rows_of, tiny, tmp_path):
    files = {
        "sentence_bert_config": {"max_seq_length": 6, "do_lower_case": True},
        "config_sentence_transformers": {"prompts": {"query": "Query: "}, "default_prompt_name": "query"},
    }
    folder = save_pooling(tiny, tmp_path / "model", {"pooling_mode_lasttoken": True}, **files)
    records = [{"prompt": "Cat"}, {"prompt": "one two three four five six"}]
    short, long = rows_of(folder, records, task="embed", on_too_long="truncate")
    assert (ids_of(short), ids_of(long)) == (tiny.ids("query: cat"), tiny.ids("query: one two three four"))
    assert "limit of 6" in rows_of(folder, records, task="embed")[1].error


@pytest.mark.parametrize(
    ("pooling", "modules", "named"),
    [({"pooling_mode_max_tokens": True}, ["Pooling"], "max_tokens"), ({}, ["Pooling", "Dense"], "Dense")],
)
def test_other_pooling_is_refused_by_name(real, tiny, tmp_path, pooling, modules, named):
    outcome = real("embed", save_pooling(tiny, tmp_path / "model", pooling, modules), [{"prompt": "a"}])
    assert outcome.code == 2 and named in outcome.text and not outcome.output.exists()


def test_the_summary_counts_the_tokens_of_the_labels_that_this_run_chose(real, tiny):
    records, options = [{"prompt": PROMPT}] * 3, ("--choices", "yes,no way")
    before = sum(real("run", tiny.folder, records, *options, "--limit", 1).column("output_tokens"))
    rest = real("run", tiny.folder, records, *options)
    assert before and f"output tokens  {sum(rest.column('output_tokens')) - before}\n" in rest.text
