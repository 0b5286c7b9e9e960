"""The command line. Commands import late, so that `--help` answers quickly and a signal is caught from the start."""

import contextlib
import gc
import io
import math
import os
import sys
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn

import click

from batchgen.jobs.arguments import ModelCommand, model_options, run_options, to_options
from batchgen.jobs.report_commands import export, status
from batchgen.jobs.signals import Stop, run_until_stopped
from batchgen.jobs.train_draft import train_draft
from batchgen.pipeline.errors import BatchgenError, RunAgainLater
from batchgen.pipeline.no_pandas import hide_pandas

if TYPE_CHECKING:
    from batchgen.jobs.worker import StartEngine

_OBJECTS_PER_COLLECTION = 100_000


@dataclass(frozen=True)
class _Launch:
    started: float  # on the monotonic clock
    start_engine: "StartEngine | None"


@click.group(commands=[status, export, train_draft], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="batchgen")
def batchgen() -> None:
    """Offline batch jobs for language models."""


@batchgen.command(cls=ModelCommand, params=[*run_options(), *model_options("generate")])
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.pass_context
def run(context: click.Context, **values: Any) -> None:
    """Generate an answer for each row of INPUT.

    INPUT is Parquet or JSONL, as files, folders, globs or URLs. A row has a `prompt`, `messages` or `prompt_token_ids`,
    or the columns that --template names, or it is a line of an OpenAI Batch file.

    The same command resumes a run. Each option can also be a variable, such as BATCHGEN_MAX_TOKENS.
    """
    _run_task("generate", context, **values)


@batchgen.command(cls=ModelCommand, params=[*run_options(), *model_options("score")])
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.pass_context
def score(context: click.Context, **values: Any) -> None:
    """Give the log-probability of each row's `continuation`."""
    _run_task("score", context, **values)


@batchgen.command(cls=ModelCommand, params=[*run_options(), *model_options("embed")])
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.pass_context
def embed(context: click.Context, **values: Any) -> None:
    """Give a vector for each row. The model's own files say how it is pooled."""
    _run_task("embed", context, **values)


def _run_task(task: str, context: click.Context, dry_run: bool, **values: Any) -> None:
    options, launch = replace(to_options(context, values), task=task), context.obj
    stop = Stop(math.inf if options.max_runtime is None else launch.started + options.max_runtime)

    def job() -> None:
        if dry_run:
            from batchgen.jobs.dry_run import dry_run as look

            look(options)
        else:
            from batchgen.jobs.run import run

            run(options, launch.start_engine, stop, launch.started)

    run_until_stopped(job, stop)


@batchgen.command(cls=ModelCommand, params=model_options())
@click.argument("inputs", metavar="[FILE]...", nargs=-1)
@click.option(
    "--task",
    type=click.Choice(["generate", "score", "embed"]),
    envvar="BATCHGEN_TASK",
    help="Time the work of `run` (the default), `score` or `embed`.",
)
@click.option("--json", "as_json", is_flag=True, envvar="BATCHGEN_JSON", help="Print one JSON object.")
@click.option(
    "--profile", is_flag=True, envvar="BATCHGEN_PROFILE", help="Split each job's seconds by kind of GPU work."
)
@click.option(
    "--latency",
    type=(click.IntRange(min=1), click.IntRange(min=1)),
    metavar="BATCH LENGTH",
    envvar="BATCHGEN_LATENCY",
    help="Time one prefill and one decode step.",
)
@click.option("--check-logits", is_flag=True, envvar="BATCHGEN_CHECK_LOGITS", help="Compare with transformers.")
@click.pass_context
def bench(
    context: click.Context,
    as_json: bool,
    profile: bool,
    latency: tuple[int, int] | None,
    check_logits: bool,
    **values: Any,
) -> None:
    """Time each FILE as a job of its own, loading the model once. The results are thrown away."""
    options, launch, stop = to_options(context, values), context.obj, Stop()

    def job() -> None:
        from batchgen.jobs.bench import Report, bench

        bench(options, Report(as_json, profile, latency, check_logits), launch.start_engine, stop, launch.started)

    run_until_stopped(job, stop)


def exit_code(arguments: Sequence[str], start_engine: "StartEngine | None" = None, started: float | None = None) -> int:
    """Runs a command, and turns what went wrong into a message."""
    try:
        launch = _Launch(started or time.monotonic(), start_engine)
        return batchgen.main(arguments, "batchgen", standalone_mode=False, obj=launch) or 0
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except click.Abort:
        return RunAgainLater.exit_code
    except Exception as error:
        from batchgen.engine.request import EngineError
        from batchgen.pipeline.locations import without_credentials

        expected = isinstance(error, BatchgenError | EngineError)
        message = str(error) if expected else f"This is a fault in batchgen.\n{traceback.format_exc()}"
        with contextlib.suppress(OSError):
            click.echo(f"batchgen: {without_credentials(message)}", err=True)
        return error.exit_code if isinstance(error, BatchgenError) else 1


def main(start_engine: "StartEngine | None" = None) -> NoReturn:
    if sys.argv[1:2] != [train_draft.name]:  # it imports transformers, which takes the refusal for a failure
        hide_pandas()
    # Rows live for seconds and form no cycles. By default the collector would walk over them again and again.
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model writes more than some locales can show
    # Until now the process has only computed, so its CPU time says when it began.
    code = exit_code(sys.argv[1:], start_engine, time.monotonic() - time.process_time())
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, AttributeError):
            stream.flush()
    # All is committed. A reader thread may still be inside Arrow, which an orderly shutdown would wait for or abort.
    os._exit(code)
