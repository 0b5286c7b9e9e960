"""A run's claim on a share of the work, which keeps a second run from doing it again.

Claims are numbered files, and the highest number counts. To take over is to create the next number, so of several
runs that find the same dead claim only one wins.
"""

import contextlib
import json
import os
import random
import re
import secrets
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from batchgen.pipeline.errors import BatchgenError, RunAgainLater
from batchgen.pipeline.output.manifest import STATE_FOLDER
from batchgen.pipeline.output.store import MissingFile, Store, in_parallel
from batchgen.pipeline.shard import Shard

HEARTBEAT_SECONDS = 10.0
EXPIRY_SECONDS = 60.0
_TURN = "turn"
_NAME = re.compile(rf"claim-(\d+of\d+|{_TURN})-(\d+)\.json")


@dataclass(frozen=True)
class Holder:
    run: str
    host: str
    pid_space: str  # hosts and containers may share a name, and still not see each other's processes
    pid: int
    heartbeat: float  # seconds since the epoch
    released: bool = False

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    def is_live(self) -> bool:
        return not (self.released or time.time() - self.heartbeat > EXPIRY_SECONDS or self.has_died())

    def has_died(self) -> bool:
        """Only its own host can tell."""
        return (self.host, self.pid_space) == (socket.gethostname(), _pid_space()) and not _is_running(self.pid)


class Claim:
    """Takes the claim, or raises `RunAgainLater`, and keeps it alive until `release`."""

    def __init__(self, store: Store, shard: Shard | None) -> None:
        """None claims the turn."""
        self._store = store
        self.shard = shard
        self.share = shard.name if shard else _TURN
        self.holder = Holder(secrets.token_hex(8), socket.gethostname(), _pid_space(), os.getpid(), time.time())
        self._number, self.predecessor = self._take()
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="batchgen-claim", daemon=True)
        self._heart.start()

    def confirm(self, patience: float = 10.0) -> None:
        """Raises if another run took over, as it may while this one is suspended or cut off from the store."""
        if not self._is_ours(self._store.with_patience(patience)):
            raise taken_over(self._store)

    def release(self, seconds: float) -> None:
        """Waits no longer than `seconds` for the store, since a claim also clears by itself."""
        self._released.set()
        self._heart.join(seconds)

    def _is_ours(self, store: Store) -> bool:
        """The number alone does not tell, since numbers start again in a folder that was removed."""
        holder = last_claim(store, self.share)[1]
        return holder is not None and holder.run == self.holder.run

    def _take(self) -> tuple[int, Holder | None]:
        while True:
            last, holder = last_claim(self._store, self.share)
            if holder and holder.is_live():
                work = f"shard {self.shard} of " if self.shard and self.shard.count > 1 else ""
                raise RunAgainLater(
                    f"Another run is working on {work}{self._store.name}: {holder}, last heard from "
                    f"{max(0, time.time() - holder.heartbeat):.0f} s ago. Nothing was done. If that run has died, "
                    f"its claim clears after {EXPIRY_SECONDS:.0f} s of silence."
                )
            name = _claim_name(self.share, last + 1)
            if not self._store.create(name, self._record()):
                continue
            # Old claims are removed, so a slow run may have created a number that others have since passed.
            numbers = _numbers(self._store, self.share)
            if max(numbers, default=None) != last + 1:
                continue
            if self._store.create(name, self._record()):
                raise BatchgenError(f"{self._store.name} ignores conditional writes, so runs could repeat rows there.")
            for number in sorted(numbers)[:-1]:
                self._store.remove(_claim_name(self.share, number))
            return last + 1, holder

    def _beat(self) -> None:
        released = False
        while not released:
            released = self._released.wait(HEARTBEAT_SECONDS)
            with contextlib.suppress(BatchgenError):  # a store that stays down is reported by the next commit
                if self._is_ours(self._store):
                    self._store.replace(_claim_name(self.share, self._number), self._record(released))

    def _record(self, released: bool = False) -> bytes:
        # The nonce makes each record differ, which the check for conditional writes relies on.
        record = asdict(replace(self.holder, heartbeat=time.time(), released=released))
        return json.dumps({"holder": record, "nonce": secrets.token_hex(4)}).encode()


@contextlib.contextmanager
def in_turn(store: Store, shard: Shard | None, stopping: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """Lets one task at a time change what the shards have in common. A run without shards is alone anyway."""
    if shard and shard.count == 1:
        yield
        return
    pause = 0.05
    while True:
        with contextlib.suppress(RunAgainLater):
            turn = Claim(store, None)
            break
        if stopping():
            raise RunAgainLater(f"Stopped while other tasks were opening {store.name}. Nothing was done.")
        time.sleep(random.uniform(0, pause))
        pause = min(1.5 * pause, 2.0)
    try:
        yield
    finally:
        turn.release(seconds=5.0)


def taken_over(store: Store) -> RunAgainLater:
    return RunAgainLater(f"This run no longer holds {store.name}: another took it over. Run the same command later.")


def last_claim(store: Store, share: str, listed: list[int] | None = None) -> tuple[int, Holder | None]:
    """The number and holder of the claim that counts, live or not."""
    while numbers := listed or _numbers(store, share):
        try:
            return max(numbers), Holder(**json.loads(store.read(_claim_name(share, max(numbers))))["holder"])
        except MissingFile:
            listed = None  # a newer claim has just removed it
        except (ValueError, KeyError, TypeError):
            return max(numbers), None  # a live holder would have written it whole
    return 0, None


def all_holders(store: Store) -> dict[Shard, Holder]:
    """Of each shard that was ever claimed, live or not."""
    shares = {share: numbers for share, numbers in _listing(store).items() if share != _TURN}
    holders = in_parallel(lambda share: last_claim(store, share, shares[share])[1], shares)
    shards = (Shard(*map(int, share.split("of"))) for share in shares)
    return {shard: holder for shard, holder in zip(shards, holders, strict=True) if holder}


def _numbers(store: Store, share: str) -> list[int]:
    return _listing(store)[share]


def _listing(store: Store) -> dict[str, list[int]]:
    numbers = defaultdict(list)
    for match in filter(None, map(_NAME.fullmatch, store.names(STATE_FOLDER))):
        numbers[match[1]].append(int(match[2]))
    return numbers


def _claim_name(share: str, number: int) -> str:
    return f"{STATE_FOLDER}/claim-{share}-{number:06d}.json"


def _pid_space() -> str:
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:  # not Linux
        return ""


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
        # A killed process keeps its number until its parent waits for it.
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z"
    except ProcessLookupError:
        return False
    except OSError:  # another user's process, or no /proc
        return True
