"""JSON schemas and regexes on a random model, judged by jsonschema, Pydantic and `re`."""

import enum
import json
import re
from typing import Annotated, Literal

import jsonschema
import pyarrow as pa
import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel, ConfigDict, Field

from batchgen.pipeline.answers.parsed import Parsed
from batchgen.pipeline.settings.grammars import checked_schema, schema_grammar

Short = Annotated[str, Field(max_length=6)]
Digit = Annotated[int, Field(ge=0, le=9)]


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Mood(enum.Enum):
    CALM = "calm"
    CROSS = "cross"


class Item(Closed):
    name: Short
    count: Digit | None = None


class Cat(Closed):
    kind: Literal["cat"]


class Dog(Closed):
    kind: Literal["dog"]
    age: Digit


class Ticket(Closed):
    mood: Mood
    urgent: bool
    items: list[Item] = Field(max_length=2)
    first: Item | None
    either: Digit | Short
    pet: Cat | Dog = Field(discriminator="kind")


class Tree(BaseModel):
    weight: float
    children: list["Tree"]
    labels: dict[str, int]
    pair: tuple[int, str]


def test_finished_results_validate_and_are_typed(real, tiny, tmp_path):
    schema = Ticket.model_json_schema()
    (tmp_path / "ticket.json").write_text(json.dumps(schema, indent=2))
    own = {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 3}
    spaces = {str(token): 100 for text in (" ", "\n", "  ", "\n\n") for token in tiny.ids(text)}
    settings = [
        {"n": 8, "temperature": 1},
        {"logit_bias": spaces, "json_schema": own, "ignore_eos": True},
        {"regex": r"\d{3}-[a-c]{2}/x"},
        {"regex": r"a<\|im_end[|]>b"},
        {"json_schema": {"const": "<|im_start|>"}},
        {"max_tokens": 5},
        {"stop": "urgent"},
        {"json_schema": {"type": "array", "uniqueItems": True}},
    ]
    records = [{"prompt": "Describe it.", "settings": each} for each in settings]
    outcome = real("run", tiny.folder, records, "--json-schema", "ticket.json", "--max-tokens", 450)
    *tickets, spaced, matched, spelt, quoted, cut, stopped, refused = outcome.rows

    item = pa.struct({"name": pa.string(), "count": pa.int64()})
    fields = {"mood": pa.string(), "urgent": pa.bool_(), "items": pa.list_(item), "first": item}
    assert outcome.table["parsed"].type == pa.struct(fields | {"either": pa.string(), "pet": pa.string()})
    for row in tickets:
        jsonschema.validate(json.loads(row["output"]), schema)
        unions = {name: json.loads(row["parsed"][name]) for name in ("either", "pet")}
        assert row["parsed"] | unions == Ticket.model_validate_json(row["output"]).model_dump(mode="json")
    jsonschema.validate(json.loads(spaced["output"]), own)
    assert (spaced["finish_reason"], spaced["parsed"]) == ("stop", None) and re.search(r"\s", spaced["output"])
    assert re.fullmatch(settings[2]["regex"], matched["output"])
    assert (spelt["output"], quoted["output"]) == ("a<|im_end|>b", '"<|im_start|>"')
    assert (cut["finish_reason"], cut["parsed"], cut["output"][0]) == ("length", None, "{")
    assert "before its schema" in stopped["error"] and "uniqueItems" in refused["error"]


def test_recursive_and_open_parts_are_json_text():
    leaf = {"weight": 1, "children": [], "labels": {"é": 1}, "pair": [1, "a"]}
    outputs = [json.dumps(leaf | {"children": [leaf]}), None, json.dumps(leaf | {"weight": 10**400})]
    tree, *others = Parsed(json.dumps(Tree.model_json_schema())).array(outputs).to_pylist()
    child = json.dumps(leaf, ensure_ascii=False)
    assert tree == {"weight": 1.0, "children": [child], "labels": '{"é": 1}', "pair": '[1, "a"]'}
    assert others == [None, None]


def lists(*names, **more):
    return {"type": "object", "properties": {name: {"type": "integer"} for name in names}, **more}


A, B, AB, AZ, ABZ = (dict.fromkeys(keys, 1) for keys in ("a", "b", "ab", "az", "abz"))
BASE, TO_BASE = {"$defs": {"base": lists("a")}}, {"$ref": "#/$defs/base"}


@pytest.fixture(scope="module")
def allows(tiny):
    vocabulary = LLTokenizer(str(tiny.folder / "tokenizer.json"), None, 2)

    def check(schema, text):
        matcher = LLMatcher(vocabulary, schema_grammar(checked_schema(schema)), log_level=0)
        return matcher.consume_tokens(tiny.ids(text)) and matcher.is_accepting()

    return check


@pytest.mark.parametrize(
    ("schema", "allowed", "forbidden"),
    [
        (lists("a"), [A, {}], [AZ]),
        (lists(), [AZ], []),
        (lists("a", additionalProperties=True), [AZ], []),
        (lists("a", patternProperties={"^z": {}}), [AZ], []),
        (lists("a", required=["b"]), [AB], [ABZ]),
        (BASE | {"items": {"anyOf": [TO_BASE, lists("b")]}}, [[A, B]], [[AB], [AZ]]),
        (BASE | {"allOf": [TO_BASE]}, [A], [AZ]),
        (BASE | {"allOf": [TO_BASE, lists("b", required=["b"])]}, [AB], [ABZ]),
        (BASE | TO_BASE | lists("b"), [AB], [ABZ]),
        (BASE | {"prefixItems": [TO_BASE, {"allOf": [TO_BASE, lists("b")]}]}, [[A, AB]], [[A, ABZ]]),
        ({"allOf": [{"properties": {"x": lists("a")}}, {"properties": {"x": lists("b")}}]}, [{"x": AB}], []),
        (lists("a", "b", anyOf=[{"required": ["a"]}, {"required": ["b"]}]), [A, B, AB], [AZ]),
        ({"properties": {"a": {"$ref": "#"}}}, [{"a": A}], [{"a": AZ}]),
        ({"const": {"properties": {"a": 1}}}, [{"properties": A}], []),
    ],
)
def test_an_object_gets_only_the_keys_that_it_lists(allows, schema, allowed, forbidden):
    for value in allowed + forbidden:
        jsonschema.validate(value, schema)
        assert allows(schema, json.dumps(value)) == (value in allowed), value


def test_an_extra_key_cannot_overwrite_a_property(allows):
    texts = ['{"a": 1, "b": "é\\n\\"\\\\"}', '{"a": 1, "a": "x"}', r'{"a": 1, "\u0061": "x"}']
    schema = lists("a", required=["a"], additionalProperties=True)
    assert [allows(schema, text) for text in texts] == [True, False, False]


def test_parsed_has_the_keys_of_every_part_and_no_infinity():
    schema = BASE | {"type": "object", "allOf": [TO_BASE], "properties": {"b": {"type": "number"}}}
    values = Parsed(json.dumps(schema)).array(['{"a": 1, "b": 2}', '{"b": 1e999}'])
    assert values.to_pylist() == [{"a": "1", "b": 2.0}, None]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--json-schema", '{"not": {"type": "string"}, "x-guidance": {"lenient": true}}'], '["not"]'),
        (["--json-schema", '{"oneOf": [{"type": "integer"}, {"type": "number"}]}'], "oneOf"),
        (["--json-schema", json.dumps({"oneOf": [lists(key, required=[key]) for key in "ab"]})], "oneOf"),
        (["--json-schema", '{"type": "number", "multipleOf": 0.1}'], "multipleOf 0.1"),
        (["--json-schema", '{"enum": [9007199254740993]}'], "would be rounded"),
        (["--json-schema", '{"city": "string"}'], "would allow any JSON"),
        (["--json-schema", '{"name": "a", "schema": {"type": "string"}}'], "only what is under `schema`"),
        (["--json-schema", '{"$ref": "#/$defs/gone"}'], "/$defs/gone"),
        (["--json-schema", "{type: string}"], "not valid JSON"),
        (["--json-schema", "absent.json"], "cannot read absent.json"),
        (["--regex", "(?=a)b"], "look-around"),
        (["--regex", "a", "--choices", "a,b"], "exclude each other"),
        (["--choices", "a,a"], "distinct"),
        (["--logprobs", 21], "from 0 to 20"),
        (["--min-tokens", 9, "--max-tokens", 8], "over `max_tokens`"),
        (["--repetition-penalty", "1e-60"], "from 0.01 to 100"),
        (["--thinking", "on"], "<think>"),
    ],
)
def test_what_cannot_be_honoured_is_refused_at_once(run_job, write_input, chat_model, options, message):
    outcome = run_job(write_input("in.jsonl", [{"prompt": "a"}]), *options, model=chat_model)
    assert outcome.code == 2 and message in outcome.text and not outcome.output.exists()
