"""Keeps simultaneous cold starts from corrupting the compile caches.

Triton and FlashInfer write theirs under the home folder, which clusters share over NFS, and neither is safe there
with writers on several hosts. So each host gets its own, and a host's processes take turns: at Triton's
through the lock here, and at FlashInfer's through its own.
"""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock


@contextmanager
def compile_cache(rank: int) -> Iterator[None]:
    """Run each kernel for the first time inside this. The ranks of one model must not wait for each other."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "batchgen", socket.gethostname())
    os.environ.setdefault("FLASHINFER_WORKSPACE_BASE", str(home))
    folder = Path(os.environ.get("TRITON_CACHE_DIR") or home / "triton", f"rank{rank}" if rank else "")
    os.environ["TRITON_CACHE_DIR"] = str(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "batchgen.lock"):
        yield
