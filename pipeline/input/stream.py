"""The bytes of an input file."""

import io
from functools import partial
from typing import IO, Any

from batchgen.pipeline.errors import RunAgainLater
from batchgen.pipeline.input.files import InputFile, look_at
from batchgen.pipeline.retries import patiently

OUTAGE_SECONDS = 120.0  # how long a store may fail before reading gives up


def open_file(file: InputFile) -> IO[bytes]:
    if file.location.is_local:
        return open(file.location.path, "rb")
    return io.BufferedReader(_RemoteFile(file), 1 << 20)


def check_unchanged(file: InputFile) -> None:
    look = partial(look_at, file.location, file.source)
    if (look() if file.location.is_local else patiently(look, OUTAGE_SECONDS)) != file:
        raise RunAgainLater(f"{file.location.name} changed while it was read. Run again once it is complete.")


class _RemoteFile(io.RawIOBase):
    """Asks for each range by itself, so that a request that fails can simply be made again."""

    def __init__(self, file: InputFile) -> None:
        self._file = file
        self._position = 0
        self._whole = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, end = self._position, min(self._position + len(buffer), self._file.size)
        if start >= end:
            return 0
        data = self._fetch(start, end)
        buffer[: len(data)] = data
        self._position = end
        return len(data)

    def _fetch(self, start: int, end: int) -> bytes:
        location = self._file.location
        fetch = partial(location.fs.cat_file, location.path, start=start, end=end)
        data = self._whole or patiently(fetch, OUTAGE_SECONDS)
        if len(data) == self._file.size:  # a plain web server answers any range with the whole file
            self._whole = data
            return data[start:end]
        if len(data) != end - start:
            raise OSError("it is not of the size that its server gave")
        return data
