"""Asks a store again while its failure may pass."""

import time
from collections.abc import Callable
from typing import TypeVar

from batchgen.pipeline.errors import UsageError

T = TypeVar("T")

_LASTING_ERRORS = (FileNotFoundError, NotADirectoryError, PermissionError, ValueError, UsageError)


def may_pass_remotely(error: Exception) -> bool:
    """Each store's client has errors of its own, so only those that last can be named."""
    return not isinstance(error, _LASTING_ERRORS)


def patiently(request: Callable[[], T], seconds: float, may_pass: Callable[[Exception], bool] = may_pass_remotely) -> T:
    deadline, pause = time.monotonic() + seconds, 0.25
    while True:
        try:
            return request()
        except Exception as error:
            if not may_pass(error) or time.monotonic() + pause > deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, 10.0)
