"""The bytes of an input file."""

import io
import time
from collections.abc import Callable
from functools import partial
from typing import IO, Any, TypeVar

from batchgen.pipeline.errors import RunAgainLater, UsageError
from batchgen.pipeline.input.files import InputFile, look_at

T = TypeVar("T")

OUTAGE_SECONDS = 120.0  # how long a store may fail before reading gives up
_LASTING_ERRORS = (FileNotFoundError, PermissionError, ValueError, UsageError)


def open_file(file: InputFile) -> IO[bytes]:
    if file.location.is_local:
        return open(file.location.path, "rb")
    return io.BufferedReader(_RemoteFile(file), 1 << 20)


def check_unchanged(file: InputFile) -> None:
    look = partial(look_at, file.location, file.source)
    if (look() if file.location.is_local else _patiently(look)) != file:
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
        data = self._whole or _patiently(lambda: location.fs.cat_file(location.path, start=start, end=end))
        if len(data) == self._file.size:  # a plain web server answers any range with the whole file
            self._whole = data
            return data[start:end]
        if len(data) != end - start:
            raise OSError("it is not of the size that its server gave")
        return data


def _patiently(request: Callable[[], T]) -> T:
    deadline, pause = time.monotonic() + OUTAGE_SECONDS, 0.25
    while True:
        try:
            return request()
        except Exception as error:  # each store's client has errors of its own
            if isinstance(error, _LASTING_ERRORS) or time.monotonic() + pause > deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, 10.0)
