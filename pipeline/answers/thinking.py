"""Where a thinking model's thoughts begin and end."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchgen.pipeline.model.tokenizer import Tokenizer

_GAP_TOKENS = 4  # of white space, that may stand between the thoughts and the answer


class Thinking(IntEnum):
    """What a prompt leaves the model to do."""

    NO = 0
    MAYBE = 1  # it thinks if its first token says so
    OPEN = 2


class Split(NamedTuple):
    thoughts: slice | None  # of an output's tokens
    answer: int  # where it starts
    is_closed: bool = True


NO_THOUGHTS = Split(None, 0)


class Thoughts:
    def __init__(self, tokenizer: Tokenizer, start: int, end: int) -> None:
        self._tokenizer, self.start, self.end = tokenizer, start, end

    @classmethod
    def of(cls, tokenizer: Tokenizer | None) -> "Thoughts | None":
        if not tokenizer:
            return None
        start, end = tokenizer.control_id("<think>"), tokenizer.control_id("</think>")
        return None if start is None or end is None else cls(tokenizer, start, end)

    def after(self, prompt: bytes) -> Thinking:
        tokens = np.frombuffer(prompt, np.int32)
        marks = np.flatnonzero((tokens == self.start) | (tokens == self.end))
        if not len(marks):
            return Thinking.MAYBE
        if tokens[marks[-1]] == self.start:
            return Thinking.OPEN
        # Further back, the mark is of an earlier turn, or of an instruction that shows the format.
        return Thinking.NO if self._past_gap(tokens, marks[-1] + 1) == len(tokens) else Thinking.MAYBE

    def split(self, output: NDArray[np.int32], thinking: Thinking, exact: bool) -> Split:
        """Unless `exact`, white space after the thoughts belongs to neither part."""
        opens = bool(len(output)) and output[0] == self.start
        if thinking == Thinking.NO or (thinking == Thinking.MAYBE and not opens):
            return NO_THOUGHTS
        ends = np.flatnonzero(output == self.end)
        if not len(ends):
            return Split(slice(int(opens), len(output)), len(output), is_closed=False)
        end = int(ends[0])
        return Split(slice(int(opens), end), end + 1 if exact else self._past_gap(output, end + 1))

    def _past_gap(self, tokens: NDArray[np.int32], start: int) -> int:
        texts = self._tokenizer.decode(tokens[start : start + _GAP_TOKENS, None].tolist(), skip_special_tokens=False)
        return start + next((index for index, text in enumerate(texts) if text.strip()), len(texts))
