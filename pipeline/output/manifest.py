"""What decides a job's results, kept so that a resumed run can be refused if it differs.

The manifest is a log: `manifest.json`, then `manifest-000001.json` and so on for what later became known. Entries are
created exclusively and never changed, so when two runs add one at once, the loser reads it and checks again.
"""

import base64
import json
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import pyarrow as pa

from batchgen.pipeline.errors import BatchgenError, UsageError
from batchgen.pipeline.input.identity import same_contents
from batchgen.pipeline.output.store import Check, MissingFile, Store, in_parallel
from batchgen.pipeline.shard import WHOLE_JOB, Shard, all_shards

FORMAT_VERSION = 1
STATE_FOLDER = "_batchgen"  # Parquet readers skip names that start with an underscore
START_AGAIN = "start again with --overwrite (with --shard, remove the folder instead)"
_ENTRY = re.compile(r"manifest(?:-(\d{6,}))?\.json")


@dataclass(frozen=True)
class InputRecord:
    source: str  # its name in the `source` column
    location: str  # a `Location.name`, where `export` looks for it
    identity: Any  # as `identify` gives it
    rows: int | None = None  # known once the file has been read to its end
    results: int | None = None  # the sum of its rows' samples


class Manifest:
    def __init__(self, store: Store, check: Check = lambda: None) -> None:
        """`check` comes before each new entry, and may raise to prevent it."""
        self._store, self._check = store, check
        self._entries = 0
        self.job_id = secrets.token_hex(8)  # in every entry and part, and new whenever the folder starts afresh
        self.settings: dict[str, Any] = {}
        self.resolved: dict[str, Any] = {}  # settings that are known only once the model has loaded
        self.facts: dict[str, Any] = {}
        self.inputs: dict[str, InputRecord] = {}  # in input order
        self.shards = 1  # of the last run
        self._shard_results: dict[str, dict[str, int]] = {}  # by source and shard
        self._read_new_entries()

    @property
    def exists(self) -> bool:
        return self._entries > 0

    def results(self, source: str, shard: Shard = WHOLE_JOB) -> int | None:
        """How many results the shard's rows of a file give, once runs have read them all."""
        file, by_shard = self.inputs[source], self._shard_results.get(source, {})
        if shard.count > 1:
            return 0 if file.rows is not None and not shard.span(source, file.rows) else by_shard.get(str(shard))
        if file.results is not None:
            return file.results
        for count in {Shard.parse(text).count for text in by_shard}:
            if (results := known_sum([self.results(source, each) for each in all_shards(count)])) is not None:
                return results
        return None

    def refuse_stray(self, name: str, job_id: str) -> None:
        """An upload to an object store cannot be cancelled, so it may arrive after the folder has started afresh."""
        if job_id != self.job_id:
            raise BatchgenError(
                f"{self._store.name}/{name} belongs to another job, such as one that was still uploading when the "
                "folder was emptied. Remove that file, and run the job's command again."
            )

    def begin(
        self,
        settings: Mapping[str, Any],
        inputs: Sequence[InputRecord],
        has_results: Callable[[str], bool],
        shards: int = 1,
    ) -> None:
        """Starts the manifest, or refuses whatever differs from it and adds the new files."""
        settings = _as_json(settings)
        inputs = [replace(file, identity=_as_json(file.identity)) for file in inputs]

        def entry() -> dict[str, Any]:
            count = {} if shards == self.shards else {"shards": shards}
            if not self.exists:
                return {"format": FORMAT_VERSION, "settings": settings, "inputs": list(map(asdict, inputs)), **count}
            changes, news, advice = list(_differences(self.settings, settings)), [], ""
            for file in inputs:
                old = self.inputs.get(file.source)
                if old and same_contents(old.identity, file.identity):
                    if (old.location, old.identity) != (file.location, file.identity):
                        news.append(replace(old, location=file.location, identity=file.identity))
                elif old and has_results(file.source):
                    changes.append(f"input file {file.source} has changed (now read from {file.location})")
                    advice = "New rows can go in a new file. "
                else:
                    news.append(file)
            self._refuse(changes, advice)
            return {"inputs": [asdict(file) for file in news], "before": self._places(inputs), **count}

        self._append(entry)

    def resolve(self, settings: Mapping[str, Any]) -> None:
        settings = _as_json(settings)

        def entry() -> dict[str, Any]:
            known = {name: value for name, value in settings.items() if name in self.resolved}
            self._refuse(list(_differences({name: self.resolved[name] for name in known}, known)))
            return {"resolved": {name: value for name, value in settings.items() if name not in known}}

        self._append(entry)

    def remember(self, name: str, value: Any) -> Any:
        self._append(lambda: {} if name in self.facts else {"facts": {name: value}})
        return self.facts[name]

    def remember_schema(self, name: str, schema: pa.Schema) -> pa.Schema:
        return _as_schema(self.remember(name, base64.b64encode(schema.serialize()).decode()))

    @property
    def schema(self) -> pa.Schema | None:
        """Of every part. A run records it before its first commit."""
        return _as_schema(self.facts["schema"]) if "schema" in self.facts else None

    def record_rows(self, rows: Mapping[str, int]) -> None:
        self._append(lambda: self._changed("rows", rows))

    def record_results(self, results: Mapping[str, int], shard: Shard) -> None:
        def of_a_shard() -> dict[str, Any]:
            news = {source: count for source, count in results.items() if count != self.results(source, shard)}
            return {"shard_results": {str(shard): news}} if news else {}

        self._append(of_a_shard if shard.count > 1 else lambda: self._changed("results", results))

    def _changed(self, field: str, values: Mapping[str, int]) -> dict[str, Any]:
        news = [(self.inputs[source], value) for source, value in values.items()]
        return {"inputs": [asdict(file) | {field: value} for file, value in news if getattr(file, field) != value]}

    def _places(self, inputs: Sequence[InputRecord]) -> dict[str, list[str]]:
        """For a known file, the new files that come just before it. Other new files go at the end."""
        places, new = {}, []
        for file in inputs:
            if file.source not in self.inputs:
                new.append(file.source)
            elif new:
                places[file.source], new = new, []
        return places

    def _refuse(self, changes: list[str], advice: str = "") -> None:
        if changes:
            lines = changes if len(changes) <= 20 else [*changes[:20], f"and {len(changes) - 20:,} more"]
            raise UsageError(
                f"{self._store.name} holds results of a different job:\n"
                + "".join(f"  {line}\n" for line in lines)
                + f"{advice}Undo the change to resume, choose another output with -o, or {START_AGAIN}."
            )

    def _append(self, make_entry: Callable[[], dict[str, Any]]) -> None:
        while any((entry := make_entry()).values()):
            data = json.dumps({**entry, "job_id": self.job_id}, indent=1).encode()
            if self._store.create(_entry_name(self._entries), data, self._check):
                self._apply(data)
                return
            self._read_new_entries()

    def _read_new_entries(self) -> None:
        numbers = range(self._entries, max(_entry_numbers(self._store), default=-1) + 1)
        for data in in_parallel(self._store.read, map(_entry_name, numbers)):
            self._apply(data)

    def _apply(self, data: bytes) -> None:
        name = f"{self._store.name}/{_entry_name(self._entries)}"
        try:
            entry = json.loads(data)
            if not self.exists and entry["format"] > FORMAT_VERSION:
                raise BatchgenError(f"{name} has format {entry['format']}, from a newer batchgen. Upgrade to open it.")
            if not self.exists:
                self.job_id = entry["job_id"]
            self.refuse_stray(_entry_name(self._entries), entry["job_id"])
            self.settings.update(entry.get("settings", {}))
            self.resolved.update(entry.get("resolved", {}))
            self.facts.update(entry.get("facts", {}))
            self.shards = entry.get("shards", self.shards)
            for file in (InputRecord(**fields) for fields in entry.get("inputs", [])):
                self.inputs[file.source] = file
                if file.rows is None:  # it is new, or has changed
                    self._shard_results.pop(file.source, None)
            for shard, results in entry.get("shard_results", {}).items():
                for source, count in results.items():
                    self._shard_results.setdefault(source, {})[shard] = count
            if before := entry.get("before"):
                order = [name for source in self.inputs for name in [*before.get(source, []), source]]
                self.inputs = {source: self.inputs[source] for source in order}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise BatchgenError(f"{name} is damaged ({error}). Restore it, or {START_AGAIN}.") from None
        self._entries += 1


def known_sum(counts: Sequence[int | None]) -> int | None:
    return None if None in counts else sum(count or 0 for count in counts)


def read_existing_manifest(store: Store) -> Manifest:
    """For commands that only look at an output."""
    manifest = Manifest(store)
    if not manifest.exists:
        raise UsageError(f"{store.name} is not the output of a run: it has no {_entry_name(0)}.")
    return manifest


def read_job_id(store: Store) -> str | None:
    """Of the job that is in the folder now, if there is one."""
    try:
        return store.read_with(_entry_name(0), lambda file: json.load(file).get("job_id"))
    except MissingFile:
        return None


def remove_manifest(store: Store) -> None:
    # Last entry first, so that what a kill leaves is still a manifest.
    for number in sorted(_entry_numbers(store), reverse=True):
        store.remove(_entry_name(number))


def _entry_numbers(store: Store) -> list[int]:
    return [int(match[1] or 0) for name in store.names(STATE_FOLDER) if (match := _ENTRY.fullmatch(name))]


def _entry_name(number: int) -> str:
    return f"{STATE_FOLDER}/manifest-{number:06d}.json" if number else f"{STATE_FOLDER}/manifest.json"


def _as_json(value: Any) -> Any:
    """The value as it will be read back, so that a tuple equals its stored list."""
    return json.loads(json.dumps(value))


def _as_schema(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


def _differences(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    # An absent setting equals a null one, so a later release can add settings and still resume older folders.
    for name in {**old, **new}:
        was, now = old.get(name), new.get(name)
        if isinstance(was, dict) and isinstance(now, dict):
            yield from _differences(was, now, f"{prefix}{name}.")
        elif was != now:
            yield f"{prefix}{name} was {_show(was)} and is now {_show(now)}"


def _show(value: Any) -> str:
    text = "not set" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 120 else f"{text[:117]}..."
