"""`batchgen run --dry-run`: what the job would do, found without weights and without writing anything."""

from datetime import datetime

import click
import numpy as np

from batchgen.jobs.job_files import job_files, output_url
from batchgen.jobs.options import Options
from batchgen.jobs.plan import Plan, make_plan
from batchgen.jobs.progress import Console
from batchgen.jobs.summary import ErrorKinds, printable
from batchgen.pipeline.census import take_census
from batchgen.pipeline.errors import BatchgenError
from batchgen.pipeline.job_input import JobInput
from batchgen.pipeline.locations import locate
from batchgen.pipeline.order.distinct import DistinctTokens
from batchgen.pipeline.output.overflow import Overflow
from batchgen.pipeline.requests import scores_labels
from batchgen.pipeline.rows.row import Row

_SHOWN_CHARACTERS = 2000


class _Tally:
    def __init__(self, max_context: int) -> None:
        self._max_context = max_context
        self.first: Row | None = None
        self._rows = self._results = self.failed = self._truncated = 0
        self._prompt_tokens = self._longest = self._output_tokens = 0
        self._distinct = DistinctTokens()
        self._errors = ErrorKinds()

    def add(self, rows: list[Row]) -> None:
        self._distinct.add([row.tokens for row in rows if not row.error])
        for row in rows:
            self._rows += row.samples[0] == 0
            self._results += len(row.samples)
            if row.error:
                self.failed += 1
                self._errors.add(row, row.error)
                continue
            self.first = self.first or row
            self._truncated += row.truncated
            self._prompt_tokens += row.prompt_tokens
            self._longest = max(self._longest, row.prompt_tokens)
            self._output_tokens += len(row.samples) * self._longest_output(row)

    def _longest_output(self, row: Row) -> int:
        given = max(map(len, row.scored), default=0)
        if row.settings.task != "generate" or scores_labels(row):
            return given
        return min(row.settings.max_tokens + given, self._max_context - row.prompt_tokens)

    def lines(self) -> list[str]:
        distinct = min(self._distinct.count, self._prompt_tokens)
        saved = 1 - distinct / self._prompt_tokens if self._prompt_tokens else 0
        return [
            f"{'rows':<15}{self._rows:,}, giving {self._results:,} results",
            f"{'prompt tokens':<15}{self._prompt_tokens:,}, the longest prompt {self._longest:,}",
            f"{'prefix cache':<15}saves about {saved:.1%}, leaving {distinct:,} tokens to compute",
            f"{'output tokens':<15}at most {self._output_tokens:,}",
            *([f"{'truncated':<15}{self._truncated:,} rows"] if self._truncated else []),
            f"{'would fail':<15}{self.failed:,} rows",
            *self._errors.lines(10),
        ]


def dry_run(options: Options) -> None:
    console = Console(options.quiet)
    plan = make_plan(options)
    click.echo("\n".join(plan.describe()))
    job_input = JobInput(job_files(plan, console)[0], plan.rows, options.limit, shard=options.shard)
    census = take_census(job_input.unread, plan.rows, sample=True)
    census.check(plan.rows, census.types)
    tally = _Tally(plan.rows.prompts.max_context)
    for arrival in job_input.arrivals(plan.model, datetime.now(), lambda: None, console.warn):
        tally.add(arrival.rows)

    overflow = Overflow(census.types, census.jsonl_sources, console.warn) if census.is_sample else None
    schema = plan.tables(census.types, overflow).schema
    lines = [*(_prompt(plan, tally.first) if tally.first else []), "", *tally.lines(), ""]
    lines.append(f"Columns of {locate(output_url(plan)).name}:")
    click.echo("\n".join(lines + [f"  {field.name}: {field.type}" for field in schema]))
    if not tally.first and (tally.failed or not census.rows):  # a shard may own no rows
        raise BatchgenError("No row would succeed.")


def _prompt(plan: Plan, row: Row) -> list[str]:
    ids, tokenizer = np.frombuffer(row.tokens, np.int32).tolist(), plan.model.tokenizer
    text = tokenizer.decode([ids], skip_special_tokens=False)[0] if tokenizer else str(ids)
    if (hidden := len(text) - _SHOWN_CHARACTERS) > 0:
        text = f"{text[: _SHOWN_CHARACTERS // 2]}\n[{hidden:,} more characters]\n{text[-_SHOWN_CHARACTERS // 2 :]}"
    return ["", f"The model sees {row.source} row {row.row} as these {len(ids):,} tokens:", printable(text)]
