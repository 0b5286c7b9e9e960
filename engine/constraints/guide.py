"""What is settled about one sample's next tokens. It belongs to the sample, so it outlives a preemption."""

from dataclasses import dataclass

from llguidance import LLMatcher

from batchgen.engine.request import Grammar


@dataclass(slots=True)
class Guide:
    """Tokens that the caller gave."""

    ahead: list[int]  # the next tokens, which a step takes as drafts that are always accepted


@dataclass(slots=True)
class GrammarGuide(Guide):
    """Its matcher has consumed the answer so far, and `ahead`."""

    grammar: Grammar
    matcher: LLMatcher
    thinking: bool
    may_think: bool  # the next token, the first, may open the thinking

    @classmethod
    def start(cls, grammar: Grammar, matcher: LLMatcher) -> "GrammarGuide":
        return cls([], grammar, matcher, grammar.thinking, grammar.thinking_start is not None and not grammar.thinking)

    def jump(self) -> int | None:
        """Take the tokens that the grammar leaves no choice about, and return the first."""
        if forced := self.matcher.compute_ff_tokens():
            self.matcher.consume_tokens(forced)
        if self.matcher.is_stopped():
            forced.append(self.grammar.end_tokens[0])
        self.ahead += forced
        return forced[0] if forced else None
