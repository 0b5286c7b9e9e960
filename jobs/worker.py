"""The engine's own process: it steps the loop, and does as its parent says between steps.

The parent sends `(start, options)` and then commands, each `(function, arguments, wants_answer)`. The worker sends
`("ready", info)`, `("results", results, counters)`, `("answer", value, counters)` and, as its last word,
`("failed", message)`.
"""

import copy
import gc
import os
import queue
import socket
import threading
import time
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from batchgen.engine.request import Counters, EngineError, EngineInfo, EngineOptions, Requests, Results
from batchgen.pipeline.channel import Channel

if TYPE_CHECKING:
    from batchgen.engine.loop import Loop


class Steps(Protocol):
    """An engine's loop, or the dispatcher that stands for several."""

    @property
    def info(self) -> EngineInfo: ...

    @property
    def counters(self) -> Counters: ...

    @property
    def busy(self) -> bool: ...

    def step(self) -> Results: ...


StartEngine = Callable[[EngineOptions], Steps]
_REPORT_SECONDS = 0.25  # the counters move also while no row ends


def start_engine(options: EngineOptions) -> "Loop":
    """The parent can name this one without importing torch."""
    from batchgen.engine import start

    return start.start_engine(options)


def submit(loop: "Loop", requests: Requests) -> None:
    loop.submit(requests)


def stop(loop: "Loop", samples: list[tuple[int, int]]) -> None:
    for request_id, sample in samples:
        loop.stop(request_id, sample)


def expect_more(loop: "Loop", more: bool) -> None:
    loop.expect_more(more)


def reset(loop: "Loop") -> None:
    loop.reset()


def load_weights(loop: "Loop", folder: str) -> str | None:
    """Why the weights were refused, if they were. Raising that would end the engine."""
    from batchgen.engine import start

    try:
        start.load_weights(loop, folder)
    except EngineError as error:
        return str(error)
    return None


def main(descriptor: str) -> None:
    # By default torch's idle threads spin, which makes a CPU job ten times slower as soon as it shares a core.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.dup2(2, 1)  # what libraries print must not mix with the parent's own output
    os.set_inheritable(int(descriptor), False)  # or a compiler that we start would hide our death from the parent
    channel = Channel(socket.socket(fileno=int(descriptor)))
    commands: queue.SimpleQueue[Any] = queue.SimpleQueue()
    reports: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(channel, commands, reports), daemon=True).start()
    threading.Thread(target=_report, args=(channel, reports), daemon=True).start()
    try:
        start, options = commands.get()
        loop = start(options)
        gc.freeze()  # a full collection of torch's objects would stall the GPU for tens of milliseconds
        gc.set_threshold(1_000_000)  # more objects than the rows and the tree hold; they need no collector
        reports.put(("ready", loop.info))
        _serve(loop, commands, reports)
    except EngineError as error:
        reports.put(("failed", str(error)))
    except BaseException:
        reports.put(("failed", f"the engine crashed:\n{traceback.format_exc().rstrip()}"))
    threading.Event().wait()  # one of the threads ends the process


def _serve(loop: Steps, commands: queue.SimpleQueue[Any], reports: queue.SimpleQueue[tuple[Any, ...]]) -> None:
    reported = 0.0
    while True:
        while not loop.busy or not commands.empty():
            function, arguments, wants_answer = commands.get()
            value = function(loop, *arguments)
            if wants_answer:
                reports.put(("answer", value, copy.copy(loop.counters)))
        results = loop.step()
        if len(results) or time.monotonic() > reported + _REPORT_SECONDS:
            reports.put(("results", results, copy.copy(loop.counters)))
            reported = time.monotonic()


def _listen(channel: Channel, commands: queue.SimpleQueue[Any], reports: queue.SimpleQueue[tuple[Any, ...]]) -> None:
    try:
        while True:
            commands.put(channel.receive())
    except EOFError:
        os._exit(0)  # the parent has gone, in whatever way
    except Exception as error:
        reports.put(("failed", f"the engine cannot read a command: {error!r}"))


def _report(channel: Channel, reports: queue.SimpleQueue[tuple[Any, ...]]) -> None:
    try:
        while (report := reports.get())[0] != "failed":
            channel.send(report)
        channel.send(report)
    except ConnectionError:
        pass
    except Exception:
        traceback.print_exc()
    os._exit(1)
