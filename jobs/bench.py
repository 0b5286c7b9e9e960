"""`batchgen bench`: times each file as a job of its own, through `run`'s code, on one loaded engine."""

import contextlib
import json
import pkgutil
import tempfile
import time
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

import click

from batchgen.engine.request import EngineInfo
from batchgen.jobs.engine_process import EngineProcess
from batchgen.jobs.engines import make_engines
from batchgen.jobs.job import run_job
from batchgen.jobs.options import Options
from batchgen.jobs.plan import Plan, make_plan
from batchgen.jobs.progress import Console
from batchgen.jobs.signals import Stop
from batchgen.jobs.worker import StartEngine
from batchgen.pipeline.errors import BatchgenError, UsageError
from batchgen.pipeline.input.files import find_inputs
from batchgen.pipeline.locations import locate

if TYPE_CHECKING:
    from batchgen.engine.loop import Loop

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


@dataclass(frozen=True)
class Report:
    """What to measure besides the job seconds, and how to print it."""

    as_json: bool = False
    profile: bool = False
    latency: tuple[int, int] | None = None  # batch, length
    check_logits: bool = False


def bench(options: Options, report: Report, start: StartEngine | None, stop: Stop, started: float) -> None:
    if report.check_logits and options.random_weights:
        raise UsageError("--check-logits needs real weights, for transformers to load too.")
    plan = make_plan(options)
    for file in options.inputs:
        find_inputs([file])  # a misspelt name should not cost a model's load
    say = (lambda _: None) if report.as_json else click.echo
    files: list[dict[str, Any]] = []
    with contextlib.closing(make_engines(plan, start)) as engine:
        info = _start_up(plan, engine)
        whole = {
            "model": plan.model.name,
            **asdict(info),
            "startup_seconds": time.monotonic() - started,
            "files": files,
        }
        say(f"{plan.model.name} on {info.device}, {info.dtype}, KV memory for {info.kv_tokens:,} tokens")
        say(f"start-up {whole['startup_seconds']:.2f} s")
        for file in options.inputs:
            if not files:
                say(_line("file", list(_HEADINGS.values())))
            files.append(figures := time_file(plan, file, engine, stop, report.profile))
            say(_line(figures["file"].rpartition("/")[2], [figures[key] for key in _HEADINGS]))
            if report.profile:
                say(_in_words(figures["split"]))
        if report.latency:
            whole["latency"] = measured = engine.call(_diagnose, "latency:measure_latency", *report.latency)
            say(_in_words(measured))
        if report.check_logits:
            whole["logits"] = measured = engine.call(_diagnose, "logits:check_logits", plan.engine)
            say(_in_words(measured))
    if report.as_json:
        click.echo(json.dumps(whole))
    if failed := [figures["file"] for figures in files if figures["errors"] == figures["results"]]:
        raise BatchgenError(f"No row of {', '.join(failed)} succeeded.")


def time_file(plan: Plan, file: str, engine: EngineProcess, stop: Stop, profile: bool = False) -> dict[str, Any]:
    """Job seconds run from opening the input, with the cache empty, until the last result is in Parquet."""
    engine.reset()
    if profile:
        engine.call(_diagnose, "profile:start_profile")
    console = Console(quiet=True)
    with tempfile.TemporaryDirectory(prefix="batchgen-bench-") as output:
        plan = replace(plan, options=replace(plan.options, inputs=(file,), output=output))
        begun, begun_ns = time.monotonic(), time.time_ns()
        summary = run_job(plan, engine, console, stop)
        seconds = time.monotonic() - begun
    if summary.stopped:
        raise stop.error()
    bounds = begun_ns, begun_ns + int(seconds * 1e9)
    split = {"split": engine.call(_diagnose, "profile:split_seconds", *bounds)} if profile else {}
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
        **split,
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


def _in_words(figures: dict[str, float]) -> str:
    return "  " + ", ".join(f"{name.replace('_', ' ')} {value:.3g}" for name, value in figures.items())


def _diagnose(loop: "Loop", name: str, *arguments: Any) -> Any:
    """Runs in the engine's process. The function comes by name, since its module imports torch."""
    return pkgutil.resolve_name(f"batchgen.engine.diagnostics.{name}")(loop, *arguments)
