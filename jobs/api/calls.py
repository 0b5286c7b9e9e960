"""Runs a call's work where Ctrl-C cannot land in the middle of it."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

from batchgen.engine.request import EngineError
from batchgen.jobs.signals import Stop, in_background
from batchgen.pipeline.errors import BatchgenError
from batchgen.pipeline.locations import without_credentials

T = TypeVar("T")


def shielded(work: Callable[[], T], stop: Stop) -> T:
    """Python runs signal handlers on the main thread only, so the work gets another thread, and the caller just waits.

    What a handler raises there sets `stop`, and goes on to the caller once the work has had a moment to end.
    """
    outcome = None
    try:
        outcome = in_background(lambda: _with_our_errors(work))
        return stop.result_of(outcome)
    except BaseException as error:
        stop.request(type(error).__name__)
        if outcome and not isinstance(error, BatchgenError):
            with contextlib.suppress(Exception):
                stop.result_of(outcome)
        raise


def _with_our_errors(work: Callable[[], T]) -> T:
    try:
        return work()
    except (BatchgenError, EngineError) as error:
        kind = type(error) if isinstance(error, BatchgenError) else BatchgenError
        raise kind(without_credentials(str(error))) from None
