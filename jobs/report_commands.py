"""The commands that look at an output. They import late, so that `--help` and `status` answer quickly."""

import json
from dataclasses import asdict
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from batchgen.pipeline.output.status import Status


@click.command()
@click.argument("output", metavar="OUT")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def status(output: str, as_json: bool) -> None:
    """Show the progress, errors and speed of the job in OUT."""
    from batchgen.pipeline.output.status import read_status

    found = read_status(output)
    click.echo(json.dumps(_fields(found)) if as_json else "\n".join(_lines(found)))


@click.command()
@click.argument("output", metavar="OUT")
@click.argument("file", metavar="FILE")
@click.option(
    "--input", "inputs", metavar="INPUT", multiple=True, help="Where the input is now, if it has moved since the run."
)
@click.option("--format", "form", type=click.Choice(["openai"]), help="Write the output file of an OpenAI Batch.")
def export(output: str, file: str, inputs: tuple[str, ...], form: str | None) -> None:
    """Join the results in OUT with the input, as one FILE. It is .parquet or .jsonl, and in input order."""
    from batchgen.pipeline.output.export import export_results
    from batchgen.pipeline.output.export_openai import export_openai

    done = (export_openai if form == "openai" else export_results)(output, file, inputs)
    click.echo(f"Wrote {done.results:,} results to {done.file}", err=True)
    if done.unfinished_rows:
        click.echo(f"Left out {done.unfinished_rows:,} input rows that have no result yet.", err=True)


def _fields(found: "Status") -> dict[str, Any]:
    return {
        "output": found.output,
        "state": found.state,
        "worker": found.worker,
        "input_files": found.input_files,
        "input_rows": found.input_rows,
        **asdict(found.totals),
        "parts": found.parts,
        "rows_per_second": found.speed and found.speed.rows_per_second,
        "output_tokens_per_second": found.speed and found.speed.output_tokens_per_second,
        "seconds_left": found.seconds_left,
        "shards": found.shards,
        "running_shards": found.running_shards,
        "unfinished_shards": found.unfinished_shards,
    }


def _lines(found: "Status") -> list[str]:
    totals, speed = found.totals, found.speed
    state = {"running": f"running ({found.worker})", "stopped": "stopped, with work left"}
    if found.shards > 1:
        state["running"] = f"running (shards {found.running_shards})"
    # Rounding down keeps an unfinished job from showing 100%.
    share = f" of {found.input_rows:,} ({100 * totals.rows // found.input_rows}%)" if found.input_rows else ""
    lines = [
        f"output     {found.output}",
        f"state      {state.get(found.state, found.state)}",
        f"rows       {totals.rows:,}{share}",
        f"results    {totals.results:,}, of which {totals.errors:,} errors and {totals.cut_off:,} cut off by length",
        f"tokens     {totals.prompt_tokens:,} prompt, {totals.output_tokens:,} output",
    ]
    if found.shards > 1:
        left = f"unfinished: --array={found.unfinished_shards}" if found.unfinished_shards else "all finished"
        lines.append(f"shards     {found.shards}, {left}")
    if speed:
        lines.append(
            f"speed      {speed.rows_per_second:,.1f} rows/s, {speed.output_tokens_per_second:,.0f} output tokens/s"
        )
    if found.seconds_left is not None:
        lines.append(f"time left  {timedelta(seconds=round(found.seconds_left))}")
    return lines
