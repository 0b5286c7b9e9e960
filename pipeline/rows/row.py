"""A row on its way to the engine, and the options that make rows of records."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from batchgen.pipeline.answers.choices import Labels
from batchgen.pipeline.answers.thinking import Thinking
from batchgen.pipeline.input.block import plain_name
from batchgen.pipeline.model.tokenizer import TOKEN_BYTES
from batchgen.pipeline.rows.prompt_cells import PromptOptions
from batchgen.pipeline.settings.batch_lines import LINE_COLUMNS
from batchgen.pipeline.settings.values import Settings

ID_COLUMNS = ("id", "custom_id")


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
