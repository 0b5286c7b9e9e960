"""What tells an input file from a changed one, wherever it has been moved or copied."""

import hashlib
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from batchgen.pipeline.input.files import InputFile, reading
from batchgen.pipeline.input.stream import open_file

Identity = dict[str, Any]
_PIECE_BYTES = 4 << 20


def identify(files: Sequence[InputFile], recorded: Mapping[str, Identity]) -> list[Identity]:
    """For each file, the identity recorded under its source if the contents are still those, else a new one.

    A file is read only if it has no ETag and its size or time differs from the record.
    """
    unknown = [file for file in files if not file.etag and not _untouched(file, recorded.get(file.source))]
    with ThreadPoolExecutor(8) as pool:
        sums = {
            file.source: [pool.submit(_checksum, file, start) for start in range(0, file.size, _PIECE_BYTES)]
            for file in unknown
        }
        try:
            checksums = {
                source: hashlib.sha256(b"".join(piece.result() for piece in pieces)).hexdigest()[:32]
                for source, pieces in sums.items()
            }
        finally:
            pool.shutdown(cancel_futures=True)

    identities = []
    for file in files:
        old = recorded.get(file.source)
        checksum = file.etag or checksums.get(file.source)
        same = old and old["size"] == file.size and checksum in (None, old["checksum"])
        identities.append(old if old and same else {"size": file.size, "checksum": checksum, "modified": file.modified})
    return identities


def as_of_now(identity: Identity, file: InputFile) -> Identity:
    """With the file's present time, so that a copy is read once and not by every later run."""
    return identity | {"modified": file.modified}


def same_contents(a: Identity, b: Identity) -> bool:
    return a | {"modified": None} == b | {"modified": None}


def _untouched(file: InputFile, old: Identity | None) -> bool:
    return bool(old and file.modified and (old["size"], old["modified"]) == (file.size, file.modified))


def _checksum(file: InputFile, start: int) -> bytes:
    with reading(file.location), open_file(file) as stream:
        stream.seek(start)
        return zlib.crc32(stream.read(min(_PIECE_BYTES, file.size - start))).to_bytes(4)
