"""Turns the INPUT arguments into files, each with the name that its rows get in the `source` column."""

import contextlib
import glob
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from batchgen.pipeline.errors import BatchgenError, UsageError
from batchgen.pipeline.locations import Location, describe, locate, without_credentials

# A plain .json in a folder is more often a description of the data than the data, so it counts only when named.
_DATA_SUFFIX = re.compile(r"\.(parquet|pq|(jsonl|ndjson)(\.gz|\.zst)?|json\.(gz|zst))$", re.IGNORECASE)
_ANY_SUFFIX = re.compile(r"(\.(parquet|pq|jsonl|ndjson|json))?(\.gz|\.zst)?$", re.IGNORECASE)


@dataclass(frozen=True)
class InputFile:
    source: str  # relative to its INPUT, so the same wherever the data is mounted
    location: Location
    size: int
    modified: float | None  # seconds since the epoch, for a local file
    etag: str | None  # a store's own checksum


@dataclass
class Inputs:
    files: list[InputFile] = field(default_factory=list)  # in input order
    ignored: list[str] = field(default_factory=list)  # what else the folders hold


def find_inputs(arguments: Sequence[str], output: str | None = None) -> Inputs:
    """Lists files, folders, globs and URLs. What lies in the folder `output` is no input."""
    inputs = Inputs()
    outside = f"{real_name(locate(output)).rstrip('/')}/" if output else None
    by_source: dict[str, str] = {}
    by_name: dict[str, str] = {}
    for argument in arguments:
        if not argument:  # as from an unset shell variable
            raise UsageError("An INPUT is an empty string. For the current folder, write a dot.")
        location = locate(argument)
        with reading(location):
            listed = list(_list(location, inputs.ignored))
        found = [file for file in listed if not (outside and real_name(file.location).startswith(outside))]
        if not found:
            cause = "lies in the output folder; choose another with -o" if listed else "has no Parquet or JSONL file"
            raise UsageError(f"{location.name} {cause}.")
        for file in found:
            name = real_name(file.location)
            if by_source.get(file.source) == name:
                continue
            if file.source in by_source:
                raise UsageError(
                    f"{by_source[file.source]} and {name} would both be called {file.source} in the results. "
                    "Give a folder or glob that holds both, or rename one."
                )
            if name in by_name:
                raise UsageError(f"{name} is in the input twice, as {by_name[name]} and as {file.source}.")
            by_source[file.source], by_name[name] = name, file.source
            inputs.files.append(file)
    return inputs


def look_at(location: Location, source: str) -> InputFile:
    """One file, as it is now."""
    with reading(location):
        return _input_file(source, location, location.fs.info(location.path))


def real_name(location: Location) -> str:
    """The same for every spelling of a path."""
    return os.path.realpath(location.path) if location.is_local else location.name


def stem(argument: str) -> str:
    """An INPUT's last name before any wildcard, without the suffixes of its format."""
    location = locate(argument)
    path = without_credentials(location.path)
    if not (location.is_local and os.path.exists(path)):
        path = _before_wildcards(path)
    return _ANY_SUFFIX.sub("", posixpath.basename(path.rstrip("/")), count=1) or "batchgen"


@contextlib.contextmanager
def reading(location: Location) -> Iterator[None]:
    """Turns the errors of file systems, codecs and formats, which share no base class, into a message."""
    try:
        yield
    except BatchgenError:
        raise
    except FileNotFoundError:
        raise UsageError(f"{location.name} does not exist.") from None
    except Exception as error:
        raise BatchgenError(f"Cannot read {location.name}: {describe(error)}") from None


def _list(location: Location, ignored: list[str]) -> Iterator[InputFile]:
    fs, path = location.fs, location.path
    try:
        info = fs.info(path)
    except FileNotFoundError:
        if not glob.has_magic(without_credentials(path)):
            raise
        root = _before_wildcards(path)
        matches = fs.glob(path, detail=True)
        is_folder = os.path.isdir if location.is_local else lambda name: matches[name]["type"] == "directory"
        entries = {name: info for name, info in matches.items() if not is_folder(name)}
        for folder in matches.keys() - entries.keys():
            entries.update(_walk(location.at(folder)))
    else:
        if info["type"] != "directory":
            yield _input_file(posixpath.basename(without_credentials(path)), location, info)
            return
        root, entries = path, dict(_walk(location))

    # A glob that ends in a suffix, such as *.json, names its files as surely as a path does.
    suffix = "" if root == path or glob.has_magic(posixpath.splitext(path)[1]) else posixpath.splitext(path)[1]
    for name in sorted(entries):
        source = name.removeprefix(root.rstrip("/")).lstrip("/")
        # By the convention of Spark and Arrow, these are markers, indexes and files that are still being written.
        hidden = any(part.startswith((".", "_")) for part in source.split("/"))
        is_data = bool(_DATA_SUFFIX.search(name) or (suffix and name.endswith(suffix)))
        if is_data and not hidden:
            yield _input_file(source, location.at(name), entries[name])
        elif is_data or not hidden:
            ignored.append(source)


def _walk(folder: Location) -> Iterator[tuple[str, dict[str, Any]]]:
    if not folder.is_local:
        yield from folder.fs.find(folder.path, detail=True).items()
        return

    def refuse(error: OSError) -> None:
        raise BatchgenError(f"Cannot read {error.filename}: {describe(error)}")

    # fsspec's own walk passes over linked and unreadable folders in silence, which would lose their rows.
    for parent, _, names in os.walk(folder.path, onerror=refuse, followlinks=True):
        for name in names:
            yield os.path.join(parent, name), {}


def _input_file(source: str, location: Location, info: dict[str, Any]) -> InputFile:
    if not location.is_local:
        if info.get("size") is None:
            raise UsageError(f"{location.name} has no known size, so a run could not resume from it. Download it.")
        return InputFile(source, location, info["size"], None, info.get("ETag") or info.get("md5Hash"))
    with reading(location):
        stat = os.stat(location.path)
    if not os.path.isfile(location.path):
        raise UsageError(f"{location.name} is a pipe or a device, which a run could not resume from. Save it first.")
    if source != source.encode(errors="replace").decode():
        raise UsageError(f"The name {location.name!r} is not valid Unicode. Rename the file.")
    return InputFile(source, location, stat.st_size, stat.st_mtime, None)


def _before_wildcards(path: str) -> str:
    while glob.has_magic(path):
        path = posixpath.dirname(path)
    return path
