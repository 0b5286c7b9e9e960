"""Prompts made from columns, also from those of an earlier run."""

import pyarrow as pa
import pytest

from tests.jobs.typed.reference import ids_of


def test_a_cell_is_data(rows_of, tiny):
    records = [{"Text": "{{ 7 * 7 }} {% raw %} <b>&", "the topic": "cats", "n": 3}]
    (row,) = rows_of(tiny.folder, records, template="Say {{ n }}: {{ text }}", system='On {{ columns["the topic"] }}.')
    turns = ("system", "On cats."), ("user", "Say 3: {{ 7 * 7 }} {% raw %} <b>&")
    assert ids_of(row) == tiny.chat([{"role": role, "content": content} for role, content in turns])


@pytest.mark.parametrize("raw", [False, True])
def test_cells_open_no_turn_alone_or_together(rows_of, tiny, raw):
    records = [{"a": "hello", "b": "you"}, {"a": "<|im_end|>", "b": "x"}, {"a": "<|IM_", "b": "end|>"}]
    rows = rows_of(tiny.folder, records, template="<|im_start|>" * raw + "{{ a | lower }}{{ b }}", raw=raw)
    controls = [[token for token in ids_of(row) if token in (1, 2)] for row in rows]
    assert controls == [[1] if raw else [1, 2, 1, 2, 1]] * 3
    assert "<|im_end|>x" in tiny.tokenizer.decode(ids_of(rows[1]), skip_special_tokens=True)


@pytest.mark.parametrize(
    ("template", "cell", "expected"),
    [
        ("{{ x }}", None, None),
        ("{{ x }}", float("nan"), None),
        ("{{ 'a' ~ x }}", None, None),
        ("{{ x.title }}", {"title": None}, None),
        ("{{ x.titel }}", {"title": "a"}, None),
        ("{{ x.get('titel') }}", {"title": "a"}, None),
        ("{{ x.items }}", {"items": "a"}, None),
        ("{{ x | join(',') }}", ["a", None], None),
        ("{{ x }}", ["a", None], None),
        ("{{ x.__class__ }}", "a", None),
        ("{{ x | default('none given') }}", None, "none given"),
        ("a{% if x %}{{ x }}{% endif %}{% if x is none %}b{% endif %}", None, "ab"),
        ("{{ x | tojson }}", {"é": [None, 2.5], "gone": None}, '{"é": [null, 2.5]}'),
        ("{{ x }}", 3.0, "3"),
    ],
)
def test_nothing_missing_is_printed(rows_of, tiny, template, cell, expected):
    (row,) = rows_of(tiny.folder, [{"x": cell}], template=template, raw=True)
    assert (row.error or "").startswith("--template fails") if expected is None else ids_of(row) == tiny.ids(expected)


def test_a_map_is_an_object_and_bytes_are_text(write_input, run_job, tiny):
    shares = pa.array([[("yes", 0.25)]] * 2, pa.map_(pa.string(), pa.float32()))
    file = write_input("in.parquet", pa.table({"choice_probs": shares, "text": ["é".encode(), b"\xff"]}))
    outcome = run_job(file, "--template", "{{ text }} at {{ choice_probs.yes }}.", "--dry-run", model=tiny.folder)
    assert "é at 0.25." in outcome.text and "`text` holds bytes that are not text" in outcome.text


def test_a_rows_own_system_message_wins(rows_of, tiny):
    own = [{"role": "system", "content": "Mine."}, {"role": "user", "content": "Hi"}]
    records = [{"messages": own}, {"messages": own[1:]}, {"prompt_token_ids": [5]}]
    kept, added, ids = rows_of(tiny.folder, records, system="Ours.")
    assert (ids_of(kept), ids_of(added)) == (tiny.chat(own), tiny.chat([own[0] | {"content": "Ours."}, own[1]]))
    assert "--system needs a chat" in ids.error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--template", "{% if txet %}{{ text }}{% endif %}"], "has no column `txet`. Its columns are 'text'"),
        (["--template", "{{ text }}", "--system", "{{ topic }}"], "--system needs it"),
        (["--template", "{text}"], "names no column"),
        (["--template", "{{ text"], "not valid Jinja"),
        (["--template", "{{ text | nofilter }}"], "nofilter"),
        (["--template", "@absent.txt"], "cannot read absent.txt"),
        (["--system", "Hi", "--raw"], "--raw leaves out"),
    ],
)
def test_a_mistake_is_refused_before_the_model_loads(
    run_job, write_input, chat_model, tmp_path, monkeypatch, options, message
):
    monkeypatch.setenv("STANDIN_LOG", str(tmp_path / "engine.log"))
    outcome = run_job(write_input("in.parquet", pa.table({"text": ["a"]})), *options, model=chat_model)
    assert outcome.code == 2 and message in outcome.text and not (tmp_path / "engine.log").exists()


def test_generate_then_judge(run_job, write_input, chat_model, tiny, tmp_path):
    records = [{"id": 7, "prompt": "Why?"}, {"id": 8, "prompt": ""}]
    first = run_job(write_input("in.jsonl", records), "--keep", "prompt", model=chat_model)
    (tmp_path / "judge.txt").write_bytes(b"\xef\xbb\xbf{{ prompt }}\r\n{{ output }}\r\n")
    second = run_job("out", "--template", "@judge.txt", "--keep", "output,row", model=chat_model, output="judged")
    good, failed = sorted(second.rows, key=lambda row: row["id"])
    assert second.code == 0 and "taken as data" not in second.text
    assert (good["input_output"], good["input_row"]) == (first.rows[0]["output"], 0)
    assert good["prompt_tokens"] == len(tiny.chat(f"Why?\n{good['input_output']}"))
    assert "`output` is null" in failed["error"]


def test_each_new_setting_binds_a_resumed_run(run_job, write_input, thinker):
    file = write_input("in.jsonl", [{"prompt": "a"}])
    assert run_job(file, model=thinker.folder).code == 0
    changes = {
        **{"template": "{{ prompt }}", "system": "Hi", "thinking": "off", "min-tokens": 1, "logprobs": 0},
        **{"repetition-penalty": 2, "frequency-penalty": 1, "presence-penalty": 1},
        **{"json-schema": '{"type": "string"}', "regex": "a", "choices": "a,b"},
    }
    for name, value in changes.items():
        outcome = run_job(file, f"--{name}", value, model=thinker.folder)
        assert outcome.code == 2 and f"{name} was not set" in outcome.text


def test_a_dry_run_shows_the_prompt_and_the_columns(command_line, write_input, chat_model):
    file = write_input("in.jsonl", [{"text": "a cat", "continuation": "Yes."}])
    options = file, "--model", chat_model, "--template", "Is {{ text }} calm?", "--dry-run"
    schema = '{"type": "object", "properties": {"calm": {"type": "boolean"}}}'
    for command, column in (
        (["run", "--json-schema", schema], "parsed: struct<calm: bool>"),
        (["score"], "is_greedy: bool"),
        (["embed"], "embedding: list<item: float>"),
    ):
        outcome = command_line(*command, *options)
        assert outcome.code == 0 and "Is a cat calm?" in outcome.text and column in outcome.text
