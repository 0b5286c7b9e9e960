"""Engines on a Ray cluster. An actor starts the usual worker on its node, and carries that worker's messages.

All of this runs in the dispatcher's process or in an actor, so Ray never touches the user's own process. Ray ends the
actors when the dispatcher has gone, and a worker ends when its actor has.
"""

import contextlib
import logging
import queue
import select
import socket
import time
from typing import Any

from batchgen.engine.request import EngineError, EngineOptions
from batchgen.jobs.engine_process import EngineProcess, cause_of_death, start_worker
from batchgen.jobs.signals import in_background
from batchgen.jobs.worker import StartEngine
from batchgen.pipeline.channel import Channel

_EXCHANGE_SECONDS = 0.05  # how long a command may wait while the engine reports nothing
_CONNECT_SECONDS = 10
_RELEASE_SECONDS = 5  # the actors of a job that has just ended hold their GPUs a little longer


def ray_engines(
    address: str, count: int | None, ranks: int, start: StartEngine, options: EngineOptions
) -> list[EngineProcess]:
    """Without a `count`: as many as there are free GPUs for, or on CPUs one a node."""
    import ray

    _connect(address)
    resource = "CPU" if options.device == "cpu" else "GPU"
    by_node = [int(node["Resources"].get(resource, 0)) // ranks for node in ray.nodes() if node["Alive"]]
    wanted = count or sum(map(bool, by_node) if resource == "CPU" else by_node)
    deadline = time.monotonic() + _RELEASE_SECONDS
    while True:
        room = min(sum(by_node), int(ray.available_resources().get(resource, 0)) // ranks)
        if room >= min(wanted, sum(by_node)) or time.monotonic() > deadline:
            break
        time.sleep(0.1)
    count = count or max(min(wanted, room), 1)
    if count > room:  # Ray would wait for them in silence
        raise EngineError(
            f"the Ray cluster has free {resource}s for {room} engines of {ranks} each, and the job needs {count}"
            + ("; for engines on CPUs, add --device cpu" if resource == "GPU" and not room else "")
        )
    needs: dict[str, Any] = {"num_cpus": ranks} if resource == "CPU" else {"num_cpus": 0, "num_gpus": ranks}
    actors = ray.remote(_Host).options(**needs, scheduling_strategy="SPREAD")
    return [_RayEngine(options, start, actors.remote()) for _ in range(count)]


def _connect(address: str) -> None:
    import ray

    try:
        if address != "auto":
            host, _, port = address.rpartition(":")
            # Ray itself would try again for many minutes.
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR)
    except Exception as error:  # Ray has no one class for a refusal, a wrong token and a wrong version
        raise EngineError(f"cannot join the Ray cluster at {address}: {error}") from None


class _Host:
    """The actor."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        self._channel, self._process = Channel(ours), start_worker(theirs, {})

    def exchange(self, commands: list[bytearray]) -> tuple[list[bytearray], str | None]:
        """The worker's reports, and the cause of its death once it has died."""
        with contextlib.suppress(ConnectionError):  # reading tells why
            for command in commands:
                self._channel.send_pickled(command)
        reports: list[bytearray] = []
        try:
            while select.select([self._channel], [], [], 0 if reports else _EXCHANGE_SECONDS)[0]:
                reports.append(self._channel.receive_pickled())
        except EOFError:
            return reports, cause_of_death(self._process.wait())
        return reports, None


class _RayEngine(EngineProcess):
    """Two threads stand where the worker would. With one, it and the dispatcher could wait for each other to read."""

    def __init__(self, options: EngineOptions, start: StartEngine, actor: Any) -> None:
        super().__init__(options, start)
        self._actor = actor
        self._commands: queue.SimpleQueue[bytearray] = queue.SimpleQueue()

    def _launch(self, connection: socket.socket) -> None:
        channel = Channel(connection)
        in_background(lambda: self._listen(channel))
        in_background(lambda: self._relay(channel))

    def _listen(self, channel: Channel) -> None:
        with contextlib.suppress(EOFError):
            while True:
                self._commands.put(channel.receive_pickled())

    def _relay(self, channel: Channel) -> None:
        import ray

        cause = None
        try:
            while not cause:
                commands = [self._commands.get() for _ in range(self._commands.qsize())]
                reports, cause = ray.get(self._actor.exchange.remote(commands))
                for report in reports:
                    channel.send_pickled(report)
        except Exception as error:  # whatever it is, the dispatcher must not wait for this engine
            detail = (str(error).strip() or repr(error)).splitlines()[-1].partition(". ")[0]
            cause = f"Ray lost the engine's actor: {detail}"
        with contextlib.suppress(OSError):  # the dispatcher may have heard the worker's own last word, and hung up
            channel.send(("failed", cause))
            self._theirs.shutdown(socket.SHUT_WR)  # as a worker's death would, this keeps the other end readable
        ray.kill(self._actor)  # which gives its GPUs back to the cluster
