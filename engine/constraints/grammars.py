"""llguidance's matchers for one model's vocabulary."""

from collections.abc import Callable
from functools import cached_property, lru_cache

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par

from batchgen.engine.request import EngineError, Grammar
from batchgen.engine.step import Ints


class Grammars:
    def __init__(self, read_tokenizer: Callable[[], str], vocab_size: int) -> None:
        """`read_tokenizer` gives the text of tokenizer.json. It is called when the first grammar comes."""
        self._read_tokenizer = read_tokenizer
        self._vocab_size = vocab_size
        self._tokenizer = lru_cache(4)(self._load_tokenizer)
        self._compiled = lru_cache(64)(self._compile)

    @cached_property
    def executor(self) -> LLExecutor:
        return LLExecutor()

    def start(self, grammar: Grammar) -> LLMatcher:
        """A grammar that does not compile gives a matcher in its error state."""
        return self._compiled(grammar.source, grammar.end_tokens).deep_copy()

    def masks(self, matchers: list[LLMatcher]) -> Ints:
        """[matchers, words] a bit for each token that may come next."""
        masks = np.empty((len(matchers), -(-self._vocab_size // 32)), np.int32)
        if matchers:
            fill_next_token_bitmask_par(self.executor, list(zip(matchers, range(len(masks)), strict=True)), masks)
        return masks

    def _load_tokenizer(self, end_tokens: tuple[int, ...]) -> LLTokenizer:
        try:
            return LLTokenizer(self._read_tokenizer(), self._vocab_size, list(end_tokens))
        except ValueError as error:
            raise EngineError(f"this model's tokenizer cannot be used with a schema or a regex: {error}") from error

    def _compile(self, source: str, end_tokens: tuple[int, ...]) -> LLMatcher:
        return LLMatcher(self._tokenizer(end_tokens), source, log_level=0)
