"""From the records that lack a result to rows, each with its token ids or its error."""

import copy
import pickle
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from batchgen.pipeline.answers.choices import Labels, tokenise_labels
from batchgen.pipeline.answers.thinking import Thinking, Thoughts
from batchgen.pipeline.errors import RowError
from batchgen.pipeline.input.block import Block
from batchgen.pipeline.model.files import Model
from batchgen.pipeline.rows.encoder import PromptEncoder
from batchgen.pipeline.rows.prompt_cells import Prompt, PromptReader, text_or_ids
from batchgen.pipeline.rows.row import Row, RowOptions
from batchgen.pipeline.rows.selection import Selection
from batchgen.pipeline.settings.values import Settings

_ROW_OVERHEAD = 300  # bytes of Python objects


class _Part(NamedTuple):
    record: int  # its index in the block
    samples: Sequence[int]
    prompt: Prompt | RowError
    settings: Settings


class RowMaker:
    """It loads the tokenizer when it first makes a row."""

    def __init__(self, model: Model, options: RowOptions, now: datetime) -> None:
        self._model, self._options, self._now = model, options, now
        self._labels = lru_cache(64)(lambda choices: tokenise_labels(model, choices))

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy, since other threads fill the model's caches meanwhile.
        return RowMaker, (copy.copy(self._model), self._options, self._now)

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
            first = tokens, block.source, block.first_row + index, settings, samples, carried[index]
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
