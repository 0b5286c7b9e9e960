"""What each record of a block asks for: the job's defaults, overridden by its own settings or its OpenAI body."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from batchgen.pipeline.cells import as_object, is_unset, show
from batchgen.pipeline.errors import RowError
from batchgen.pipeline.input.block import Block, plain_name
from batchgen.pipeline.model.files import Model
from batchgen.pipeline.rows.prompt_cells import PROMPT_COLUMNS, Prompt, text_or_ids
from batchgen.pipeline.rows.row import RowOptions
from batchgen.pipeline.settings.batch_lines import CHAT, EMBEDDINGS, LINE_COLUMNS, BatchLine, read_line
from batchgen.pipeline.settings.values import MAX_SAMPLES, Settings, checked, override


class Resolved(NamedTuple):
    settings: Settings
    error: str | None = None


class SettingsReader:
    def __init__(self, model: Model, options: RowOptions) -> None:
        self._model, self._defaults = model, options.defaults
        self._columns, self._takes_lines = options.settings_from, options.takes_lines
        self._names = list(map(plain_name, self._columns))

    def read(self, block: Block) -> tuple[list[Resolved], dict[int, list[Prompt]]]:
        """For each record, and by index the prompts of those that are OpenAI Batch lines."""
        own = self._own(block)
        resolved, prompts = list(own), {}
        if self._takes_lines and block.column("body") is not None:
            known: dict[tuple[int, str], Resolved] = {}  # as a rule, lines differ only in their prompts
            records = zip(*map(block.objects, (*LINE_COLUMNS, *PROMPT_COLUMNS)), strict=True)
            for index, (custom_id, method, url, body, *others) in enumerate(records):
                if (is_unset(url) and is_unset(body)) or not all(map(is_unset, others)) or own[index].error:
                    continue
                try:
                    line = read_line(custom_id, method, url, body)
                    key = id(own[index]), repr((line.url, len(line.prompts), line.settings))
                    if key not in known:
                        known[key] = self._of_line(line, own[index].settings)
                    resolved[index], prompts[index] = known[key], _prompts(line)
                except RowError as error:
                    resolved[index] = own[index]._replace(error=str(error))
        return resolved, prompts

    def _own(self, block: Block) -> list[Resolved]:
        # Scores and embeddings depend on no setting, so a file made for `run` serves them as it is.
        if self._defaults.task != "generate" or (not self._columns and block.column("settings") is None):
            return [Resolved(self._defaults)] * block.size
        known: dict[str, Resolved] = {}
        rows = []
        for cells in zip(*map(block.objects, ("settings", *self._columns)), strict=True):
            key = repr(cells)  # unlike equality, it tells 1 from true
            if key not in known:
                known[key] = self._of_cells(*cells)
            rows.append(known[key])
        return rows

    def _of_cells(self, cell: Any, *from_columns: Any) -> Resolved:
        own = {} if is_unset(cell) or cell == "null" else as_object(cell)
        if own is None:
            error = f'`settings` must be an object such as {{"max_tokens": 8}}, not {show(cell)}'
            return Resolved(self._defaults, error)
        pairs = (*zip(self._names, from_columns, strict=True), *own.items())
        return self._resolve(self._defaults, {name: value for name, value in pairs if not is_unset(value)})

    def _of_line(self, line: BatchLine, defaults: Settings) -> Resolved:
        if defaults.task != "generate" and (defaults.task, line.url) != ("embed", EMBEDDINGS):
            raise RowError(f"a line for {line.url} is for `batchgen run`, not `batchgen {defaults.task}`")
        settings, error = self._resolve(Settings(task="embed") if line.url == EMBEDDINGS else defaults, line.settings)
        if settings.n * len(line.prompts) > MAX_SAMPLES:
            raise RowError(f"a line may ask for at most {MAX_SAMPLES:,} results")
        return Resolved(settings._replace(n=settings.n * len(line.prompts)), error)

    def _resolve(self, defaults: Settings, given: Mapping[str, Any]) -> Resolved:
        try:
            # The samples come first, so that a row with another fault still gives as many results as it asked for.
            defaults = defaults._replace(**checked({"n": given.get("n")}))
            return Resolved(override(defaults, checked(given), self._model))
        except RowError as error:
            return Resolved(defaults, str(error))


def _prompts(line: BatchLine) -> list[Prompt]:
    if line.url == CHAT:
        return [Prompt("messages", "messages", line.prompts[0], line.tools)]
    return [text_or_ids("input" if line.url == EMBEDDINGS else "prompt", cell) for cell in line.prompts]
