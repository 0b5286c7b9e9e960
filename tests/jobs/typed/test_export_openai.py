"""`export --format openai`, against the types of the `openai` package and against transformers."""

import base64
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

from batchgen.pipeline.output import export

types = pytest.importorskip("openai.types")
ChatCompletion = pytest.importorskip("openai.types.chat").ChatCompletion

ASK = [{"role": "user", "content": "Name a colour."}]


def line(name, url, **body):
    return {"custom_id": name, "method": "POST", "url": f"/v1/{url}", "body": {"model": "theirs", **body}}


def validated(kind, body):
    return kind.model_validate(body, strict=True)


@pytest.fixture
def exported(command_line, tmp_path):
    """The status and body of each line, by `custom_id`, in the file's order."""

    def read():
        outcome = command_line("export", "out", "all.jsonl", "--format", "openai")
        assert outcome.code == 0, outcome.text
        lines = [json.loads(text, parse_constant=pytest.fail) for text in (tmp_path / "all.jsonl").open()]
        assert all(line.keys() == {"id", "custom_id", "response", "error"} and not line["error"] for line in lines)
        assert len({line["id"] for line in lines}) == len({line["custom_id"] for line in lines}) == len(lines)
        return {line["custom_id"]: (line["response"]["status_code"], line["response"]["body"]) for line in lines}

    return read


def test_each_kind_of_request_gets_its_kind_of_body(real, tiny, exported):
    records = [
        line("chat", "chat/completions", messages=ASK, max_tokens=4, n=2, logprobs=True, top_logprobs=3),
        line("plain", "chat/completions", messages=ASK, max_tokens=4, logprobs=True),
        line("text", "completions", prompt=["Once upon a time", [7, 8]], max_tokens=3, n=2, logprobs=2),
        line("floats", "embeddings", input=["A cat.", "A small dog."]),
        line("bytes", "embeddings", input="A cat.", encoding_format="base64"),
        line("refused", "chat/completions", messages=ASK, stream=True),
        line("half wrong", "embeddings", input=["A cat.", ""]),
    ]
    real("run", tiny.folder, "\n".join([*map(json.dumps, records), "{no JSON"]).encode())
    lines = exported()
    assert list(lines) == [*(record["custom_id"] for record in records), None]
    assert [status for status, _ in lines.values()] == [200] * 5 + [400] * 3
    body = {name: body for name, (_, body) in lines.items()}

    chat, prompt = validated(ChatCompletion, body["chat"]), tiny.chat(ASK)
    assert chat.model == "theirs"
    output = tiny.generate(prompt, max_new_tokens=4)
    choices = [(choice.index, choice.message.content, choice.finish_reason) for choice in chat.choices]
    assert choices == [(index, tiny.tokenizer.decode(output), "length") for index in range(2)]
    assert chat.usage.to_dict() == {
        "prompt_tokens": len(prompt),
        "completion_tokens": 8,
        "total_tokens": len(prompt) + 8,
    }
    tokens = chat.choices[1].logprobs.content
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == choices[1][1]
    likeliest = -np.sort(-tiny.logprobs(prompt, output))[:, :3]
    assert_allclose([token.logprob for token in tokens], likeliest[:, 0], atol=1e-4)
    assert_allclose([[top.logprob for top in token.top_logprobs] for token in tokens], likeliest, atol=1e-4)
    assert validated(ChatCompletion, body["plain"]).choices[0].logprobs.content[3].top_logprobs == []

    text, prompts = validated(types.Completion, body["text"]), [tiny.ids("Once upon a time"), [7, 8]]
    assert [choice.index for choice in text.choices] == [0, 1, 2, 3]
    assert (text.usage.prompt_tokens, text.usage.completion_tokens) == (sum(map(len, prompts)), 12)
    for choice in text.choices:
        prompt, logprobs = prompts[choice.index // 2], choice.logprobs
        output = tiny.generate(prompt, max_new_tokens=3)
        assert choice.text == tiny.tokenizer.decode(output)
        assert_allclose(logprobs.token_logprobs, tiny.chosen(prompt, output), atol=1e-4)
        assert all(map(choice.text.startswith, logprobs.tokens, logprobs.text_offset))
        assert [max(top, key=top.get) for top in logprobs.top_logprobs] == logprobs.tokens

    floats, texts = (
        validated(types.CreateEmbeddingResponse, body["floats"]),
        [tiny.ids("A cat."), tiny.ids("A small dog.")],
    )
    assert_allclose([item.embedding for item in floats.data], [tiny.states(ids)[-1] for ids in texts], atol=1e-4)
    assert ([item.index for item in floats.data], floats.usage.total_tokens) == ([0, 1], sum(map(len, texts)))
    vector = np.frombuffer(base64.b64decode(body["bytes"]["data"][0]["embedding"]), "<f4")
    assert_allclose(vector, floats.data[0].embedding, atol=1e-4)

    for name, cause in (("refused", "`stream`"), ("half wrong", "is empty"), (None, "not valid JSON")):
        assert cause in validated(types.ErrorObject, body[name]["error"]).message


def test_tool_calls_and_thoughts(scripted, exported):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
    call = '<tool_call>{"name": "weather", "arguments": {"city": "Malmö"}}</tool_call>'
    records = [line(name, "chat/completions", messages=ASK, tools=tools) for name in ("calls", "thinks")]
    scripted(records, [f"{call}\n{call}<|im_end|>", "<think>Any will do.</think>Red.<|im_end|>"])
    calls, thinks = (validated(ChatCompletion, body).choices[0] for _, body in exported().values())
    assert (calls.finish_reason, calls.message.content) == ("tool_calls", None)
    first, second = calls.message.tool_calls
    assert (first.function.name, json.loads(first.function.arguments)) == ("weather", {"city": "Malmö"})
    assert first.id != second.id
    assert (thinks.finish_reason, thinks.message.content, thinks.message.tool_calls) == ("stop", "Red.", None)
    assert thinks.message.reasoning_content == "Any will do."


def test_requests_come_whole_and_in_order_or_not_at_all(run_job, write_input, exported, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "BATCH_ROWS", 50)  # a request's results then span batches
    records = [
        line(str(row), "completions", prompt=[[5, 900 - row]] * 2, n=3 if row % 2 else None) for row in range(800)
    ]
    records[4]["settings"] = {"n": 1}
    write_input("in/a.jsonl", records[:500])
    write_input("in/b.jsonl", records[500:])
    rows = run_job("in", "-n", 2, "--sort-memory", "50KB").rows
    lines = exported()
    assert list(lines) == [record["custom_id"] for record in records]
    choices = [choice for _, body in lines.values() for choice in body["choices"]]
    assert [choice["token_ids"] for choice in choices] == [row["output_token_ids"] for row in rows]

    # Errors have parts of their own, so without those the output is like that of a run that is not finished.
    monkeypatch.setenv("STANDIN_FAIL_EVERY", "20")
    rows = run_job("in", "-n", 2, "--overwrite").rows
    failed = {row["custom_id"] for row in rows if row["error"]}
    assert {name for name, (status, _) in exported().items() if status == 400} == failed != set()
    for part in (tmp_path / "out").glob("part-*"):
        if any(pq.read_table(part)["error"].to_pylist()):
            part.unlink()
    assert list(exported()) == [name for name in lines if name not in failed]


def test_other_runs_are_refused(run_job, command_line, write_input, tmp_path):
    plain, request = {"custom_id": "p", "prompt_token_ids": [5]}, line("r", "completions", prompt=[5])
    for records, file, message in [
        ([plain], "all.jsonl", "no answers to OpenAI Batch lines"),
        ([request, plain], "all.jsonl", "Row 1 of in.jsonl is not an OpenAI Batch line"),
        ([request], "all.parquet", "must end in .jsonl"),
    ]:
        run_job(write_input("in.jsonl", records), "--overwrite")
        outcome = command_line("export", "out", file, "--format", "openai")
        assert outcome.code == 2 and message in outcome.text and not (tmp_path / file).exists()
