"""Python objects over a socket, between two processes of one job."""

import pickle
import socket
import struct
import threading
from typing import Any

_LENGTH = struct.Struct("<Q")


class Channel:
    """Any thread may send, and one may receive.

    multiprocessing's connections read in small pieces and wait for the interpreter lock after each, which is slow
    beside a busy thread.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._sending = threading.Lock()

    def send(self, message: Any) -> None:
        self.send_pickled(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def send_pickled(self, data: bytes | bytearray) -> None:
        with self._sending:
            self._socket.sendall(_LENGTH.pack(len(data)) + data)

    def receive(self) -> Any:
        """Raises `EOFError` once the other process has gone."""
        return pickle.loads(self.receive_pickled())

    def receive_pickled(self) -> bytearray:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return self._read(length)

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def _read(self, length: int) -> bytearray:
        data = bytearray(length)
        rest = memoryview(data)
        while rest:
            try:
                count = self._socket.recv_into(rest, len(rest), socket.MSG_WAITALL)
            except ConnectionError:
                count = 0
            if not count:
                raise EOFError
            rest = rest[count:]
        return data
