"""Finds each row's prompt, of whichever kind, among the cells of a block."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchgen.pipeline.cells import from_json, is_unset, show
from batchgen.pipeline.errors import RowError
from batchgen.pipeline.input.block import Block, plain_name
from batchgen.pipeline.model.files import Model
from batchgen.pipeline.rows.templates import RowTemplate

PROMPT_COLUMNS = ("prompt", "messages", "prompt_token_ids")


@dataclass(frozen=True)
class PromptOptions:
    max_context: int
    column: str | None = None
    raw: bool = False
    truncate: bool = False
    template: RowTemplate | None = None
    system: RowTemplate | None = None
    thinking: bool | None = None  # None leaves it to the chat template

    @property
    def templates(self) -> list[RowTemplate]:
        return [template for template in (self.template, self.system) if template]

    @property
    def columns(self) -> list[str]:
        """Those of which a row has one, unless a template makes its prompt."""
        return [] if self.template else [self.column] if self.column else list(PROMPT_COLUMNS)


class Ids(NamedTuple):
    packed: bytes  # checked against the vocabulary


class Prompt(NamedTuple):
    name: str  # of its cell, for errors
    kind: str  # one of PROMPT_COLUMNS
    cell: Any
    tools: Any = None
    plain: bool = False  # text that is no chat message
    system: str | None = None


class PromptReader:
    def __init__(self, model: Model, options: PromptOptions) -> None:
        self._model, self._options = model, options
        self._template = options.template
        self._swap: Callable[[str], str] = str
        if options.template and options.raw and model.tokenizer:
            # Only the template's own control tokens count. So they are hidden while it runs, and then trade places
            # with those that the cells brought, also the ones that two cells make together.
            self._template = RowTemplate(options.template.option, model.tokenizer.protect(options.template.source))
            self._swap = model.tokenizer.swap_protection

    def read(self, block: Block, given: dict[int, list[Prompt]]) -> Callable[[int], list[Prompt]]:
        """A function from a record's index to its prompts, which raises `RowError`. Some may be `given` already."""
        options = self._options
        columns = {name: self.cells(block, name) for name in options.columns if block.column(name) is not None}
        tools = block.objects("tools")
        variables = {name: block.values(name) for template in options.templates for name in template.columns}

        def prompts(index: int) -> list[Prompt]:
            values = {name: cells[index] for name, cells in variables.items()}
            if index in given:
                found = given[index]
            elif self._template:
                found = [Prompt("--template", "prompt", self._swap(self._template.render(values)))]
            else:
                found = [self._pick(columns, index, tools[index])]
            if options.system:
                system = options.system.render(values)
                return [prompt._replace(system=system) for prompt in found]
            return found

        return prompts

    def cells(self, block: Block, name: str) -> list[Any]:
        column = block.column(name)
        return (isinstance(column, pa.Array) and self._all_ids(column)) or block.objects(name)

    def _pick(self, columns: dict[str, list[Any]], index: int, tools: Any) -> Prompt:
        given = [name for name, cells in columns.items() if not is_unset(cells[index])]
        if not given:
            wanted = (
                f"`{self._options.column}`" if self._options.column else "`prompt`, `messages` or `prompt_token_ids`"
            )
            raise RowError(f"the row has no prompt; give it {wanted}")
        if len(given) > 1:
            raise RowError(f"the row has both `{given[0]}` and `{given[1]}`; drop one, or pick with --prompt-column")
        name, cell = given[0], columns[given[0]][index]
        kind = _kind(name, cell) if self._options.column else name
        return Prompt(name, kind, cell, None if tools is None else _tools(kind, from_json(tools)))

    def _all_ids(self, column: pa.Array) -> list[Any] | None:
        """A column of valid token ids, without making a Python object of any."""
        if column.type.num_fields != 1 or not pa.types.is_integer(getattr(column.type, "value_type", pa.null())):
            return None
        flat = pc.list_flatten(column)
        if flat.null_count or not len(flat):
            return None
        ids = flat.to_numpy()
        if ids.min() < 0 or ids.max() >= self._model.vocab_size:
            return None
        lengths = pc.list_value_length(column).to_pylist()
        ids = ids.astype(np.int32)
        bounds = pairwise([0, *np.cumsum([length or 0 for length in lengths]).tolist()])
        return [
            Ids(ids[start:end].tobytes()) if length else None if length is None else []
            for length, (start, end) in zip(lengths, bounds, strict=True)
        ]


def text_or_ids(name: str, cell: Any) -> Prompt:
    """For a cell that may be either, and that no chat template wraps."""
    return Prompt(name, "prompt_token_ids" if isinstance(cell, list | Ids) else "prompt", cell, plain=True)


def checked_text(name: str, cell: Any) -> str:
    if not (isinstance(cell, str) and cell):
        what = "a list of numbers" if isinstance(cell, Ids) else show(cell)
        raise RowError(f"`{name}` is empty" if cell == "" else f"`{name}` must be text, not {what}")
    return cell


def _tools(kind: str, cell: Any) -> Any:
    """Beside a `prompt`, a column of that name may be mere data, so only definitions of functions count."""
    match kind, cell:
        case ("messages", _) | ("prompt", [{"function": dict()} | {"name": str(), "parameters": dict()}, *_]):
            return cell
    return None


def _kind(name: str, cell: Any) -> str:
    """A column that --prompt-column picks is whatever its cell looks like."""
    if isinstance(cell, Ids) or (isinstance(cell, list) and cell and isinstance(cell[0], int)):
        return "prompt_token_ids"
    return "messages" if isinstance(cell, list) or plain_name(name) == "messages" else "prompt"
