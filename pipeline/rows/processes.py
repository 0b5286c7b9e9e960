"""Makes the rows of a large job in other processes, since templates would otherwise keep the interpreter lock busy."""

import contextlib
import os
import pickle
import socket
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable

from batchgen.pipeline.channel import Channel
from batchgen.pipeline.no_pandas import hide_pandas, is_pandas_hidden
from batchgen.pipeline.processes import start_process
from batchgen.pipeline.rows.maker import RowMaker
from batchgen.pipeline.rows.row import Row
from batchgen.pipeline.rows.selection import Selection

_WORTH_STARTING = 50_000  # rows; this process makes about half as many while the others start
_CORES_EACH = 4
_MAX_PROCESSES = 8

Made = tuple[Selection, list[Row]]


def make_rows(
    maker: RowMaker, selections: Iterable[Selection], rows_left: Callable[[], float]
) -> Generator[Made, None, None]:
    """In order. What no other process is ready for, or what one fails at, is made in this one."""
    idle: deque[_Process] = deque()  # each joins once it has started
    busy: deque[tuple[_Process, Selection]] = deque()

    def oldest() -> Made:
        process, selection = busy.popleft()
        try:
            rows = process.channel.receive()
        except EOFError:
            return selection, maker.make(selection)
        idle.append(process)
        return selection, rows

    with contextlib.ExitStack() as processes:
        wanted = _process_count()
        for selection in selections:
            while busy and not idle:
                yield oldest()
            if idle and (message := _pickled(selection)):
                busy.append((process := idle.popleft(), selection))
                with contextlib.suppress(ConnectionError):  # `oldest` finds it dead
                    process.channel.send_pickled(message)
            else:
                while busy:
                    yield oldest()
                yield selection, maker.make(selection)
            if wanted and rows_left() > _WORTH_STARTING:
                if recipe := _pickled(maker):  # with the tokenizer, which it has loaded by now
                    with contextlib.suppress(OSError):  # a limit on processes, open files or memory
                        for _ in range(wanted):
                            processes.callback(_Process(recipe, idle).close)
                wanted = 0
        while busy:
            yield oldest()


def _pickled(value: object) -> bytes | None:
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception:  # JSON that is nested too deeply, or an object of a caller's own class
        return None


def _process_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores // _CORES_EACH, _MAX_PROCESSES)


class _Process:
    def __init__(self, recipe: bytes, idle: deque["_Process"]) -> None:
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours)
        with theirs:
            arguments = str(theirs.fileno()), "hidden" if is_pandas_hidden() else ""
            # It need not say why it fails: the job's own process then does its work, and meets the same cause.
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            self._process = start_process(__name__, *arguments, pass_fds=[theirs.fileno()], **quiet)
        self._starting = threading.Thread(target=self._start, args=(recipe, idle), daemon=True)
        self._starting.start()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._starting.join()
        self.channel.close()

    def _start(self, recipe: bytes, idle: deque["_Process"]) -> None:
        with contextlib.suppress(ConnectionError, EOFError):
            self.channel.send_pickled(recipe)
            self.channel.receive()
            idle.append(self)


def main(descriptor: str, pandas: str) -> None:
    """Ends with an `EOFError` once the job has gone."""
    if pandas == "hidden":  # or Arrow would give times as pandas' objects, which the job's process cannot unpickle
        hide_pandas()
    channel = Channel(socket.socket(fileno=int(descriptor)))
    maker = channel.receive()
    channel.send("ready")
    while True:
        channel.send(maker.make(channel.receive()))
