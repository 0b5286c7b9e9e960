"""`batchgen bench`: times each file as a job of its own, through `run`'s code, on one loaded engine."""

import contextlib
import json
import tempfile
import time
from dataclasses import asdict, replace
from typing import Any

import click

from batchgen.engine.request import EngineInfo
from batchgen.jobs.engine_process import EngineProcess
from batchgen.jobs.job import run_job
from batchgen.jobs.options import Options
from batchgen.jobs.plan import Plan, make_plan
from batchgen.jobs.progress import Console
from batchgen.jobs.signals import Stop
from batchgen.jobs.worker import StartEngine
from batchgen.pipeline.errors import BatchgenError
from batchgen.pipeline.input.files import find_inputs
from batchgen.pipeline.locations import locate

_HEADINGS = {
    "job_seconds": "job s",
    "first_submitted_seconds": "first in",
    "last_submitted_seconds": "last in",
    "rows": "rows",
    "errors": "errors",
    "steps": "steps",
    "prompt_tokens": "prompt",
    "computed_prompt_tokens": "computed",
    "output_tokens": "output",
    "drafted_tokens": "drafted",
    "accepted_tokens": "accepted",
    "preemptions": "preempted",
}


def bench(options: Options, as_json: bool, start: StartEngine | None, stop: Stop, started: float) -> None:
    plan = make_plan(options)
    for file in options.inputs:
        find_inputs([file])  # a misspelt name should not cost a model's load
    with contextlib.closing(EngineProcess(plan.engine, start)) as engine:
        info = _start_up(plan, engine)
        startup = time.monotonic() - started
        if not as_json:
            click.echo(f"{plan.model.name} on {info.device}, {info.dtype}, KV memory for {info.kv_tokens:,} tokens")
            click.echo(f"start-up {startup:.2f} s")
            click.echo(_line("file", list(_HEADINGS.values())))
        files = []
        for file in options.inputs:
            files.append(time_file(plan, file, engine, stop))
            if not as_json:
                click.echo(_line(files[-1]["file"].rpartition("/")[2], [files[-1][key] for key in _HEADINGS]))
    if as_json:
        click.echo(json.dumps({"model": plan.model.name, **asdict(info), "startup_seconds": startup, "files": files}))
    if failed := [figures["file"] for figures in files if figures["errors"] == figures["results"]]:
        raise BatchgenError(f"No row of {', '.join(failed)} succeeded.")


def time_file(plan: Plan, file: str, engine: EngineProcess, stop: Stop) -> dict[str, Any]:
    """Job seconds run from opening the input, with the cache empty, until the last result is in Parquet."""
    engine.reset()
    console = Console(quiet=True)
    with tempfile.TemporaryDirectory(prefix="batchgen-bench-") as output:
        plan = replace(plan, options=replace(plan.options, inputs=(file,), output=output))
        begun = time.monotonic()
        summary = run_job(plan, engine, console, stop)
        seconds = time.monotonic() - begun
    if summary.stopped:
        raise stop.error()
    for line in summary.errors.lines(3):
        console.warn(line)
    first, last = (moment and moment - begun for moment in summary.submitted)
    return {
        "file": locate(file).name,
        "job_seconds": seconds,
        "first_submitted_seconds": first,
        "last_submitted_seconds": last,
        "rows": summary.totals.rows,
        "results": summary.totals.results,
        "errors": summary.totals.errors,
        **asdict(summary.counters),
    }


def _start_up(plan: Plan, engine: EngineProcess) -> EngineInfo:
    """Does what `run` also does once, while the weights load."""
    engine.start()
    plan.manifest()
    _ = plan.model.tokenizer
    return engine.wait_until_ready()


def _line(name: str, cells: list[Any]) -> str:
    texts = [f"{c:.3f}" if isinstance(c, float) else f"{c:,}" if isinstance(c, int) else c or "-" for c in cells]
    return f"{name:<18}" + "".join(f"{text:>11}" for text in texts)
