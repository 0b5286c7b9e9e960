"""`batchgen.Engine` on the stand-in engine, whose answer to each prompt is known."""

import datetime
import gc
import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pytest

import batchgen
from batchgen.engine.request import Sampling
from batchgen.jobs.api.keywords import CALL_KEYWORDS, with_keywords
from batchgen.jobs.options import Options
from batchgen.pipeline.channel import Channel
from batchgen.pipeline.processes import STOP_SIGNALS
from batchgen.pipeline.settings.values import checked
from tests import standin


def prompts(count, seed=0):
    chance = random.Random(seed)
    return [chance.choices(range(3, standin.VOCABULARY), k=chance.randint(2, 12)) for _ in range(count)]


def answers(prompts):
    greedy = Sampling(4096, stop_token_ids=frozenset([standin.END]))
    return [standin.generate(prompt, 0, 0, greedy)[0] for prompt in prompts]


def ids(table):
    return table["output_token_ids"].to_pylist()


def children():
    return {child.pid for child in psutil.Process().children()}


def interrupt_main_thread():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def test_each_kind_of_container_gives_the_same_answers_in_input_order(engine):
    given = prompts(5000)
    frame = pd.DataFrame({"prompt_token_ids": given, "unread": [object(), 1] * 2500}, index=range(5000, 0, -1))
    table = pa.table({"prompt_token_ids": given})
    records = [{"prompt_token_ids": np.array(prompt), "unread": datetime.date.today()} for prompt in given]
    containers = given, records, frame, frame["prompt_token_ids"], table, table[0], table.to_reader(700)
    expected = answers(given)
    for rows in containers:
        assert ids(engine.generate(rows)) == expected
    assert ids(engine.generate(given, sort_memory="20KB")) == expected  # they reach the engine in another order
    for nothing in ([], frame[:0], table[:0]):
        assert engine.generate(nothing).equals(engine.generate(given[:1])[:0])


def test_the_table_equals_that_of_a_run(stand_in, chat_model, write_input):
    conversation = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
    records = [
        {"id": 7, "prompt": "Name a colour. <|im_end|>", "label": "a"},
        {"id": 8, "messages": conversation, "settings": {"n": 3, "temperature": 1, "seed": 5}},
        {"id": 9, "prompt": "", "label": "c"},
        {"prompt": "Name a city.", "settings": {"max_token": 1}},
        {"prompt": "Name a tree.", "settings": {"stop": "e"}},
    ]
    options = {"keep": ["label"], "max_tokens": 9, "token_ids": True}
    batchgen.run(write_input("input", records), "out", model=chat_model, **options)
    expected = pd.read_parquet("out").sort_values(["row", "sample"], ignore_index=True)
    assert list(expected["finish_reason"] == "error") == [False] * 4 + [True, True, False]
    with batchgen.Engine(chat_model) as engine:
        pd.testing.assert_frame_equal(engine.generate(records, **options).to_pandas(), expected)
        bare = engine.generate([records[0]["prompt"], None, "\ud800", conversation], max_tokens=9)
        assert bare["output"].to_pylist()[:3] == [expected["output"][0], None, None]
        assert bare["prompt_tokens"][3].as_py() == expected["prompt_tokens"][1]

        written_out = engine.generate(["@Ann, hello"])["output"]
        for template in ("@{{ name }}, hello", write_input("template.txt", b"@{{ name }}, hello\n")):
            assert engine.generate(pd.DataFrame({"name": ["Ann"]}), template=template)["output"] == written_out


@pytest.mark.parametrize("given", [["a", "b"], "a, b", '["a", "b"]'])
def test_choices_are_spelt_as_on_the_command_line(given):
    options = with_keywords(Options(inputs=()), {"choices": given}, CALL_KEYWORDS)
    assert checked({"choices": options.choices}) == {"choices": ("a", "b")}


def test_only_a_seed_repeats_a_sample(engine):
    def sample(**options):
        return ids(engine.generate([[5, 6]] * 4, temperature=1, n=np.int64(2), **options))

    assert sample() != sample() != sample(seed=None)
    assert sample(seed=0) == sample(seed=0) != sample(seed=1)
    assert len(set(map(tuple, sample(seed=0)))) == 8


def test_wrong_arguments_say_what_to_do_and_leave_it_usable(engine, shape_model):
    usage = batchgen.UsageError
    for rows, options, kind, message in [
        ("a prompt", {}, TypeError, "single prompt in a list"),
        ({"prompt": ["a"]}, {}, TypeError, "not dict"),
        ([{"prompt": object()}], {}, TypeError, "Row 0 .* no object"),
        (pd.DataFrame({"prompt": ["a", 1]}), {}, TypeError, "column `prompt`"),
        ([{"text": "a"}], {}, usage, "no column `prompt`.* 'text'"),
        ([[5]], {"max_token": 1}, TypeError, "Did you mean `max_tokens`"),
        ([[5]], {"dtype": "float16"}, TypeError, "batchgen.Engine"),
        ([[5]], {"overwrite": True}, TypeError, "batchgen.run"),
        ([[5]], {"ignore_eos": True}, TypeError, "setting of a row"),
        ([[5]], {"continuation_column": "a"}, TypeError, "does not apply to generate"),
        ([[5]], {"json_schema": int}, TypeError, "model_json_schema"),
        ([[5]], {"max_tokens": 1.5}, usage, "max_tokens"),
        ([[5]], {"n": True}, usage, "`n`"),
        ([[5]], {"top_p": 2}, usage, "at most 1"),
        ([[5]], {"on_too_long": "cut"}, usage, "truncate"),
        ([[5]], {"stop": [1]}, TypeError, "takes text"),
        ([[5]], {"keep": ["absent"]}, usage, "absent"),
    ]:
        with pytest.raises(kind, match=message):
            engine.generate(rows, **options)
    with pytest.raises(usage, match="no model folder"):
        engine.load_weights("absent")
    with pytest.raises(TypeError, match="state_dict"):
        engine.load_weights(3)
    with pytest.raises(TypeError, match="belongs to generate"):
        batchgen.Engine(shape_model, temperature=1)
    assert ids(engine.generate([[5]])) == answers([[5]])


def test_an_interrupt_at_any_moment_leaves_it_usable(stand_in, shape_model):
    stand_in(batch=8, step_seconds=0.002)
    handlers, many, chance = list(map(signal.getsignal, STOP_SIGNALS)), prompts(20_000), random.Random(0)
    with batchgen.Engine(shape_model) as engine:
        for attempt in range(20):
            timer = threading.Timer(chance.random() ** 3 * 0.4, interrupt_main_thread)
            with pytest.raises(KeyboardInterrupt):
                timer.start()
                engine.generate(many[: chance.choice([2000, 20_000])])
            few = prompts(5, seed=attempt + 1)
            assert ids(engine.generate(few)) == answers(few)
    assert list(map(signal.getsignal, STOP_SIGNALS)) == handlers


@pytest.mark.parametrize("method", ["send", "_read"])
def test_an_interrupt_inside_a_message_leaves_it_usable(engine, monkeypatch, method):
    def send_in_halves(channel, message):
        class Halting:
            def sendall(self, data):
                channel._socket.sendall(data[:11])
                interrupt()
                channel._socket.sendall(data[11:])

        original(Channel(Halting()), message)

    def read_then_halt(channel, length):
        data = original(channel, length)
        interrupt()
        return data

    def interrupt():
        monkeypatch.setattr(Channel, method, original)
        interrupt_main_thread()
        time.sleep(0.6)  # longer than the caller waits, so that its next call meets this one

    original = getattr(Channel, method)
    monkeypatch.setattr(Channel, method, send_in_halves if method == "send" else read_then_halt)
    with pytest.raises(KeyboardInterrupt):
        engine.generate(prompts(50))
    assert ids(engine.generate(prompts(50, seed=1))) == answers(prompts(50, seed=1))


def test_threads_take_turns(engine):
    batches = [prompts(300, seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert list(map(ids, pool.map(engine.generate, batches))) == list(map(answers, batches))


def test_its_process_ends_with_it(stand_in, shape_model):
    stand_in(batch=1, step_seconds=0.05)
    before, engine = children(), batchgen.Engine(shape_model)
    assert ids(engine.generate([[5]])) == answers([[5]]) and children() > before
    del engine
    gc.collect()
    assert children() == before

    engine = batchgen.Engine(shape_model)
    threading.Timer(0.2, engine.close).start()
    for _ in ("during", "after"):
        with pytest.raises(batchgen.UsageError, match="is closed"):
            engine.generate(prompts(1000))
    engine.close()
    assert children() == before

    stand_in(load_seconds=600)
    threading.Timer(0.3, interrupt_main_thread).start()
    with pytest.raises(KeyboardInterrupt):
        batchgen.Engine(shape_model)
    assert children() == before


def test_a_fault_of_the_engine_is_an_exception_each_time(stand_in, shape_model):
    stand_in(fault_after=10, batch=5)
    with batchgen.Engine(shape_model) as engine:
        for _ in range(2):
            with pytest.raises(batchgen.BatchgenError, match="illegal memory access"):
                engine.generate(prompts(100))


def test_a_script_needs_no_main_guard_and_no_close(tmp_path, shape_model):
    (tmp_path / "script.py").write_text(f"""
import os, sys
import batchgen
assert not {{"numpy", "pyarrow", "click"}} & set(sys.modules)
from batchgen.jobs import worker
from tests import standin
worker.start_engine = standin.StandIn
engine = batchgen.Engine({os.fspath(shape_model)!r})
if not os.fork():
    try:
        engine.generate([[5]])
    except batchgen.UsageError:
        sys.exit(0)
print(os.wait()[1], engine.generate([[5]])["output_token_ids"].to_pylist(), "torch" in sys.modules)
""")
    command = [sys.executable, "-W", "ignore::DeprecationWarning", tmp_path / "script.py"]
    done = subprocess.run(command, env=standin.environment(), capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr, done.returncode) == (f"0 {answers([[5]])} False\n", "", 0)
