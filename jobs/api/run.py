"""`batchgen.run`: the command of that name, as a function."""

import math
import os
import time
from collections.abc import Sequence
from typing import Any, Literal

from batchgen.jobs import dry_run as look
from batchgen.jobs import run as command
from batchgen.jobs.api.calls import shielded
from batchgen.jobs.api.keywords import RUN_KEYWORDS, from_surroundings, with_keywords
from batchgen.jobs.signals import Stop
from batchgen.jobs.summary import Summary

Path = str | os.PathLike[str]


def run(
    inputs: Path | Sequence[Path],
    output: Path | None = None,
    *,
    task: Literal["generate", "score", "embed"] = "generate",
    config: Path | None = None,
    dry_run: bool = False,
    **options: Any,
) -> Summary:
    """Does a job over files, folders, globs or URLs, and writes the results to `output`. The same call resumes it.

    The options are those of the command line, with underscores, and `task="score"` or `task="embed"` picks those
    commands. It raises `BatchgenError` wherever the command would exit with another code than 0.
    """
    started = time.monotonic()
    names = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    if not isinstance(names, Sequence) or not names or not all(isinstance(name, str | os.PathLike) for name in names):
        raise TypeError("`inputs` must be a path or URL, or a list of them. For rows in memory, use batchgen.Engine.")
    surroundings = from_surroundings(tuple(os.fspath(name) for name in names), task, config)
    chosen = with_keywords(surroundings, options | {"output": output}, RUN_KEYWORDS)
    stop = Stop(math.inf if chosen.max_runtime is None else started + chosen.max_runtime)
    if dry_run:
        shielded(lambda: look.dry_run(chosen), stop)
        return Summary(output="")
    return shielded(lambda: command.run(chosen, None, stop, started, exit_seconds=None), stop)
