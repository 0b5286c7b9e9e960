"""The rows that have a guide. They are the one exception to the rule that no Python runs for a row in a step."""

import numpy as np
from llguidance import LLMatcher

from batchgen.engine.constraints.grammars import Grammars
from batchgen.engine.constraints.guide import GrammarGuide, Guide
from batchgen.engine.scheduler.rows import Guided, Sample
from batchgen.engine.scheduler.running import Running
from batchgen.engine.step import NOT_FINITE, Ints, Longs


class Guidance:
    def __init__(self, running: Running, grammars: Grammars) -> None:
        self._running = running
        self._grammars = grammars

    def prepare(self, sample: Sample) -> None:
        """Matchers are large, so a sample gets one only when it first runs."""
        if (grammar := sample.sampling.grammar) and not sample.guide:
            sample.guide = GrammarGuide.start(grammar, self._grammars.start(grammar))

    def count_ahead(self, at: Longs) -> Longs:
        """How many settled tokens each of these rows has, beyond those that the step in flight draws."""
        counts = np.array([len(guide.ahead) for guide in self._guides(at)], np.int64)
        return np.maximum(counts - self._running.rows.pending[at], 0)

    def take_ahead(self, at: Longs, counts: Longs) -> list[int]:
        """The first `counts` of those tokens, end to end."""
        starts = self._running.rows.pending[at]
        spans = zip(self._guides(at), starts.tolist(), (starts + counts).tolist(), strict=True)
        return [token for guide, start, end in spans for token in guide.ahead[start:end]]

    def steer(self, at: Longs, first_draws: Longs, num_draws: Longs, given: Ints, mask_of: Ints) -> Ints:
        """Fill in these rows' draws: each is given, or else it is the row's last and has one of the returned masks."""
        matchers: list[LLMatcher] = []
        masked, opening = [], []
        for guide, first, count in zip(self._guides(at), first_draws.tolist(), num_draws.tolist(), strict=True):
            if ahead := guide.ahead[:count]:
                given[first : first + len(ahead)] = ahead
            if len(ahead) < count and isinstance(guide, GrammarGuide):
                if guide.may_think and (token := guide.grammar.thinking_start) is not None:
                    opening.append((len(matchers), token))
                matchers.append(guide.matcher)
                masked.append(first + len(ahead))
        mask_of[masked] = np.arange(len(masked))
        masks = self._grammars.masks(matchers)
        for index, token in opening:
            masks.view(np.uint32)[index, token // 32] |= 1 << token % 32
        return masks

    def advance(self, at: Longs, gained: Longs, last_tokens: Ints) -> dict[int, str]:
        """Move these rows' guides past the tokens that they gained. Returns the errors, by row."""
        chose: list[GrammarGuide] = []
        choices, ended = [], []
        for row, guide, count, token in zip(
            at.tolist(), self._guides(at), gained.tolist(), last_tokens.tolist(), strict=True
        ):
            was_free = count > len(guide.ahead)
            del guide.ahead[:count]
            if not isinstance(guide, GrammarGuide) or token == NOT_FINITE:
                continue
            opens, guide.may_think = guide.may_think and token == guide.grammar.thinking_start, False
            if opens:
                guide.thinking, self._running.rows.guided[row] = True, Guided.THINKING
            elif token in guide.grammar.end_tokens:  # which is all that a matcher allows once it has failed
                ended.append((row, guide.matcher))
            elif was_free:
                chose.append(guide)
                choices.append((guide.matcher, token))
        self._grammars.consume(choices)
        for guide in chose:
            guide.jump()
        causes = {row: matcher.get_error().partition("\n")[0] for row, matcher in ended if matcher.is_error()}
        return {row: f"the schema or regex could not be followed; simplify it ({why})" for row, why in causes.items()}

    def notice(self, row: int, sample: Sample, token: int) -> None:
        """The grammar takes over when the thinking ends."""
        guide = sample.guide
        if isinstance(guide, GrammarGuide) and guide.thinking and token == guide.grammar.thinking_end:
            guide.thinking, self._running.rows.guided[row] = False, Guided.ACTIVE
            guide.jump()

    def _guides(self, at: Longs) -> list[Guide]:
        samples = self._running.samples
        return [samples[serial].guide for serial in self._running.rows.serial[at].tolist()]  # type: ignore[misc]
