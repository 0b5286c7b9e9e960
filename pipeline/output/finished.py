"""Which samples of which rows have a result, read from the key columns of the parts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from batchgen.pipeline.output.manifest import Manifest
from batchgen.pipeline.output.parts import Footer, Totals, read_part
from batchgen.pipeline.output.schema import KEY
from batchgen.pipeline.output.store import Store, in_parallel
from batchgen.pipeline.shard import Shard

_SAMPLE_BITS = 20  # a row and a sample pack into 8 bytes
_NO_KEYS = np.empty(0, np.int64)

Keys = dict[str, NDArray[np.int64]]  # packed keys by source


class Finished:
    """The results that were committed when the run began. With `retry_errors`, error rows do not count."""

    def __init__(self, store: Store, manifest: Manifest, parts: Sequence[str], retry_errors: bool) -> None:
        self.job_id = manifest.job_id
        self.footers: dict[str, Footer] = {}
        self.new_output_tokens = 0  # that this run has committed
        self._retried_parts: list[str] = []
        done: dict[str, list[NDArray[np.int64]]] = defaultdict(list)
        failed: dict[str, list[NDArray[np.int64]]] = defaultdict(list)

        scans = in_parallel(lambda name: _scan(store, name, retry_errors), parts)
        for name, (footer, done_keys, failed_keys) in zip(parts, scans, strict=True):
            manifest.refuse_stray(name, footer.job_id)
            self.footers[name] = footer
            for source, keys in done_keys.items():
                done[source].append(keys)
            for source, keys in failed_keys.items():
                failed[source].append(np.stack([keys, np.full_like(keys, len(self._retried_parts))]))
            if failed_keys:
                self._retried_parts.append(name)
        del scans

        self._done: Keys = {source: np.sort(np.concatenate(done.pop(source))) for source in list(done)}
        self._retried: dict[str, NDArray[np.int64]] = {}  # [2, errors] sorted keys, and the part that holds each
        for source, pieces in failed.items():
            pairs = np.concatenate(pieces, axis=1)
            self._retried[source] = pairs[:, np.argsort(pairs[0])]

    def results(self, source: str) -> int:
        return len(self._done.get(source, _NO_KEYS))

    def results_in(self, source: str, span: range) -> int:
        bounds = np.searchsorted(self._done.get(source, _NO_KEYS), np.array([span.start, span.stop]) << _SAMPLE_BITS)
        return int(bounds[1] - bounds[0])

    def counts(self, source: str, rows: NDArray[np.integer]) -> NDArray[np.int64]:
        """How many samples of each row are finished. A row is done when that equals its `n`."""
        keys, starts = self._done.get(source, _NO_KEYS), np.asarray(rows, np.int64) << _SAMPLE_BITS
        return np.searchsorted(keys, starts + (1 << _SAMPLE_BITS)) - np.searchsorted(keys, starts)

    def missing(self, source: str, row: int, n: int) -> list[int]:
        """The samples that a row still lacks. Needed only for the few rows whose count is neither 0 nor `n`."""
        wanted = (int(row) << _SAMPLE_BITS) + np.arange(n)
        return np.flatnonzero(~_find(self._done.get(source, _NO_KEYS), wanted)[1]).tolist()

    def is_complete(self, manifest: Manifest, source: str, shard: Shard) -> bool:
        """Whether the shard's rows of a file are known to have all their results."""
        rows = manifest.inputs[source].rows
        if rows is None:
            return False
        of_shard = manifest.results(source, shard) == self.results_in(source, shard.span(source, rows))
        return of_shard or manifest.results(source) == self.results(source)

    def has_any(self, source: str) -> bool:
        """Whether a part holds a row of the file, be it an error that is being retried."""
        return source in self._done or source in self._retried

    def totals(self) -> Totals:
        """Of `footers`, which the writer keeps up to date."""
        return sum((footer.totals for footer in list(self.footers.values())), Totals())

    def split_retried(self, table: pa.Table) -> tuple[pa.Table, dict[str, pa.Table]]:
        """Separates first results from those that replace an error row, the latter by the part that holds it."""
        if not self._retried:
            return table, {}
        homes = np.full(len(table), -1)
        for source, positions, keys in _by_source(table):
            if source in self._retried:
                retried, parts = self._retried[source]
                at, found = _find(retried, keys)
                homes[positions[found]] = parts[at[found]]
        replacing = {self._retried_parts[home]: table.filter(homes == home) for home in np.unique(homes[homes >= 0])}
        return table.filter(homes < 0), replacing


def replace_rows(old: pa.Table, new: pa.Table) -> pa.Table:
    """`old`, with the rows of `new` in place of those that have the same key."""
    keep, new_keys = np.ones(len(old), bool), _keys(new)
    for source, positions, keys in _by_source(old):
        keep[positions] = ~np.isin(keys, new_keys.get(source, _NO_KEYS))
    return pa.concat_tables([old.filter(keep).cast(new.schema), new])


def _scan(store: Store, name: str, retry_errors: bool) -> tuple[Footer, Keys, Keys]:
    footer, table = read_part(store, name, [*KEY.names, "finish_reason"] if retry_errors else KEY.names)
    if not retry_errors:
        return footer, _keys(table), {}
    failed = pc.equal(table["finish_reason"], "error")
    return footer, _keys(table.filter(pc.invert(failed))), _keys(table.filter(failed))


def _keys(table: pa.Table) -> Keys:
    return {source: keys for source, _, keys in _by_source(table)}


def _by_source(table: pa.Table) -> Iterator[tuple[str, NDArray[np.int64], NDArray[np.int64]]]:
    """Each source, with the positions of its rows in the table and their packed keys."""
    if not len(table):
        return
    keys = (table["row"].to_numpy() << _SAMPLE_BITS) | table["sample"].to_numpy()
    sources = pc.unique(table["source"])
    codes = pc.index_in(table["source"], sources).to_numpy()
    groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes)))
    for source, positions in zip(sources.to_pylist(), groups[:-1], strict=True):
        yield source, positions, keys[positions]


def _find(keys: NDArray[np.int64], wanted: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Where each wanted key is among the sorted `keys`, and whether it is there at all."""
    at = np.searchsorted(keys, wanted)
    return at, np.searchsorted(keys, wanted, side="right") > at
