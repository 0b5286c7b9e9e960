"""OpenAI Batch files as input."""

import json

import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

ASK = [{"role": "user", "content": "Name a colour."}]


def line(url, **body):
    return {"custom_id": "a", "method": "POST", "url": f"/v1/{url}", "body": {"model": "theirs", **body}}


def test_three_kinds_in_one_file(real, tiny):
    typed = {"type": "json_schema", "json_schema": {"name": "x", "strict": True, "schema": {"enum": ["red", "blue"]}}}
    records = [
        line("chat/completions", messages=ASK, max_completion_tokens=5, logprobs=True, top_logprobs=2, stream=False),
        line("chat/completions", messages=ASK, response_format=typed),
        line("completions", prompt=["Once upon", [7, 8]], max_tokens=3, n=2),
        line("embeddings", input=["A cat.", "", "A dog."], encoding_format="base64"),
    ]
    chat, colour, *rest = real("run", tiny.folder, records).rows
    expected = tiny.generate(tiny.chat(ASK), max_new_tokens=5)
    assert chat["logprob_tokens"] == [tiny.tokenizer.decode(token) for token in expected]
    assert [len(top) for top in chat["top_logprobs"]] == [2] * 5 and chat["custom_id"] == "a"
    assert json.loads(colour["output"]) in ("red", "blue")
    texts = [tiny.tokenizer.decode(tiny.generate(ids, max_new_tokens=3)) for ids in (tiny.ids("Once upon"), [7, 8])]
    assert [(row["sample"], row["output"]) for row in rest[:4]] == [(i, texts[i // 2]) for i in range(4)]
    cat, empty, dog = rest[4:]
    assert_allclose(cat["embedding"], tiny.states(tiny.ids("A cat."))[-1], atol=1e-4)
    assert_allclose(dog["embedding"], tiny.states(tiny.ids("A dog."))[-1], atol=1e-4)
    assert empty["error"] == "`input` is empty"


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (line("responses", input="a"), "`url` must be"),
        (line("completions", prompt="a") | {"method": "GET"}, "POST"),
        (line("completions"), "has no `prompt`"),
        (line("completions", prompt="a", echo=True), "`echo`"),
        (line("completions", prompt="a", temperature="hot"), "`temperature` must be"),
        (line("embeddings", input="a", dimensions=8), "`dimensions`"),
        (line("embeddings", input="a", temperature=1), "`temperature`"),
        (line("chat/completions", messages=ASK, reasoning_effort="low"), "`reasoning_effort`"),
        (line("chat/completions", messages=ASK, tool_choice="required"), "`tool_choice`"),
        (line("chat/completions", messages=ASK, top_logprobs=2), "`logprobs`"),
        (line("chat/completions", messages=ASK, response_format={"type": "xml"}), "`response_format`"),
        (line("chat/completions", messages=ASK, tools=[{"type": "function", "function": {"strict": True}}]), "strict"),
    ],
)
def test_no_field_is_ignored(rows_of, chat_model, record, message):
    (row,) = rows_of(chat_model, [record])
    assert message in row.error


def test_a_retry_does_only_the_failed_prompts_of_a_line(run_job, write_input, monkeypatch):
    file = write_input("in.parquet", pa.Table.from_pylist([line("completions", prompt=[[5], [6], [7]], n=2)]))
    expected = run_job(file, output="whole").rows
    with monkeypatch.context() as patch:
        patch.setenv("STANDIN_FAIL_EVERY", "3")
        assert run_job(file).column("finish_reason").count("error") == 2
    retried = run_job(file, "--retry-errors")
    assert retried.rows == expected and "2 results in" in retried.text
