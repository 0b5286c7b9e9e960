"""How far a job has come, from the manifest, the claim and the parts' footers. It writes nothing."""

import os
from dataclasses import dataclass

from batchgen.pipeline.output.claim import WHOLE_JOB, last_claim
from batchgen.pipeline.output.manifest import read_existing_manifest
from batchgen.pipeline.output.parts import Footer, Totals, list_parts, read_footer
from batchgen.pipeline.output.store import in_parallel, open_store


@dataclass(frozen=True)
class Speed:
    """Of the last run that committed anything, up to its last commit."""

    rows_per_second: float
    output_tokens_per_second: float


@dataclass(frozen=True)
class Status:
    output: str
    state: str  # running, finished or stopped
    worker: str | None  # who holds the claim, while running
    input_files: int
    input_rows: int | None  # unknown until every file has been read once
    parts: int
    totals: Totals
    speed: Speed | None

    @property
    def seconds_left(self) -> float | None:
        if self.state == "finished" or self.input_rows is None or not self.speed or not self.speed.rows_per_second:
            return None
        return (self.input_rows - self.totals.rows) / self.speed.rows_per_second


def read_status(url: str | os.PathLike[str]) -> Status:
    store = open_store(url)
    # The claim comes first: a run that ends meanwhile then shows as running, and never as stopped short.
    _, holder = last_claim(store, WHOLE_JOB)
    worker = f"process {holder.pid} on {holder.host}" if holder and holder.is_live() else None
    footers = in_parallel(lambda name: read_footer(store, name), list_parts(store))
    inputs = list(read_existing_manifest(store).inputs.values())
    totals = sum((footer.totals for footer in footers), Totals())
    input_rows = _sum([file.rows for file in inputs])
    finished = totals.results == _sum([file.results for file in inputs])
    state = "running" if worker else "finished" if finished else "stopped"
    return Status(store.name, state, worker, len(inputs), input_rows, len(footers), totals, _speed(footers))


def _sum(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(count or 0 for count in counts)


def _speed(footers: list[Footer]) -> Speed | None:
    last = max(footers, key=lambda footer: footer.committed, default=None)
    if last is None or last.committed <= last.started:
        return None
    totals = sum((footer.totals for footer in footers if footer.run == last.run), Totals())
    seconds = last.committed - last.started
    return Speed(totals.rows / seconds, totals.output_tokens / seconds)
