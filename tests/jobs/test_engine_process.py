import contextlib
import operator
import os
import signal
import subprocess
import sys

import pytest

from batchgen.engine.request import EngineError, EngineOptions
from batchgen.jobs.engine_process import EngineProcess
from batchgen.pipeline.processes import STOP_SIGNALS
from tests import standin


@pytest.fixture
def engine(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(standin.ROOT))
    monkeypatch.chdir(tmp_path)
    with contextlib.closing(EngineProcess(EngineOptions("any"), standin.StandIn)) as engine:
        yield engine


def test_it_ignores_the_working_directory_and_the_jobs_signals(engine, tmp_path):
    for name in ("numpy.py", "batchgen.py", "queue.py"):
        (tmp_path / name).write_text("raise SystemExit('a file of the user was imported')")
    engine.start()
    for number in STOP_SIGNALS:
        engine._process.send_signal(number)
    assert engine.call(operator.attrgetter("info.device")) == "stand-in"


@pytest.mark.parametrize(("number", "message"), [(signal.SIGKILL, "out of memory"), (signal.SIGUSR2, "died: User")])
def test_its_death_is_a_message(engine, number, message):
    engine.wait_until_ready()
    engine._process.send_signal(number)
    with pytest.raises(EngineError, match=message):
        engine.receive(30)


def test_a_bug_in_it_is_reported_with_its_cause(engine):
    with pytest.raises(EngineError, match="no attribute 'absent'"):
        engine.call(operator.attrgetter("absent"))


def test_it_dies_with_a_killed_parent_even_while_it_loads():
    script = (
        "import sys; from tests.standin import StandIn; from batchgen.engine.request import EngineOptions\n"
        "from batchgen.jobs.engine_process import EngineProcess\n"
        "engine = EngineProcess(EngineOptions('any'), StandIn); engine.start(); print(flush=True); sys.stdin.read()"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    parent = subprocess.Popen([sys.executable, "-c", script], env=standin.environment(load_seconds=600), **pipes)
    parent.stdout.readline()
    os.kill(parent.pid, signal.SIGKILL)
    assert parent.communicate(timeout=30)[1] == b""  # the pipe ends only when the child, which shares it, has gone
