"""`batchgen run`, from its options to its exit."""

import contextlib
import time

import click

from batchgen.jobs.engine_process import EXIT_SECONDS
from batchgen.jobs.engines import make_engines
from batchgen.jobs.job import run_job
from batchgen.jobs.options import Options
from batchgen.jobs.plan import make_plan
from batchgen.jobs.progress import Console
from batchgen.jobs.signals import Stop
from batchgen.jobs.summary import Summary
from batchgen.jobs.worker import StartEngine
from batchgen.pipeline.errors import BatchgenError, RunAgainLater


def run(
    options: Options, start: StartEngine | None, stop: Stop, started: float, exit_seconds: float | None = EXIT_SECONDS
) -> Summary:
    console = Console(options.quiet)
    plan = make_plan(options)
    console.say("\n".join(plan.describe()))
    engine = make_engines(plan, start)
    try:
        summary = run_job(plan, engine, console, stop)
    finally:
        engine.close(exit_seconds)

    if not options.quiet:
        with contextlib.suppress(OSError):  # the exit code matters more than a reader that has gone
            click.echo("\n".join(["", *summary.lines(time.monotonic() - started)]))
    elif causes := summary.errors.lines(3):
        console.warn("\n".join([f"This run wrote error rows to {summary.output}:", *causes]))
    if summary.stopped:
        raise stop.error()
    if summary.files_left_out:
        raise RunAgainLater("Some input may still be being written. Run the same command again when it is complete.")
    if 0 < summary.totals.errors == summary.totals.results:  # a shard may own no rows
        raise BatchgenError(f"No row succeeded. See the `error` column in {summary.output}.")
    return summary
