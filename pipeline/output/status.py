"""How far a job has come, from the manifest, the claims and the parts. It writes nothing."""

import os
from dataclasses import dataclass

from batchgen.pipeline.output.claim import all_holders
from batchgen.pipeline.output.manifest import Manifest, known_sum, read_existing_manifest
from batchgen.pipeline.output.parts import Footer, Totals, list_parts, read_footer
from batchgen.pipeline.output.store import Store, in_parallel, open_store
from batchgen.pipeline.shard import all_shards


@dataclass(frozen=True)
class Speed:
    """Of the last run that committed anything, up to its last commit. With shards, the sum of the live tasks'."""

    rows_per_second: float
    output_tokens_per_second: float


@dataclass(frozen=True)
class Status:
    output: str
    state: str  # running, finished or stopped
    worker: str | None  # who holds a claim, while running
    input_files: int
    input_rows: int | None  # unknown until every file has been read once
    parts: int
    totals: Totals
    speed: Speed | None
    shards: int  # of the last run
    running_shards: str  # as `sbatch --array` takes them
    unfinished_shards: str  # likewise, running or not

    @property
    def seconds_left(self) -> float | None:
        if self.state == "finished" or self.input_rows is None or not self.speed or not self.speed.rows_per_second:
            return None
        return (self.input_rows - self.totals.rows) / self.speed.rows_per_second


def read_status(url: str | os.PathLike[str]) -> Status:
    store = open_store(url)
    # The claims come first: a run that ends meanwhile then shows as running, and never as stopped short.
    live = {shard.index: holder for shard, holder in all_holders(store).items() if holder.is_live()}
    worker = str(live[min(live)]) if live else None
    parts = list_parts(store)
    footers = in_parallel(lambda name: read_footer(store, name), parts)
    manifest = read_existing_manifest(store)
    for name, footer in zip(parts, footers, strict=True):
        manifest.refuse_stray(name, footer.job_id)
    totals = sum((footer.totals for footer in footers), Totals())
    input_rows = known_sum([file.rows for file in manifest.inputs.values()])
    finished = totals.results == known_sum([manifest.results(source) for source in manifest.inputs])
    state = "running" if live else "finished" if finished else "stopped"
    speed = _speed(footers, {holder.run for holder in live.values()})
    shards = manifest.shards, _as_array(list(live)), "" if finished else _as_array(_unfinished(store, parts, manifest))
    return Status(store.name, state, worker, len(manifest.inputs), input_rows, len(parts), totals, speed, *shards)


def _as_array(indices: list[int]) -> str:
    """Numbers in the form that `sbatch --array` takes, such as 0,3-5."""
    firsts, lasts = (sorted(set(indices) - {index + step for index in indices}) for step in (1, -1))
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))


def _unfinished(store: Store, parts: list[str], manifest: Manifest) -> list[int]:
    """It takes the keys to tell, since a part from another number of shards holds rows of several."""
    if manifest.shards == 1:
        return [0]
    from batchgen.pipeline.output.finished import Finished  # slow to import

    finished = Finished(store, manifest, parts, retry_errors=False)
    open_files = [source for source in manifest.inputs if manifest.results(source) != finished.results(source)]
    return [
        shard.index
        for shard in all_shards(manifest.shards)
        if not all(finished.is_complete(manifest, source, shard) for source in open_files)
    ]


def _speed(footers: list[Footer], live_runs: set[str]) -> Speed | None:
    runs: dict[str, list[Footer]] = {}
    for footer in sorted(footers, key=lambda footer: -footer.committed):
        if footer.committed > footer.started:
            runs.setdefault(footer.run, []).append(footer)
    rows = tokens = 0.0
    for run in live_runs & runs.keys() or list(runs)[:1]:
        totals, last = sum((footer.totals for footer in runs[run]), Totals()), runs[run][0]
        rows += totals.rows / (last.committed - last.started)
        tokens += totals.output_tokens / (last.committed - last.started)
    return Speed(rows, tokens) if runs else None
