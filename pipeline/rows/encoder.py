"""Turns prompts, of whichever kind, into token ids that fit the context."""

from array import array
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from batchgen.pipeline.cells import from_json, show
from batchgen.pipeline.errors import RowError
from batchgen.pipeline.model.chat import ChatTemplate
from batchgen.pipeline.model.files import Model
from batchgen.pipeline.model.tokenizer import TOKEN_BYTES, Tokenizer
from batchgen.pipeline.rows.prompt_cells import Ids, Prompt, PromptOptions, checked_text
from batchgen.pipeline.settings.values import Settings

MAX_PROMPT_CHARACTERS = 8_000_000  # more would take minutes and gigabytes to tokenise


class _Text(NamedTuple):
    text: str
    finish: Callable[[bytes], bytes] = bytes  # what is still to be done to its ids


class PromptEncoder:
    def __init__(self, model: Model, options: PromptOptions, now: datetime) -> None:
        self._model, self._options = model, options
        self._vocab_size = model.vocab_size
        self._tokenizer = model.tokenizer
        self._chat = ChatTemplate(self._tokenizer, now) if self._tokenizer else None

    def encode(self, prompts: Sequence[tuple[Prompt | RowError, Settings]]) -> list[bytes | RowError]:
        return self._tokenised([self._prepared(self._text, *pair) for pair in prompts])

    def encode_continuations(self, cells: Sequence[Prompt]) -> list[bytes | RowError]:
        return self._tokenised([self._prepared(self._continuation, cell) for cell in cells])

    def fit(self, tokens: bytes, settings: Settings, continuation: int = 0) -> tuple[bytes, bool]:
        """The prompt, and whether it had to be cut. It must leave room for a `continuation` of so many tokens."""
        length, context = len(tokens) // TOKEN_BYTES, self._options.max_context
        if settings.task == "embed":
            return self._fit_embedded(tokens, min(context, self._model.pooling.max_tokens or context))
        if length + max(continuation, 1) <= context:
            return tokens, False
        if not self._options.truncate or continuation >= context:
            room = f"no room for {continuation:,} more" if continuation else "no room"
            raise RowError(
                f"the prompt has {length:,} tokens, which leaves {room} in a context of {context:,}; shorten it"
                + ("" if self._options.truncate else ", or use --on-too-long truncate")
            )
        # The middle goes, since the ends hold the instruction, the question and the template's opening of the answer.
        kept = context - (continuation or min(settings.max_tokens, context // 2))
        return tokens[: kept // 2 * TOKEN_BYTES] + tokens[(length - (kept + 1) // 2) * TOKEN_BYTES :], True

    def _fit_embedded(self, tokens: bytes, limit: int) -> tuple[bytes, bool]:
        length = len(tokens) // TOKEN_BYTES
        if length <= limit:
            return tokens, False
        if not self._options.truncate:
            raise RowError(
                f"the text has {length:,} tokens, over the model's limit of {limit:,}; "
                "shorten it, or use --on-too-long truncate"
            )
        # As in sentence-transformers, the end goes, but not a closing token, whose state may be the embedding.
        closing = self._tokenizer.closing if self._tokenizer and tokens.endswith(self._tokenizer.closing) else b""
        return tokens[: limit * TOKEN_BYTES - len(closing)] + closing, True

    def _prepared(self, to_text: Callable[..., _Text], prompt: Prompt | RowError, *more: Any) -> Ids | _Text | RowError:
        if isinstance(prompt, RowError):
            return prompt
        try:
            if prompt.kind == "prompt_token_ids":
                return self._ids(prompt)
            if not self._tokenizer:
                raise RowError("the model has no tokenizer; give `prompt_token_ids`, and a continuation as ids too")
            text = to_text(self._tokenizer, prompt, *more)
        except RowError as error:
            return error.with_traceback(None)
        if (size := len(text.text)) > MAX_PROMPT_CHARACTERS:
            return RowError(f"the prompt has {size:,} characters, over the limit of {MAX_PROMPT_CHARACTERS:,}")
        return text

    def _tokenised(self, prepared: list[Ids | _Text | RowError]) -> list[bytes | RowError]:
        texts = [item.text for item in prepared if isinstance(item, _Text)]
        encoded = iter(self._tokenizer.encode(texts) if self._tokenizer and texts else [])
        return [
            item.packed
            if isinstance(item, Ids)
            else self._checked(item.finish(next(encoded)))
            if isinstance(item, _Text)
            else item
            for item in prepared
        ]

    def _text(self, tokenizer: Tokenizer, prompt: Prompt, settings: Settings) -> _Text:
        assert self._chat
        if prompt.kind == "messages":
            messages = from_json(prompt.cell)
        else:
            text = checked_text(prompt.name, prompt.cell)
            if prompt.plain or self._options.raw or settings.task == "embed" or not self._chat.exists:
                _refuse_system(prompt)
                text = self._model.pooling.prepare(text) if settings.task == "embed" else text
                return _Text(text if self._options.raw else tokenizer.protect(text), tokenizer.add_special_tokens)
            messages = [{"role": "user", "content": text}]
        # A label or a continuation is the answer itself, so the model gets to think first only when asked to.
        thinking = self._options.thinking
        if thinking is None and (settings.choices or settings.task == "score"):
            thinking = False
        return _Text(self._chat.render(messages, prompt.tools, prompt.system, thinking))

    def _continuation(self, tokenizer: Tokenizer, cell: Prompt) -> _Text:
        text = checked_text(cell.name, cell.cell)
        return _Text(tokenizer.lead + (text if self._options.raw else tokenizer.protect(text)), tokenizer.without_lead)

    def _ids(self, prompt: Prompt) -> Ids:
        name, cell = prompt.name, prompt.cell
        _refuse_system(prompt)
        if isinstance(cell, Ids):
            return cell
        if not isinstance(cell, list) or not cell:
            raise RowError(f"`{name}` is empty" if cell == [] else f"`{name}` must be a list of ids, not {show(cell)}")
        if set(map(type, cell)) != {int} or min(cell) < 0 or max(cell) >= self._vocab_size:
            bad = next(token for token in cell if type(token) is not int or not 0 <= token < self._vocab_size)
            raise RowError(f"`{name}` holds {show(bad)}, but token ids are from 0 to {self._vocab_size - 1:,}")
        return Ids(array("i", cell).tobytes())

    def _checked(self, ids: bytes) -> bytes | RowError:
        if not ids:
            return RowError("the prompt has no tokens")
        # Fine-tuning sometimes adds a token to the tokenizer and not to the model.
        if self._tokenizer and self._tokenizer.size > self._vocab_size <= (top := np.frombuffer(ids, np.int32).max()):
            return RowError(f"the tokenizer gives the id {top:,}, but the model has only {self._vocab_size:,} tokens")
        return ids


def _refuse_system(prompt: Prompt) -> None:
    if prompt.system is not None:
        raise RowError(f"--system needs a chat, and no chat template wraps `{prompt.name}`; put its text in the prompt")
