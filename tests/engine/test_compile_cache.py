import os
from pathlib import Path

import pytest
from filelock import FileLock, Timeout

from batchgen.engine.runner.compile_cache import compile_cache


def folders_on(host, rank, monkeypatch, home):
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(home)})
    monkeypatch.setattr("socket.gethostname", lambda: host)
    with compile_cache(rank):
        triton = Path(os.environ["TRITON_CACHE_DIR"])
        with pytest.raises(Timeout):  # as another process of this host would find
            FileLock(triton / "batchgen.lock").acquire(timeout=0)
    return triton, os.environ["FLASHINFER_WORKSPACE_BASE"]


def test_hosts_that_share_a_home_compile_apart_and_a_hosts_processes_take_turns(tmp_path, monkeypatch):
    first, again, other, rank = (
        folders_on(*each, monkeypatch, tmp_path) for each in [("a", 0), ("a", 0), ("b", 0), ("a", 1)]
    )
    assert first == again and not set(first) & set(other) and rank[0] != first[0]
