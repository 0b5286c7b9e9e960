"""The files of an output folder. Each appears whole or not at all, and `create` has exactly one winner."""

import contextlib
import errno
import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import IO, TypeVar

from batchgen.pipeline.errors import BatchgenError, UsageError
from batchgen.pipeline.locations import Location, describe, locate
from batchgen.pipeline.retries import may_pass_remotely, patiently

T = TypeVar("T")
Item = TypeVar("Item")
Check = Callable[[], None]

# fsspec's own `mode="create"` looks and then writes. These file systems replace it with a conditional request.
_OBJECT_STORES = {"s3", "gs"}


class MissingFile(BatchgenError):
    """There is no such file, or there no longer is."""


class Store(ABC):
    """Names are relative to the folder. Every failure is a `BatchgenError` that names the file."""

    can_cancel_writes: bool  # whether `remove_unfinished` stops another process's write

    def __init__(self, location: Location, patience: float = 10.0) -> None:
        self._location = location
        self._patience = patience  # for how many seconds an error that may pass is retried
        self.name = location.name.rstrip("/")
        self._fs = location.fs
        self._root = location.path.rstrip("/")

    def with_patience(self, seconds: float) -> "Store":
        return type(self)(self._location, seconds)

    def names(self, folder: str = "") -> list[str]:
        try:
            return self._attempt("list", folder, self._list)
        except MissingFile:
            return []

    def read(self, name: str) -> bytes:
        return self._attempt("read", name, self._fs.cat_file)

    def read_with(self, name: str, reader: Callable[[IO[bytes]], T]) -> T:
        """Gives `reader` a file that fetches only the bytes asked for."""

        def read(path: str) -> T:
            with self._fs.open(path, cache_type="none") as file:
                return reader(file)

        return self._attempt("read", name, read)

    def create(self, name: str, data: bytes, check: Check = lambda: None) -> bool:
        """Writes a file unless there is one. Says whether the file now holds `data`.

        `check` may raise to prevent the write. In a folder, so does a `remove_unfinished` at any time after it.
        """

        def create(path: str) -> bool:
            try:
                self._write(path, data, check, exclusive=True)
            except FileExistsError:
                # The file may be our own, from a request whose answer got lost and that was sent again.
                return bool(self._fs.cat_file(path) == data)
            return True

        return self._attempt("write", name, create)

    def replace(self, name: str, data: bytes, check: Check = lambda: None) -> None:
        self._attempt("write", name, lambda path: self._write(path, data, check, exclusive=False))

    def remove(self, name: str) -> None:
        with contextlib.suppress(MissingFile):
            self._attempt("remove", name, self._fs.rm_file)

    def remove_unfinished(self, prefix: str) -> None:
        """Removes what killed or suspended writers have begun of the files whose names start with `prefix`."""
        for name in self.names():
            if name.startswith(f".{prefix}") and name.endswith(".tmp"):
                self.remove(name)

    def _attempt(self, verb: str, name: str, action: Callable[[str], T]) -> T:
        path = f"{self._root}/{name}".rstrip("/") or "/"
        try:
            return patiently(lambda: action(path), self._patience, self._may_pass)
        except BatchgenError:  # of a `check`
            raise
        except Exception as error:  # each store's client has errors of its own
            kind = MissingFile if isinstance(error, FileNotFoundError) else BatchgenError
            raise kind(f"Cannot {verb} {self.name}/{name}: {describe(error)}") from None

    @abstractmethod
    def _list(self, path: str) -> list[str]: ...

    @abstractmethod
    def _write(self, path: str, data: bytes, check: Check, exclusive: bool) -> None: ...

    @abstractmethod
    def _may_pass(self, error: Exception) -> bool: ...


class LocalStore(Store):
    can_cancel_writes = True

    def _list(self, path: str) -> list[str]:
        return os.listdir(path)

    def _write(self, path: str, data: bytes, check: Check, exclusive: bool) -> None:
        folder, name = os.path.split(path)
        if not os.path.lexists(folder):
            os.makedirs(folder, exist_ok=True)
        # Parquet readers skip names that start with a dot.
        temporary = os.path.join(folder, f".{name}.{secrets.token_hex(4)}.tmp")
        try:
            with open(temporary, "xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())  # or a power cut could leave the name on an empty file
            check()
            if exclusive:
                _link(temporary, path)
            else:
                os.replace(temporary, path)
        except FileNotFoundError:
            check()  # it knows better why the file was removed
            raise
        finally:
            with contextlib.suppress(OSError):
                os.unlink(temporary)

    def _may_pass(self, error: Exception) -> bool:
        return isinstance(error, OSError) and error.errno == errno.ESTALE  # NFS: another host replaced the file


def _link(temporary: str, path: str) -> None:
    """Unlike a rename, a link fails if the name is taken, also on NFS."""
    try:
        os.link(temporary, path)
    except OSError as error:
        if error.errno in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise OSError("its file system has no hard links. Use another disk, or the bucket's own URL.") from error
        raise


class ObjectStore(Store):
    can_cancel_writes = False

    def _list(self, path: str) -> list[str]:
        return [name.rpartition("/")[2] for name in self._fs.ls(path, detail=False)]

    def _write(self, path: str, data: bytes, check: Check, exclusive: bool) -> None:
        check()
        # Not `open`: closing a file finishes its upload, even after an exception.
        try:
            self._fs.pipe_file(path, data, mode="create" if exclusive else "overwrite")
        except OSError as error:
            # s3fs knows a taken name by a detail of the answer that only some servers give.
            if getattr(error.__cause__, "response", {}).get("Error", {}).get("Code") == "PreconditionFailed":
                raise FileExistsError(path) from error
            raise

    def _may_pass(self, error: Exception) -> bool:
        return may_pass_remotely(error) and not isinstance(error, BatchgenError)


def open_store(url: str | os.PathLike[str]) -> Store:
    location = locate(url)
    if location.is_local:
        return LocalStore(location)
    if _OBJECT_STORES.intersection(location.fs.protocol):
        return ObjectStore(location)
    raise UsageError(
        f"{location.name} cannot hold results, which need atomic and exclusive writes. Use a folder, s3:// or gs://."
    )


def in_parallel(action: Callable[[Item], T], items: Iterable[Item]) -> list[T]:
    """Hides an object store's latency when many files are read."""
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(action, items))
