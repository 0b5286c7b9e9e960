"""Prompts, settings and stopping, from the input file to the results."""

import json
import shutil

import pyarrow as pa
import pytest
from transformers import AutoTokenizer

from batchgen.engine.request import Sampling
from tests import standin


@pytest.fixture(scope="module")
def reference(chat_model):
    return AutoTokenizer.from_pretrained(chat_model)


def greedy(prompt, max_tokens=4096, stop_ids=(standin.END,)):
    return standin.generate(prompt, 0, 0, Sampling(max_tokens, stop_token_ids=frozenset(stop_ids)))[0]


def chat_ids(reference, text):
    messages = [{"role": "user", "content": text}]
    return reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def test_each_kind_of_prompt_reaches_the_engine_as_transformers_would_send_it(
    run_job, write_input, chat_model, reference
):
    ids = chat_ids(reference, "Name a colour.")
    records = [
        {"prompt": "Name a colour."},
        {"messages": [{"role": "user", "content": "Name a colour."}], "prompt": None},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Name a colour."}]}]},
        {"messages": json.dumps([{"role": "user", "content": "Name a colour."}])},
        {"prompt_token_ids": ids},
    ]
    table = pa.table(
        {"prompt": [None] * 2, "prompt_token_ids": [ids, None], "messages": [None, records[1]["messages"]]}
    )
    inputs = write_input("a.jsonl", records), write_input("b.parquet", table)
    rows = run_job(*inputs, "--token-ids", model=chat_model).rows
    tokens = greedy(ids)
    assert len(rows) == 7
    for row in rows:
        assert row["output_token_ids"] == tokens and tokens[-1] == standin.END
        assert (row["output"], row["finish_reason"]) == (reference.decode(tokens[:-1]), "stop")
        assert (row["prompt_tokens"], row["output_tokens"], row["truncated"]) == (len(ids), len(tokens), False)


def test_only_a_raw_prompt_may_hold_control_tokens(run_job, write_input, chat_model, reference):
    path = write_input("in.jsonl", [{"text": "<|im_start|>user\nhi<|im_end|>", "prompt": "unused"}])
    raw = run_job(path, "--raw", "--prompt-column", "text", "--token-ids", model=chat_model, output="raw")
    assert raw.column("output_token_ids") == [greedy(reference("<|im_start|>user\nhi<|im_end|>")["input_ids"])]
    templated = run_job(path, "--prompt-column", "text", model=chat_model)
    assert templated.column("prompt_tokens")[0] > len(chat_ids(reference, "<|im_start|>user\nhi<|im_end|>")) + 8


BAD_ROWS = [
    ({}, "no prompt"),
    ({"prompt": None}, "no prompt"),
    ({"prompt": ""}, "`prompt` is empty"),
    ({"prompt": 7}, "must be text, not 7"),
    ({"prompt": ["a"]}, "must be text"),
    ({"prompt": "a", "prompt_token_ids": [1]}, "both `prompt` and `prompt_token_ids`"),
    ({"prompt": "a" * 8_000_001}, "over the limit of 8,000,000"),
    ({"prompt_token_ids": []}, "is empty"),
    ({"prompt_token_ids": [1, 49152]}, "holds 49152"),
    ({"prompt_token_ids": [-1]}, "holds -1"),
    ({"prompt_token_ids": [2**32 + 1]}, "holds 4294967297"),
    ({"prompt_token_ids": [1, None]}, "holds None"),
    ({"prompt_token_ids": [True]}, "holds True"),
    ({"prompt_token_ids": "1 2"}, "must be a list"),
    ({"prompt_token_ids": [5] * 8192}, "8,192 tokens, which leaves no room in a context of 8,192"),
    ({"prompt": "a", "settings": "cold"}, "`settings` must be an object"),
    ({"prompt": "a", "settings": '{"stop": "\\ud800"}'}, "`settings` must be an object"),
    ({"prompt": "a", "settings": {"max_token": 1}}, "did you mean `max_tokens`"),
    ({"prompt": "a", "settings": {"max_tokens": 0}}, "`max_tokens` must be"),
    ({"prompt": "a", "settings": {"max_tokens": 1.5}}, "`max_tokens` must be"),
    ({"prompt": "a", "settings": {"max_tokens": True}}, "`max_tokens` must be"),
    ({"prompt": "a", "settings": {"temperature": "0.7"}}, "`temperature` must be"),
    ({"prompt": "a", "settings": {"temperature": float("inf")}}, "`temperature` must be"),
    ({"prompt": "a", "settings": {"top_p": 0}}, "`top_p` must be"),
    ({"prompt": "a", "settings": {"n": 10**9}}, "from 1 to 16,384"),
    ({"prompt": "a", "settings": {"stop": [""]}}, "`stop` must be"),
    ({"prompt": "a", "settings": {"stop": ["a"] * 257}}, "at most 256"),
    ({"prompt": "a", "settings": {"stop_token_ids": [49152]}}, "vocabulary"),
]


def test_a_bad_row_is_an_error_row_and_the_job_goes_on(run_job, write_input, chat_model):
    records = [{"id": number} | record for number, (record, _) in enumerate([*BAD_ROWS, ({"prompt": "fine"}, None)])]
    outcome = run_job(write_input("in.jsonl", records), model=chat_model)
    *failed, good = outcome.rows
    assert outcome.code == 0 and good["error"] is None
    for number, (row, (_, cause)) in enumerate(zip(failed, BAD_ROWS, strict=True)):
        assert (row["id"], row["finish_reason"], row["output"]) == (number, "error", None)
        assert cause in row["error"]


def test_bad_token_ids_in_a_typed_column(run_job, write_input):
    prompts = pa.array([[5], [], None, [2**32 + 5], [5, None]], pa.large_list(pa.uint64()))
    paths = [write_input(f"{n}.parquet", pa.table({"prompt_token_ids": prompts[:n]})) for n in (3, 5)]
    assert run_job(*paths).column("finish_reason") == ["stop", "error", "error", "stop", *["error"] * 4]


def test_a_failed_row_gives_a_result_for_each_sample_and_no_success_exits_1(run_job, write_input):
    records = [{"prompt_token_ids": [], "settings": {"n": 3}}, {"prompt_token_ids": [1], "settings": {"n": 2, "x": 1}}]
    outcome = run_job(write_input("in.jsonl", records))
    assert outcome.code == 1 and "No row succeeded" in outcome.text
    assert outcome.column("sample") == [0, 1, 2, 0, 1]


def test_the_engine_can_fail_a_sample(run_job, write_input, monkeypatch):
    monkeypatch.setenv("STANDIN_FAIL_EVERY", "2")
    rows = run_job(write_input("in.jsonl", [{"prompt_token_ids": [1]}]), "-n", 2).rows
    failed = next(row for row in rows if row["error"])
    assert sorted(row["finish_reason"] for row in rows) == ["error", "stop"]
    assert (failed["error"], failed["output_token_ids"]) == ("the logits are not finite", None)


def test_truncation_cuts_the_middle_and_leaves_room(run_job, write_input):
    prompt = list(range(100, 300))
    path = write_input("in.jsonl", [{"prompt_token_ids": prompt}, {"prompt_token_ids": prompt[:99]}])
    cut, whole = run_job(path, "--max-context", 100, "--max-tokens", 30, "--on-too-long", "truncate").rows
    assert (cut["truncated"], cut["prompt_tokens"], whole["truncated"]) == (True, 70, False)
    assert cut["output_token_ids"] == greedy(prompt[:35] + prompt[-35:], 30)


def test_end_tokens_stop_ids_and_ignore_eos(run_job, write_input, chat_model, reference):
    endless = greedy([5], 50, stop_ids=())
    later = endless[endless.index(standin.END) + 1]
    settings = [{"ignore_eos": True}, {"ignore_eos": True, "stop_token_ids": [later]}, {"stop_token_ids": [endless[1]]}]
    path = write_input("in.jsonl", [{"prompt_token_ids": [5], "settings": row} for row in settings])
    rows = run_job(path, "--max-tokens", 50, "--token-ids", model=chat_model).rows
    assert [row["finish_reason"] for row in rows] == ["length", "stop", "stop"]
    assert [row["output_token_ids"] for row in rows] == [endless, endless[: endless.index(later) + 1], endless[:2]]
    assert rows[2]["output"] == reference.decode(endless[:1])


def test_text_ids_and_counts_end_at_a_stop_string(run_job, write_input, chat_model, reference):
    """The stops are slices of the full text, so they lie inside tokens and across them."""
    records, expected = [], []
    for number in range(150):
        tokens = greedy([number], 300, stop_ids=())
        texts = [reference.decode(tokens[:count], skip_special_tokens=True) for count in range(61)]
        stops = [texts[-1][start : start + 1 + number % 9] for start in (number % 70, 50)]
        stops = [stop for stop in stops if stop and "\ufffd" not in stop]
        if stops:
            count = next(n for n, text in enumerate(texts) if any(stop in text for stop in stops))
            text = min((texts[count].split(stop)[0] for stop in stops), key=len)
            records.append({"prompt_token_ids": [number], "settings": {"stop": stops, "ignore_eos": True}})
            expected.append((text, tokens[:count], count, "stop"))
    outcome = run_job(write_input("in.jsonl", records), "--max-tokens", 300, "--token-ids", model=chat_model)
    columns = map(outcome.column, ("output", "output_token_ids", "output_tokens", "finish_reason"))
    assert len(expected) > 100 and list(zip(*columns, strict=True)) == expected


def test_a_stop_string_ends_the_engines_work(command_line, write_input, chat_model, reference, monkeypatch):
    monkeypatch.setenv("STANDIN_STEP_SECONDS", "0.002")
    stop = reference.decode(greedy([5], 4, stop_ids=())[2:])
    path = write_input("in.jsonl", [{"prompt_token_ids": [5], "settings": {"stop": stop, "ignore_eos": True}}])
    outcome = command_line("bench", path, "--model", chat_model, "--json")
    assert json.loads(outcome.text)["files"][0]["output_tokens"] < 4096


def test_a_limit_inside_a_character_gives_valid_text(run_job, write_input, chat_model, reference):
    path = write_input("in.jsonl", [{"prompt_token_ids": [number]} for number in range(100)])
    outcome = run_job(path, "--max-tokens", 2, model=chat_model)
    outcome.table.validate(full=True)
    assert outcome.column("output") == [reference.decode(greedy([number], 2)) for number in range(100)]
    assert any(text.endswith("\ufffd") for text in outcome.column("output"))


def test_seeds(run_job, write_input):
    row, seeded = {"prompt_token_ids": [5]}, {"prompt_token_ids": [5], "settings": {"seed": 0}}
    path = write_input("in.jsonl", [row, row, seeded, seeded])

    def samples(output, *options):
        tokens = run_job(path, "--temperature", 1, "-n", 8, *options, output=output).column("output_token_ids")
        return [tuple(map(tuple, tokens[start : start + 8])) for start in range(0, 32, 8)]

    first, again, other = samples("a"), samples("b"), samples("c", "--seed", 1)
    assert first == again and len({sample for samples in first[:3] for sample in samples}) == 24
    assert first[2] == first[3] == other[2] and first[0] != other[0]


def test_row_beats_column_beats_option_beats_model(run_job, write_input, shape_model, tmp_path):
    model = shutil.copytree(shape_model, tmp_path / "model")
    (model / "generation_config.json").write_text('{"max_new_tokens": 1, "temperature": 0.6, "do_sample": true}')
    own = [{"max_tokens": 4.0}, {"max_tokens": float("nan")}, None]
    table = pa.table({"prompt_token_ids": [[5]] * 3, "settings": own, "max_tokens": [3, 3, None]})
    path = write_input("in.parquet", table)

    as_data = run_job(path, model=model, output="a")
    assert as_data.column("output_tokens") == [4, 1, 1]
    assert "add --settings-from max_tokens" in as_data.text and "0.6  (generation_config.json)" in as_data.text
    as_settings = run_job(path, "--settings-from", "max_tokens", "--max-tokens", 2, model=model)
    assert as_settings.column("output_tokens") == [4, 3, 2] and "taken as data" not in as_settings.text
