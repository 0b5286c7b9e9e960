"""Starts a function of this package in a process of its own."""

import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

# What a terminal, SLURM or systemd sends to all of a job's processes. The first process answers for them all.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)

# The child gets this very copy of the package, and nothing else from beside it or from the working directory (-P).
_BOOT = """
import importlib, sys
_, root, module, *arguments = sys.argv
sys.path.insert(0, root)
import batchgen
del sys.path[0]
importlib.import_module(module).main(*arguments)
"""


def start_process(module: str, *arguments: str, **popen: Any) -> subprocess.Popen[bytes]:
    """Calls the module's `main`. Unlike multiprocessing, it does not run the user's script again."""
    root = Path(sys.modules["batchgen"].__path__[0]).parent  # an import would make the pipeline depend on the API
    command = [sys.executable, "-P", "-c", _BOOT, str(root), module, *arguments]
    # A child inherits the mask, so it is deaf to these signals from its first instruction.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, **popen)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
