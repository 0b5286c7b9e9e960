"""Turns the prompts of a block, of whichever kind, into token ids that fit the context."""

import json
from array import array
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchgen.pipeline.input.block import Block, plain_name
from batchgen.pipeline.model.chat import ChatTemplate
from batchgen.pipeline.model.files import Model
from batchgen.pipeline.model.tokenizer import TOKEN_BYTES
from batchgen.pipeline.settings import RowError, is_unset, show

PROMPT_COLUMNS = ("prompt", "messages", "prompt_token_ids")
MAX_PROMPT_CHARACTERS = 8_000_000  # more would take minutes and gigabytes to tokenise


@dataclass(frozen=True)
class PromptOptions:
    max_context: int
    column: str | None = None
    raw: bool = False
    truncate: bool = False


class _Ids(NamedTuple):
    packed: bytes  # checked against the vocabulary


class _Text(NamedTuple):
    text: str
    templated: bool


class PromptEncoder:
    def __init__(self, model: Model, options: PromptOptions, now: datetime) -> None:
        self._options = options
        self._vocab_size = model.vocab_size
        self._tokenizer = model.tokenizer
        self._chat = ChatTemplate(self._tokenizer, now) if self._tokenizer else None

    def encode(self, block: Block, indices: list[int]) -> list[bytes | RowError]:
        names = [self._options.column] if self._options.column else PROMPT_COLUMNS
        columns = {name: self._cells(block, name) for name in names if block.column(name) is not None}
        tools = self._cells(block, "tools")
        prompts: list[bytes | RowError] = []
        texts: dict[int, _Text] = {}
        for index in indices:
            try:
                prompt = self._prompt({name: cells[index] for name, cells in columns.items()}, tools[index])
            except RowError as error:
                prompts.append(error.with_traceback(None))
                continue
            if isinstance(prompt, _Text):
                texts[len(prompts)] = prompt
            prompts.append(prompt.packed if isinstance(prompt, _Ids) else b"")
        if self._tokenizer and texts:
            encoded = self._tokenizer.encode([text for text, _ in texts.values()])
            for (position, (_, templated)), ids in zip(texts.items(), encoded, strict=True):
                prompts[position] = self._checked(ids if templated else self._tokenizer.add_special_tokens(ids))
        return prompts

    def fit(self, tokens: bytes, max_tokens: int) -> tuple[bytes, bool]:
        """The prompt, and whether it had to be cut."""
        length, context = len(tokens) // TOKEN_BYTES, self._options.max_context
        if length < context:
            return tokens, False
        if not self._options.truncate:
            raise RowError(
                f"the prompt has {length:,} tokens, which leaves no room in a context of {context:,}; "
                "shorten it, or use --on-too-long truncate"
            )
        # The middle goes, since the ends hold the instruction, the question and the template's opening of the answer.
        kept = context - min(max_tokens, context // 2)
        return tokens[: kept // 2 * TOKEN_BYTES] + tokens[(length - (kept + 1) // 2) * TOKEN_BYTES :], True

    def _prompt(self, cells: dict[str, Any], tools: Any) -> _Ids | _Text:
        given = [name for name, cell in cells.items() if not is_unset(cell)]
        if not given:
            wanted = (
                f"`{self._options.column}`" if self._options.column else "`prompt`, `messages` or `prompt_token_ids`"
            )
            raise RowError(f"the row has no prompt; give it {wanted}")
        if len(given) > 1:
            raise RowError(f"the row has both `{given[0]}` and `{given[1]}`; drop one, or pick with --prompt-column")
        name, cell = given[0], cells[given[0]]
        kind = _kind(name, cell, chosen=bool(self._options.column))
        if kind == "prompt_token_ids":
            return cell if isinstance(cell, _Ids) else self._ids(name, cell)
        if kind == "prompt" and not (isinstance(cell, str) and cell):
            what = "a list of numbers" if isinstance(cell, _Ids) else show(cell)
            raise RowError(f"`{name}` is empty" if cell == "" else f"`{name}` must be text, not {what}")
        text = self._text(kind, cell, from_json(tools))
        if len(text.text) > MAX_PROMPT_CHARACTERS:
            raise RowError(f"the prompt has {len(text.text):,} characters, over the limit of {MAX_PROMPT_CHARACTERS:,}")
        return text

    def _text(self, kind: str, cell: Any, tools: Any) -> _Text:
        if not self._tokenizer or not self._chat:
            raise RowError("the model has no tokenizer; give `prompt_token_ids`")
        if kind == "messages":
            return _Text(self._chat.render(from_json(cell), tools), templated=True)
        if self._options.raw:
            return _Text(cell, templated=False)
        if not self._chat.exists:
            return _Text(self._tokenizer.protect(cell), templated=False)
        return _Text(self._chat.render([{"role": "user", "content": cell}]), templated=True)

    def _ids(self, name: str, cell: Any) -> _Ids:
        if not isinstance(cell, list) or not cell:
            raise RowError(f"`{name}` is empty" if cell == [] else f"`{name}` must be a list of ids, not {show(cell)}")
        if set(map(type, cell)) != {int} or min(cell) < 0 or max(cell) >= self._vocab_size:
            bad = next(token for token in cell if type(token) is not int or not 0 <= token < self._vocab_size)
            raise RowError(f"`{name}` holds {show(bad)}, but token ids are from 0 to {self._vocab_size - 1:,}")
        return _Ids(array("i", cell).tobytes())

    def _checked(self, ids: bytes) -> bytes | RowError:
        if not ids:
            return RowError("the prompt has no tokens")
        # Fine-tuning sometimes adds a token to the tokenizer and not to the model.
        if self._tokenizer and self._tokenizer.size > self._vocab_size <= (top := np.frombuffer(ids, np.int32).max()):
            return RowError(f"the tokenizer gives the id {top:,}, but the model has only {self._vocab_size:,} tokens")
        return ids

    def _cells(self, block: Block, name: str) -> list[Any]:
        column = block.column(name)
        if column is None or isinstance(column, list):
            return block.values(name)
        if (ids := self._all_ids(column)) is not None:
            return ids
        cells = block.to_python(column)
        return list(map(_without_nulls, cells)) if pa.types.is_nested(column.type) else cells

    def _all_ids(self, column: pa.Array) -> list[Any] | None:
        """A column of valid token ids, without making a Python object of any."""
        if column.type.num_fields != 1 or not pa.types.is_integer(getattr(column.type, "value_type", pa.null())):
            return None
        flat = pc.list_flatten(column)
        if flat.null_count or not len(flat):
            return None
        ids = flat.to_numpy()
        if ids.min() < 0 or ids.max() >= self._vocab_size:
            return None
        lengths = pc.list_value_length(column).to_pylist()
        ids = ids.astype(np.int32)
        bounds = pairwise([0, *np.cumsum([length or 0 for length in lengths]).tolist()])
        return [
            _Ids(ids[start:end].tobytes()) if length else None if length is None else []
            for length, (start, end) in zip(lengths, bounds, strict=True)
        ]


def _kind(name: str, cell: Any, chosen: bool) -> str:
    """A column that --prompt-column picks is whatever its cell looks like."""
    if not chosen:
        return name
    if isinstance(cell, _Ids) or (isinstance(cell, list) and cell and isinstance(cell[0], int)):
        return "prompt_token_ids"
    return "messages" if isinstance(cell, list) or plain_name(name) == "messages" else "prompt"


def from_json(cell: Any) -> Any:
    """Tables often hold objects and lists as JSON text. Other text is returned, to be refused by its reader."""
    if not isinstance(cell, str):
        return None if is_unset(cell) else cell
    try:
        value = json.loads(cell)
        json.dumps(value, ensure_ascii=False).encode()  # half a surrogate pair is no text
    except (ValueError, RecursionError):
        return cell
    return value


def _without_nulls(value: Any) -> Any:
    """A struct has the keys of every row, and those that this row lacked are null."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
