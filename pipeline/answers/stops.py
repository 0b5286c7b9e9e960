"""Finds stop strings in outputs, and the token at which each appeared."""

from bisect import bisect_left
from collections.abc import Sequence

from batchgen.pipeline.model.tokenizer import Tokenizer

_CONTEXT_TOKENS = 8  # a piece that starts inside a character, or at a space, decodes differently at first


def tail_start(checked: int, stops: Sequence[str]) -> int:
    """From which token to decode, if the first `checked` held no stop. A token has at least one byte."""
    return max(0, checked - max(len(stop.encode()) for stop in stops) - _CONTEXT_TOKENS)


def holds_stop(text: str, stops: Sequence[str]) -> bool:
    return any(stop in text for stop in stops)


def cut_at_stop(tokenizer: Tokenizer, tokens: list[int], stops: Sequence[str]) -> tuple[int, str] | None:
    """How many tokens it took to complete a stop string, and the text before it.

    Neither depends on how far the engine ran past it.
    """

    def text_of(count: int) -> str:
        return tokenizer.decode([tokens[:count]])[0]

    count = bisect_left(range(len(tokens) + 1), True, key=lambda count: holds_stop(text_of(count), stops))
    if count > len(tokens):
        return None
    text = text_of(count)
    return count, text[: min(text.index(stop) for stop in stops if stop in text)]
