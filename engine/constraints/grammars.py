"""llguidance's matchers for one model's vocabulary."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache, partial
from itertools import count

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par

from batchgen.engine.request import EngineError, Grammar
from batchgen.engine.step import Ints

MOST_COPIES = 64  # of one compiled matcher, for a grammar of ordinary size
# Sets of tokens that llguidance can allow at one stroke. Its own are too coarse for the end of a string's maxLength.
IN_STRING = r'[^"\\\x00-\x1F\x7F]'
SLICES = [r"[ \n\r\t]+", *(f"{IN_STRING}{{1,{most}}}" for most in (3, 5, 7, 10, 14, 30)), f"{IN_STRING}+"]


class Grammars:
    def __init__(self, read_tokenizer: Callable[[], str], vocab_size: int) -> None:
        """`read_tokenizer` gives the text of tokenizer.json. It is called when the first grammar comes."""
        self._read_tokenizer = read_tokenizer
        self._vocab_size = vocab_size
        self._tokenizer = lru_cache(4)(self._load_tokenizer)
        self._supply = lru_cache(64)(self._matchers)
        self._compiler = ThreadPoolExecutor(1)
        self._masks = np.empty((0, -(-vocab_size // 32)), np.int32)

    def start(self, grammar: Grammar) -> LLMatcher:
        """A grammar that does not compile gives a matcher in its error state."""
        return next(self._supply(grammar.source, grammar.end_tokens))

    def masks(self, matchers: list[LLMatcher]) -> Ints:
        """[matchers, words] a bit for each token that may come next. The next call overwrites them."""
        if len(matchers) > len(self._masks):
            self._masks = np.empty((2 * len(matchers), self._masks.shape[1]), np.int32)
        masks = self._masks[: len(matchers)]
        if matchers:
            fill_next_token_bitmask_par(self._executor, list(zip(matchers, count())), masks)
        return masks

    def consume(self, matchers: list[LLMatcher], tokens: list[int]) -> None:
        if matchers:
            self._executor.consume_token_par(list(zip(matchers, tokens, strict=True)))

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor()

    def _load_tokenizer(self, end_tokens: tuple[int, ...]) -> LLTokenizer:
        try:
            return LLTokenizer(self._read_tokenizer(), self._vocab_size, list(end_tokens), SLICES)
        except ValueError as error:
            raise EngineError(f"this model's tokenizer cannot be used with a schema or a regex: {error}") from error

    def _matchers(self, source: str, end_tokens: tuple[int, ...]) -> Iterator[LLMatcher]:
        """Copies of a matcher share its lexer behind one lock, so threads can fill their masks only in turn.

        Each run of neighbouring rows therefore gets a compile of its own. The runs start short, for small jobs.
        """
        compile_one = partial(LLMatcher, self._tokenizer(end_tokens), source, log_level=0)
        compiled = compile_one()
        for run in count():
            # A grammar that has filled a run will likely fill more, so the next compile goes on meanwhile.
            upcoming = self._compiler.submit(compile_one).result if run else compile_one
            for _ in range(min(4 + 2 * run, MOST_COPIES) * (1 + len(source) // 8000)):
                yield compiled.deep_copy()
            compiled = upcoming()
