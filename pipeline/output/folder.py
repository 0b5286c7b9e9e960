"""An output folder as a run uses it.

with open_output(url, settings, inputs) as output:       # claims it; refuses a different job
    date = output.remember("date", today)                # the first run's value
    unfinished = [file for file in inputs if not output.is_complete(file.source)]
    output.finished.counts(source, rows)                 # what to skip while reading
    output.record_rows({source: rows})                   # once files have been counted
    output.record_results({source: results})             # once they have been read to their end
    output.resolve({"dtype": info.dtype})                # once the engine has loaded, before any result
    schema = output.remember_schema(result_schema(...))
    writer = output.start_writing(schema)
    writer.add(table)
output.totals()                                          # leaving the block commits, also after an exception
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from batchgen.pipeline.errors import BatchgenError, RunAgainLater, UsageError
from batchgen.pipeline.output.claim import Claim, in_turn
from batchgen.pipeline.output.finished import Finished
from batchgen.pipeline.output.manifest import START_AGAIN, STATE_FOLDER, InputRecord, Manifest, remove_manifest
from batchgen.pipeline.output.parts import Totals, list_parts
from batchgen.pipeline.output.peers import meet_peers
from batchgen.pipeline.output.store import MissingFile, Store, in_parallel, open_store
from batchgen.pipeline.output.writer import PartWriter
from batchgen.pipeline.shard import WHOLE_JOB, Shard


class Output:
    """Its methods may be called from any thread."""

    def __init__(
        self, store: Store, claim: Claim, manifest: Manifest, finished: Finished, stopping: Callable[[], bool]
    ) -> None:
        self.name = store.name
        self.finished = finished
        self._store, self._claim, self._manifest, self._stopping = store, claim, manifest, stopping
        self._shard = claim.shard or WHOLE_JOB
        self._lock = threading.Lock()
        self._writer: PartWriter | None = None

    def resolve(self, settings: Mapping[str, Any]) -> None:
        """Records settings that are known late, such as the precision, and refuses those that have changed."""
        with self._lock:
            self._manifest.resolve(settings)

    def remember(self, name: str, value: Any) -> Any:
        """The JSON value that the first run gave under this name."""
        with self._lock:
            return self._manifest.remember(name, value)

    def remember_schema(self, schema: pa.Schema, name: str = "schema") -> pa.Schema:
        """The schema that the first run gave under this name."""
        with self._lock:
            return self._manifest.remember_schema(name, schema)

    @property
    def schema(self) -> pa.Schema | None:
        """Of the results, once a run has fixed it."""
        return self._manifest.schema

    def record_rows(self, rows: Mapping[str, int]) -> None:
        """Of whole files. A call that brings news writes a file, so give many sources at a time."""
        with self._lock:
            self._manifest.record_rows(rows)

    def record_results(self, results: Mapping[str, int]) -> None:
        """The sum of `n` over all the shard's rows of each file, after `record_rows`."""
        with self._lock:
            self._manifest.record_results(results, self._shard)

    def recorded(self, source: str) -> InputRecord:
        return self._manifest.inputs[source]

    def is_complete(self, source: str) -> bool:
        """Whether the file needs no reading, because all the shard's results were there when the run began."""
        return self.finished.is_complete(self._manifest, source, self._shard)

    def start_writing(self, schema: pa.Schema, commit_every: float | None = None) -> PartWriter:
        """Call it once. By default the time between commits grows from 10 s to 2 minutes as the run goes on."""
        self._writer = PartWriter(self._store, self._claim, self.finished, schema, commit_every, self._stopping)
        return self._writer

    def totals(self) -> Totals:
        """All that is committed, by this run and earlier ones."""
        return self.finished.totals()

    def close(self) -> None:
        if self._writer:
            self._writer.close()


@contextlib.contextmanager
def open_output(
    url: str | os.PathLike[str],
    settings: Mapping[str, Any],
    inputs: Sequence[InputRecord],
    *,
    shard: Shard = WHOLE_JOB,
    overwrite: bool = False,
    retry_errors: bool = False,
    stopping: Callable[[], bool] = lambda: False,
) -> Iterator[Output]:
    """Claims a shard of a folder for one run. An unwritable folder fails here.

    `settings` is JSON that holds all that decides results, under names that the user knows. None means "not set".
    Once `stopping` returns true, as after a signal, nothing waits more than a few seconds for a slow store.
    """
    store = open_store(url)
    _refuse_foreign_data(store)
    with contextlib.ExitStack() as held:
        with in_turn(store, shard, stopping), contextlib.ExitStack() as unless_refused:
            claim = Claim(store, shard)
            unless_refused.callback(lambda: claim.release(seconds=0.5 if stopping() else 5.0))
            has_peers = meet_peers(store, claim, shard, overwrite)
            manifest, parts = _prepare(store, claim, overwrite, has_peers)
            scan = functools.cache(lambda: Finished(store, manifest, parts, retry_errors))  # slow, so seldom in turn

            def has_results(source: str) -> bool:
                if has_peers and not scan().has_any(source):
                    raise RunAgainLater(f"{source} changed after other tasks began. Run again when they have ended.")
                return scan().has_any(source)

            manifest.begin(settings, inputs, has_results, shard.count)
            held.enter_context(unless_refused.pop_all())
        yield held.enter_context(contextlib.closing(Output(store, claim, manifest, scan(), stopping)))


def recorded_inputs(url: str) -> dict[str, InputRecord]:
    """A look before the claim is taken."""
    try:
        return Manifest(open_store(url)).inputs
    except MissingFile:  # another task is starting the job afresh, or else `open_output` reports the damage
        return {}


def _refuse_foreign_data(store: Store) -> None:
    names = store.names()
    foreign = sorted({name for name in names if name.endswith(".parquet")}.difference(list_parts(store)))
    if foreign and STATE_FOLDER not in names:
        raise UsageError(f"{store.name} holds {foreign[0]}, which would be read as results. Choose another output.")


def _prepare(store: Store, claim: Claim, overwrite: bool, has_peers: bool) -> tuple[Manifest, list[str]]:
    if not has_peers:
        store.remove_unfinished("part-")
    parts = list_parts(store)
    if overwrite:
        in_parallel(store.remove, parts)  # before the manifest, so that a kill leaves a job that can be resumed
    else:
        manifest = Manifest(store, claim.confirm)
        if parts and not manifest.exists:
            raise BatchgenError(
                f"{store.name} holds results, but {STATE_FOLDER}/manifest.json is missing. "
                f"Restore it, or {START_AGAIN}."
            )
        if parts or has_peers:
            return manifest, parts
    # With no result to disagree with, what an earlier run meant to do binds nobody.
    remove_manifest(store)
    return Manifest(store, claim.confirm), []
