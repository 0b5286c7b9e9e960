"""The engine counts a prompt when it arrives, which may be long before it is computed."""

from types import SimpleNamespace

import pytest

from batchgen.engine.request import Counters
from batchgen.jobs import progress
from batchgen.jobs.summary import Summary

COUNTERS = Counters(prompt_tokens=100_000, computed_prompt_tokens=4_000, output_tokens=600)


def test_the_speed_leaves_out_prompts_that_wait(monkeypatch, capsys):
    clock = SimpleNamespace(monotonic=lambda: 100.0)
    monkeypatch.setattr(progress, "time", clock)
    shown = progress.Progress(progress.Console(quiet=False))
    shown.set_size(1000, 1000)
    shown.show(0, Counters())
    clock.monotonic = lambda: 120.0
    shown.show(100, COUNTERS)
    assert capsys.readouterr().err == "100 of 1,000 rows, tokens/s: 200 prefill, 30 out, 03:00 left\n"


@pytest.mark.parametrize(("stopped", "said"), [(False, "100,000, 96.0% reused"), (True, "4,000 computed")])
def test_only_a_run_that_did_all_its_rows_reports_reuse(stopped, said):
    assert f"prompt tokens  {said}" in Summary("out", counters=COUNTERS, stopped=stopped).lines(20)
