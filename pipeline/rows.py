"""From a block of records to the rows that still need doing, each with its settings and token ids."""

import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from batchgen.pipeline.answers.choices import Labels, tokenise_labels
from batchgen.pipeline.batch_lines import LINE_COLUMNS
from batchgen.pipeline.errors import RowError
from batchgen.pipeline.input.block import Block, plain_name
from batchgen.pipeline.model.files import Model
from batchgen.pipeline.model.tokenizer import TOKEN_BYTES
from batchgen.pipeline.prompt_cells import Prompt, PromptOptions, PromptReader, text_or_ids
from batchgen.pipeline.prompts import PromptEncoder
from batchgen.pipeline.row_settings import Resolved, SettingsReader
from batchgen.pipeline.settings import Settings
from batchgen.pipeline.thinking import Thinking, Thoughts

ID_COLUMNS = ("id", "custom_id")
_ROW_OVERHEAD = 300  # bytes of Python objects


class Row(NamedTuple):
    """One prompt. An OpenAI Batch line with several gives a row for each, and they share out its samples."""

    tokens: bytes
    source: str
    row: int
    settings: Settings
    samples: Sequence[int]  # those that have no result yet
    carried: tuple[Any, ...]  # the cells that are copied to its results
    nbytes: int  # about how much memory it holds
    truncated: bool = False
    error: str | None = None
    scored: Labels = ()  # the tokens of its continuation, or of each of its choices
    thinking: Thinking = Thinking.NO
    has_tools: bool = False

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
    continuation: str | None = None  # the column, when scoring

    @property
    def carried(self) -> list[str]:
        return list({plain_name(name): name for name in (*ID_COLUMNS, *self.keep)}.values())

    @property
    def takes_lines(self) -> bool:
        """Whether a record can be an OpenAI Batch line."""
        return not self.prompts.template and not self.prompts.column

    @property
    def required(self) -> dict[str, str]:
        """The columns that every file must have, each with what wants it."""
        named = {name: template.option for template in self.prompts.templates for name in template.columns}
        return named | ({self.continuation: "`score`"} if self.continuation else {})

    @property
    def columns(self) -> list[str]:
        lines = LINE_COLUMNS if self.takes_lines else ()
        return [*self.prompts.columns, *self.required, *lines, "tools", "settings", *self.settings_from, *self.carried]


@dataclass(frozen=True)
class Selection:
    """The records of a block that lack a result."""

    block: Block
    indices: list[int]
    samples: Sequence[Sequence[int]]  # [indices]
    settings: list[Resolved]  # [records]
    lines: dict[int, list[Prompt]]  # by index, the prompts of OpenAI Batch lines
    results: int  # that the whole block gives


class _Part(NamedTuple):
    record: int  # its index in the block
    samples: Sequence[int]
    prompt: Prompt | RowError
    settings: Settings


class RowMaker:
    """`select` is cheap and needs no tokenizer, so a run can find that it has nothing to do before it loads one."""

    def __init__(self, model: Model, options: RowOptions, now: datetime) -> None:
        self._model, self._options, self._now = model, options, now
        self._settings = SettingsReader(model, options.defaults, options.settings_from, options.takes_lines)
        self._labels = lru_cache(64)(lambda choices: tokenise_labels(model, choices))

    def select(self, block: Block, done: Done | None = None, limit: int | None = None) -> Selection:
        """Of the first `limit` records."""
        settings, lines = self._settings.read(block)
        settings = settings[:limit]
        wanted = np.array([row.n for row, _ in settings], np.int64)
        rows = block.first_row + np.arange(len(wanted))
        have = done.counts(block.file.source, rows) if done else np.zeros_like(wanted)
        indices = np.flatnonzero(have < wanted)
        samples = [
            done.missing(block.file.source, row, n) if done and begun else range(n)
            for row, n, begun in zip(*(column[indices].tolist() for column in (rows, wanted, have)), strict=True)
        ]
        return Selection(block, indices.tolist(), samples, settings, lines, int(wanted.sum()))

    def make(self, selection: Selection) -> list[Row]:
        block = selection.block
        columns = [block.values(name) for name in self._options.carried]
        carried = list(zip(*columns, strict=True))
        overhead = _ROW_OVERHEAD + len(pickle.dumps(columns)) // block.size
        parts = list(self._parts(selection))
        prompts = self._encoder.encode([part[2:] for part in parts])
        continuations = self._continuations(block, [part.record for part in parts])
        rows = []
        for (index, samples, prompt, settings), encoded, continuation in zip(
            parts, prompts, continuations, strict=True
        ):
            error = block.errors.get(index) or selection.settings[index].error
            tokens, truncated = b"" if isinstance(encoded, RowError) else encoded, False
            scored: Labels = ()
            thinking = Thinking.NO
            if not error:
                try:
                    tokens, truncated, scored, thinking = self._finish(encoded, continuation, settings)
                except RowError as fault:
                    error = str(fault)
            first = tokens, block.file.source, block.first_row + index, settings, samples, carried[index]
            nbytes = overhead + len(tokens) + settings.nbytes + (40 * len(scored[0]) if scored else 0)
            has_tools = isinstance(prompt, Prompt) and bool(prompt.tools)
            rows.append(Row(*first, nbytes, truncated, error, scored, thinking, has_tools))
        return rows

    def _parts(self, selection: Selection) -> Iterator[_Part]:
        prompts_of = self._reader.read(selection.block, selection.lines)
        for index, samples in zip(selection.indices, selection.samples, strict=True):
            settings = selection.settings[index].settings
            try:
                prompts = prompts_of(index)
            except RowError as error:
                yield _Part(index, samples, error.with_traceback(None), settings)
                continue
            if len(prompts) == 1:
                yield _Part(index, samples, prompts[0], settings)
                continue
            each, left = settings.n // len(prompts), set(samples)
            for number, prompt in enumerate(prompts):
                if own := sorted(left.intersection(range(number * each, (number + 1) * each))):
                    yield _Part(index, own, prompt, settings._replace(n=each))

    def _continuations(self, block: Block, indices: list[int]) -> Sequence[bytes | RowError]:
        if not (name := self._options.continuation):
            return [b""] * len(indices)
        cells = self._reader.cells(block, name)
        return self._encoder.encode_continuations([text_or_ids(name, cells[index]) for index in indices])

    def _finish(
        self, tokens: bytes | RowError, continuation: bytes | RowError, settings: Settings
    ) -> tuple[bytes, bool, Labels, Thinking]:
        if isinstance(tokens, RowError) or isinstance(continuation, RowError):
            raise RowError(tokens if isinstance(tokens, RowError) else continuation)
        if settings.has_grammar and not self._model.end_tokens:
            raise RowError("a schema or a regex needs a model with an end token, and this one has none")
        scored: Labels = (tuple(memoryview(continuation).cast("i")),) if continuation else ()
        if settings.choices:
            scored = self._labels(settings.choices)
        thinking = Thinking.NO
        if self._thoughts and settings.task == "generate":
            thinking = self._thoughts.after(tokens)
            if settings.choices and thinking == Thinking.MAYBE and self._options.prompts.thinking:
                # Whether the model would think must be settled before its labels can be scored.
                tokens, thinking = tokens + np.int32(self._thoughts.start).tobytes(), Thinking.OPEN
        return *self._encoder.fit(tokens, settings, max(map(len, scored), default=0)), scored, thinking

    @cached_property
    def _reader(self) -> PromptReader:
        return PromptReader(self._model, self._options.prompts)

    @cached_property
    def _encoder(self) -> PromptEncoder:
        return PromptEncoder(self._model, self._options.prompts, self._now)

    @cached_property
    def _thoughts(self) -> Thoughts | None:
        return Thoughts.of(self._model.tokenizer)
