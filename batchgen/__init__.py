"""Offline batch jobs for language models."""

from importlib import import_module
from typing import TYPE_CHECKING

# The command line and the engine's process import this package too, so each name loads only when it is first used.
_MODULES = {
    "BatchgenError": "batchgen.pipeline.errors",
    "Engine": "batchgen.jobs.api.engine",
    "RunAgainLater": "batchgen.pipeline.errors",
    "Summary": "batchgen.jobs.summary",
    "UsageError": "batchgen.pipeline.errors",
    "run": "batchgen.jobs.api.run",
}
__all__ = ["BatchgenError", "Engine", "RunAgainLater", "Summary", "UsageError", "run"]

if TYPE_CHECKING:
    from batchgen.jobs.api.engine import Engine
    from batchgen.jobs.api.run import run
    from batchgen.jobs.summary import Summary
    from batchgen.pipeline.errors import BatchgenError, RunAgainLater, UsageError
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'batchgen' has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)

    def __dir__() -> list[str]:
        return [*globals(), *_MODULES]
