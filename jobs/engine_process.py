"""The job's handle on an engine that runs in a process of its own.

There it never waits for the pipeline's interpreter lock, loads while the input is read, and can crash or be killed
without costing a result.
"""

import contextlib
import os
import selectors
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from batchgen.engine.request import Counters, EngineError, EngineInfo, EngineOptions, Requests, Results
from batchgen.jobs import worker
from batchgen.pipeline.channel import Channel
from batchgen.pipeline.processes import start_process

T = TypeVar("T")

EXIT_SECONDS = 0.5  # a GPU's driver can take seconds to let go, which a command that is ending need not wait for


class EngineProcess:
    """Any thread may `start`, `submit`, `stop` and `tell`. One thread does the rest."""

    needs_prefix_order = False  # one engine finds the shared prefixes among what it holds by itself

    def __init__(
        self,
        options: EngineOptions,
        start: worker.StartEngine | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        """`start` is pickled, so it must be a function that the child can import. `variables` join its environment."""
        self.info: EngineInfo | None = None  # once it is ready
        self.counters = Counters()  # as of the last results received
        self._recipe = start or worker.start_engine, options
        self._variables = variables or {}
        ours, self._theirs = socket.socketpair()
        self._channel = Channel(ours)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._channel, selectors.EVENT_READ)
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._started = self._closed = False
        self._results: list[Results] = []
        self._answers: list[Any] = []
        self._last_word: str | None = None

    @property
    def engines(self) -> int:
        """How many this handle stands for."""
        return 1

    def fileno(self) -> int:
        """Readable when `receive` has something to read."""
        return self._channel.fileno()

    def start(self) -> None:
        """Returns at once, and does nothing the second time. Work may be submitted while the model loads."""
        with self._lock:
            if self._started or self._closed:
                return
            self._launch(self._theirs)
            self._started = True
            self._send(self._recipe)

    def submit(self, requests: Requests) -> None:
        self.tell(worker.submit, requests)

    def stop(self, samples: list[tuple[int, int]]) -> None:
        if samples:
            self.tell(worker.stop, samples)

    def expect_more(self, more: bool) -> None:
        self.tell(worker.expect_more, more)

    def receive(self, timeout: float) -> list[Results]:
        """What has come, waiting up to `timeout` for a first message. A failure is raised after what came before it."""
        while self._selector.select(timeout):
            try:
                self._read_message()
            except EngineError:
                if not self._results:
                    raise
                break
            timeout = 0
        results, self._results = self._results, []
        return results

    def wait_until_ready(self) -> EngineInfo:
        self.start()
        while not self.info:
            self._read_message()
        return self.info

    def tell(self, function: Callable[..., object], *arguments: Any) -> None:
        """As `call`, without waiting for it."""
        self._send((function, arguments, False))

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Runs `function(loop, *arguments)` in the engine's process, between two steps. All of it is pickled."""
        return self._ask(function, *arguments)

    def reset(self) -> None:
        """Drops all work, the cache and the counters."""
        self._ask(worker.reset)
        self._results = []

    def close(self, exit_seconds: float | None = EXIT_SECONDS) -> None:
        """With None, it waits until the GPU is free. Any thread may call it, and again."""
        with self._lock:
            self._closed = True
            if self._process:
                if exit_seconds is None and self._process.poll() is None:
                    _end_with_descendants(self._process.pid)  # a dispatcher's engines, or the other ranks
                self._process.kill()  # it holds nothing that needs saving
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(exit_seconds)
            for resource in (self._selector, self._channel, self._theirs):
                resource.close()

    def _launch(self, connection: socket.socket) -> None:
        self._process = start_worker(connection, self._variables)

    def _ask(self, function: Callable[..., T], *arguments: Any) -> T:
        self.start()
        self._send((function, arguments, True))
        while not self._answers:
            self._read_message()
        return self._answers.pop()

    def _send(self, message: Any) -> None:
        with contextlib.suppress(ConnectionError):  # the receiving thread learns why it died, and says so
            self._channel.send(message)

    def _read_message(self) -> None:
        if self._last_word:
            raise EngineError(self._last_word)
        try:
            kind, *contents = self._channel.receive()
        except EOFError:
            raise EngineError(cause_of_death(self._process.wait() if self._process else 0)) from None
        if kind == "ready":
            self.info = contents[0]
        elif kind == "answer":
            answer, self.counters = contents
            self._answers.append(answer)
        elif kind == "failed":
            self._last_word = contents[0]
            raise EngineError(self._last_word)
        else:
            results, self.counters = contents
            if len(results):
                self._results.append(results)


def start_worker(connection: socket.socket, variables: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """The worker takes the connection over."""
    with connection:
        descriptor = connection.fileno()
        return start_process(worker.__name__, str(descriptor), pass_fds=[descriptor], env={**os.environ, **variables})


def _end_with_descendants(pid: int) -> None:
    import psutil  # the command line does without its 20 ms

    child = psutil.Process(pid)
    family = [child, *child.children(recursive=True)]  # parents first, or they would report the deaths
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    for process in family[1:]:
        # They are not our children, and in a container nobody may ever reap them.
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                time.sleep(0.01)


def cause_of_death(code: int) -> str:
    if code == -signal.SIGKILL:
        return "the engine's process was killed, most likely because the host ran out of memory"
    return f"the engine's process died: {signal.strsignal(-code) if code < 0 else f'exit code {code}'}"
