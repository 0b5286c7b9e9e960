"""Finds the local files that are still being written. In an object store, a file appears whole."""

import contextlib
import glob
import os
import stat
import time
from collections.abc import Sequence

from batchgen.pipeline.input.files import InputFile, look_at, reading, real_name

RECENT_SECONDS = 60.0  # an older file is taken as it is, and what is wrong with it is reported
QUIET_SECONDS = 1.0


def find_unfinished(files: Sequence[InputFile]) -> dict[str, str]:
    """By source, why each such file should be left for a later run. It may wait up to `QUIET_SECONDS`."""
    now = time.time()
    ages = {file.source: abs(now - file.modified) for file in files if file.modified is not None}
    recent = [file for file in files if ages.get(file.source, RECENT_SECONDS) < RECENT_SECONDS]
    if not recent:
        return {}
    time.sleep(max(0.0, QUIET_SECONDS - min(ages.values())))
    writers = _writers()
    reasons = {}
    for file in recent:
        if look_at(file.location, file.source) != file:
            reasons[file.source] = "it is still changing"
        elif pid := writers.get(real_name(file.location)):
            reasons[file.source] = f"process {pid} has it open for writing"
        elif _is_cut_short(file):
            reasons[file.source] = f"it is cut short, and was last written {ages[file.source]:.0f} s ago"
    return reasons


def _writers() -> dict[str, int]:
    """The files that other processes have open for writing, as far as Linux shows them."""
    writers = {}
    for link in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            pid = int(link.split("/")[2])
            if pid != os.getpid() and os.lstat(link).st_mode & stat.S_IWUSR:
                writers[os.readlink(link)] = pid
    return writers


def _is_cut_short(file: InputFile) -> bool:
    with reading(file.location), open(file.location.path, "rb") as stream:
        head = stream.read(4)
        stream.seek(max(0, file.size - 64))
        tail = stream.read()
    if head == b"PAR1":
        return not tail.endswith(b"PAR1")
    return not head or (head.startswith(b"{") and not tail.rstrip(b" \t\0\x1a").endswith((b"\n", b"\r", b"}")))
