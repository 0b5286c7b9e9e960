"""Ends a job within seconds of a signal or of `--max-runtime`, whatever it is doing."""

import math
import signal
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from threading import Thread
from typing import Any, TypeVar

from batchgen.pipeline.errors import RunAgainLater
from batchgen.pipeline.processes import STOP_SIGNALS

T = TypeVar("T")

_COMMIT_SECONDS = 4.2  # with the exit itself, under five
_IDLE_SECONDS = 0.5


class Stop:
    """Whether the job should end early. The job asks often, and never has an exception thrown into it."""

    def __init__(self, deadline: float = math.inf) -> None:
        self._deadline = deadline  # on the monotonic clock
        self._cause: str | None = None
        self.may_hold_results = False  # set by the job, to be given time for a last commit

    def __call__(self) -> bool:
        return self._cause is not None or time.monotonic() >= self._deadline

    def error(self) -> RunAgainLater:
        return RunAgainLater(f"Stopped by {self._cause or '--max-runtime'}. The same command goes on from here.")

    def request(self, cause: str) -> None:
        self._cause = self._cause or cause

    def on_signal(self, number: int, _frame: Any) -> None:
        self.request(signal.Signals(number).name)

    def result_of(self, outcome: "Future[T]") -> T:
        """Waits for a job's thread. One that is slow to stop is left behind."""
        while not outcome.done() and not self():
            wait([outcome], 0.05)
        if not wait([outcome], _IDLE_SECONDS).done and self.may_hold_results:
            wait([outcome], _COMMIT_SECONDS - _IDLE_SECONDS)
        if not outcome.done():
            raise self.error()
        return outcome.result()


def run_until_stopped(job: Callable[[], T], stop: Stop) -> T:
    """Runs the job on a thread, so that even one stuck in a download or on a dead mount can be left behind."""
    # nohup ignores SIGHUP for a reason.
    numbers = [n for n in STOP_SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, stop.on_signal) for number in numbers}
    try:
        return stop.result_of(in_background(job))
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def in_background(work: Callable[[], T]) -> "Future[T]":
    """Unlike an executor's thread, this one is not waited for at exit."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    Thread(target=run, name="batchgen", daemon=True).start()
    return outcome
