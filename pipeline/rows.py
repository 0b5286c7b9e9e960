"""From a block of records to the rows that still need doing, each with its settings and token ids."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from batchgen.pipeline.input.block import Block, plain_name
from batchgen.pipeline.model.files import Model
from batchgen.pipeline.model.tokenizer import TOKEN_BYTES
from batchgen.pipeline.prompts import PROMPT_COLUMNS, PromptEncoder, PromptOptions, from_json
from batchgen.pipeline.settings import RowError, Settings, checked, is_unset, show

ID_COLUMNS = ("id", "custom_id")
_ROW_OVERHEAD = 300  # bytes of Python objects


class Row(NamedTuple):
    tokens: bytes
    source: str
    row: int
    settings: Settings
    samples: Sequence[int]  # those that have no result yet
    carried: tuple[Any, ...]  # the cells that are copied to its results
    nbytes: int  # about how much memory it holds
    truncated: bool = False
    error: str | None = None

    @property
    def prompt_tokens(self) -> int:
        return len(self.tokens) // TOKEN_BYTES


class Done(Protocol):
    """The results that earlier runs committed."""

    def counts(self, source: str, rows: NDArray[np.integer]) -> NDArray[np.int64]: ...

    def missing(self, source: str, row: int, n: int) -> list[int]: ...


@dataclass(frozen=True)
class RowOptions:
    prompts: PromptOptions
    defaults: Settings
    settings_from: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()

    @property
    def carried(self) -> list[str]:
        return list({plain_name(name): name for name in (*ID_COLUMNS, *self.keep)}.values())

    @property
    def prompt_columns(self) -> list[str]:
        return [self.prompts.column] if self.prompts.column else list(PROMPT_COLUMNS)

    @property
    def columns(self) -> list[str]:
        return [*self.prompt_columns, "tools", "settings", *self.settings_from, *self.carried]


@dataclass(frozen=True)
class Selection:
    """The records of a block that lack a result."""

    block: Block
    indices: list[int]
    samples: Sequence[Sequence[int]]  # [indices]
    settings: list[tuple[Settings, str | None]]  # [records] with what is wrong with them, if anything
    results: int  # that the whole block gives


class RowMaker:
    """`select` is cheap and needs no tokenizer, so a run can find that it has nothing to do before it loads one."""

    def __init__(self, model: Model, options: RowOptions, now: datetime) -> None:
        self._model, self._options, self._now = model, options, now

    def select(self, block: Block, done: Done | None = None, limit: int | None = None) -> Selection:
        """Of the first `limit` records."""
        settings = self._settings(block)[:limit]
        wanted = np.array([row.n for row, _ in settings], np.int64)
        rows = block.first_row + np.arange(len(wanted))
        have = done.counts(block.file.source, rows) if done else np.zeros_like(wanted)
        indices = np.flatnonzero(have < wanted)
        samples = [
            done.missing(block.file.source, row, n) if done and begun else range(n)
            for row, n, begun in zip(*(column[indices].tolist() for column in (rows, wanted, have)), strict=True)
        ]
        return Selection(block, indices.tolist(), samples, settings, int(wanted.sum()))

    def make(self, selection: Selection) -> list[Row]:
        block, indices = selection.block, selection.indices
        columns = [block.values(name) for name in self._options.carried]
        carried = list(zip(*columns, strict=True))
        overhead = _ROW_OVERHEAD + len(pickle.dumps(columns)) // block.size
        prompts = self._encoder.encode(block, indices)
        rows = []
        for index, samples, prompt in zip(indices, selection.samples, prompts, strict=True):
            settings, error = selection.settings[index]
            error = block.errors.get(index) or error or (str(prompt) if isinstance(prompt, RowError) else None)
            tokens, truncated = b"" if isinstance(prompt, RowError) else prompt, False
            if not error:
                try:
                    tokens, truncated = self._encoder.fit(tokens, settings.max_tokens)
                except RowError as too_long:
                    error = str(too_long)
            key = block.file.source, block.first_row + index
            rows.append(Row(tokens, *key, settings, samples, carried[index], overhead + len(tokens), truncated, error))
        return rows

    @cached_property
    def _encoder(self) -> PromptEncoder:
        return PromptEncoder(self._model, self._options.prompts, self._now)

    def _settings(self, block: Block) -> list[tuple[Settings, str | None]]:
        names = self._options.settings_from
        if not names and block.column("settings") is None:
            return [(self._options.defaults, None)] * block.size
        resolved: dict[str, tuple[Settings, str | None]] = {}
        rows = []
        for cells in zip(*map(block.values, ("settings", *names)), strict=True):
            key = repr(cells)  # unlike equality, it tells 1 from true
            if key not in resolved:
                resolved[key] = self._resolve(cells[0], dict(zip(map(plain_name, names), cells[1:], strict=True)))
            rows.append(resolved[key])
        return rows

    def _resolve(self, own: Any, from_columns: dict[str, Any]) -> tuple[Settings, str | None]:
        defaults = self._options.defaults
        try:
            given = {name: value for name, value in (*from_columns.items(), *_items(own)) if not is_unset(value)}
            # The samples come first, so that a row with another fault still gives as many results as it asked for.
            defaults = defaults._replace(**checked({"n": given.get("n")}))
            settings = defaults._replace(**checked(given))
            if any(token >= self._model.vocab_size for token in settings.stop_token_ids):
                raise RowError(f"`stop_token_ids` must be under the vocabulary's size, {self._model.vocab_size:,}")
            if settings.stop and not self._model.has_tokenizer:
                raise RowError("`stop` needs a tokenizer, and the model has none; use `stop_token_ids`")
        except RowError as error:
            return defaults, str(error)
        return settings, None


def _items(settings: Any) -> list[tuple[str, Any]]:
    """A table can hold an object as a struct, as JSON text, or as a map, which Arrow gives as pairs."""
    value = from_json(settings)
    if value is None:
        return []
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list) and all(isinstance(pair, tuple) for pair in value):
        return value
    raise RowError(f'`settings` must be an object such as {{"max_tokens": 8}}, not {show(settings)}')
