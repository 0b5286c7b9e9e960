"""`batchgen.Engine`: a loaded model for rows in memory."""

import os
import secrets
import tempfile
import weakref
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from batchgen.engine.request import Counters, EngineInfo
from batchgen.jobs.api.keywords import CALL_KEYWORDS, ENGINE_KEYWORDS, with_keywords
from batchgen.jobs.api.session import Session
from batchgen.jobs.api.weights import save_state_dict
from batchgen.jobs.options import DEFAULT_MODEL, Options
from batchgen.pipeline.errors import UsageError


class Engine:
    """Holds a model and its prefix cache in a process of its own, until it is closed or garbage collected.

    `generate`, `score` and `embed` take a list, an Arrow table or a data frame, with the command line's options as
    keywords. They return a run's columns in input order, where a row that failed has its cause in `error`.
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        """Returns once the model is loaded. The options are the engine's, such as `device`, `dtype` or `kv_tokens`."""
        self._options = with_keywords(Options(inputs=()), options | {"model": model}, ENGINE_KEYWORDS)
        self._session = Session(self._options)
        weakref.finalize(self, self._session.close)
        try:
            self.info: EngineInfo = self._session.start()
        except BaseException:
            self.close()  # a notebook keeps the traceback, and with it this object
            raise

    def generate(self, rows: Any, **options: Any) -> pa.Table:
        """An answer for each row and sample. Without a `seed`, each call draws its own."""
        return self._complete(rows, replace(self._options, seed=secrets.randbits(63)), options)

    def score(self, rows: Any, **options: Any) -> pa.Table:
        """The log-probability of each row's `continuation` after its prompt."""
        return self._complete(rows, replace(self._options, task="score"), options)

    def embed(self, rows: Any, **options: Any) -> pa.Table:
        """A vector for each row."""
        return self._complete(rows, replace(self._options, task="embed"), options)

    def load_weights(self, weights: str | os.PathLike[str] | Mapping[str, Any]) -> None:
        """Takes a folder or a state dict of the same architecture, and empties the cache.

        Weights that do not fit raise `UsageError` and change nothing.
        """
        if isinstance(weights, Mapping):
            # On the caller's thread, the copies wait for what its CUDA stream still has to write to these tensors.
            with tempfile.TemporaryDirectory(prefix="batchgen-weights-") as folder:
                save_state_dict(weights, Path(folder))
                return self._session.load_weights(folder)
        if not isinstance(weights, str | os.PathLike):
            raise TypeError(f"`weights` must be a folder or a model's state_dict(), not {type(weights).__name__}.")
        path = Path(weights).expanduser().absolute()
        if not path.is_dir():
            raise UsageError(f"There is no model folder at {path}.")
        self._session.load_weights(str(path))

    @property
    def counters(self) -> Counters:
        """Totals since the cache was last emptied, such as `prompt_tokens` and `computed_prompt_tokens`."""
        return self._session.counters

    def close(self) -> None:
        """Returns once the engine's process has ended, and its GPU memory is free."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _complete(self, rows: Any, options: Options, keywords: Mapping[str, Any]) -> pa.Table:
        return self._session.complete(rows, with_keywords(options, keywords, CALL_KEYWORDS))
