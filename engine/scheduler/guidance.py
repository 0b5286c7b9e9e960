"""The rows that have a guide. Python runs for those with tokens ahead; the others' matchers are called in bulk."""

import numpy as np

from batchgen.engine.constraints.grammars import Grammars
from batchgen.engine.constraints.guide import GrammarGuide, Guide
from batchgen.engine.request import Grammar
from batchgen.engine.scheduler.rows import Guided, Sample
from batchgen.engine.scheduler.running import Running
from batchgen.engine.step import FREE, Ints, Longs

GLANCE = 64  # words of a mask: with two tokens allowed among these, the grammar forces none


class Guidance:
    def __init__(self, running: Running, grammars: Grammars) -> None:
        self._running = running
        self._grammars = grammars
        self._num_courses = 0  # a row starts on a negative one of its own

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
        rows = self._running.rows
        ahead = rows.guided[at] == Guided.AHEAD
        spans = zip(self._guides(at[ahead]), first_draws[ahead].tolist(), num_draws[ahead].tolist(), strict=True)
        for guide, first, count in spans:
            given[first : first + min(count, len(guide.ahead))] = guide.ahead[:count]
        last_draws = first_draws + num_draws - 1
        masked = (rows.guided[at] >= Guided.MASKED) & (given[last_draws] == FREE)
        at, draws = at[masked], last_draws[masked]
        is_first = rows.length[at] == rows.prompt_length[at]
        kinds: dict[Grammar | None, int] = {}
        grammars = (self._running.sample_at(row).sampling.grammar for row in at[is_first].tolist())
        self._set_courses(at[is_first], np.array([kinds.setdefault(g, len(kinds)) for g in grammars], np.int64))
        masks, mask_of[draws] = self._masks(at)
        is_narrow = np.bitwise_count(masks[:, :GLANCE].view(np.uint32)).sum(1) < 2
        notable = np.flatnonzero(is_first | is_narrow[mask_of[draws]])
        for index, guide in zip(notable.tolist(), self._guides(at[notable]), strict=True):
            assert isinstance(guide, GrammarGuide)
            if guide.may_think and (token := guide.grammar.thinking_start) is not None:
                masks.view(np.uint32)[mask_of[draws[index]], token // 32] |= 1 << token % 32
            elif (token := guide.jump()) is not None:
                given[draws[index]], rows.guided[at[index]] = token, Guided.AHEAD
        return masks

    def advance(self, at: Longs, gained: Longs, last_tokens: Ints) -> None:
        """Move these rows' guides past the tokens that they gained."""
        rows = self._running.rows
        _, course = np.unique(rows.course[at], return_inverse=True)
        self._set_courses(at, (course << 16 | gained) << 32 | last_tokens.view(np.uint32))
        chose = rows.guided[at] == Guided.MASKED
        ahead = np.flatnonzero(rows.guided[at] == Guided.AHEAD)
        for index, row, count, token in zip(
            *(x.tolist() for x in (ahead, at[ahead], gained[ahead], last_tokens[ahead])), strict=True
        ):
            sample = self._running.sample_at(row)
            guide = sample.guide
            assert guide
            chose[index] = count > len(guide.ahead)
            del guide.ahead[:count]
            if isinstance(guide, GrammarGuide):
                if guide.may_think and token == guide.grammar.thinking_start:
                    guide.thinking, chose[index] = True, False
                guide.may_think = False
                rows.guided[row] = sample.guided
        chose &= last_tokens >= 0
        self._grammars.consume(self._running.matchers[rows.row[at[chose]]].tolist(), last_tokens[chose].tolist())

    def notice(self, row: int, sample: Sample, token: int) -> str | None:
        """For a token that may end the thinking or the row. Returns the row's error, if it has one."""
        if not isinstance(guide := sample.guide, GrammarGuide):
            return None
        if guide.thinking and token == guide.grammar.thinking_end:
            guide.thinking, self._running.rows.guided[row] = False, Guided.MASKED
        if token in guide.grammar.end_tokens and guide.matcher.is_error():  # a failed matcher allows only these
            cause = guide.matcher.get_error().partition("\n")[0]
            return f"the schema or regex could not be followed; simplify it ({cause})"
        return None

    def _masks(self, at: Longs) -> tuple[Ints, Longs]:
        """One for each course among these rows, and which is each row's."""
        rows, matchers = self._running.rows, self._running.matchers
        _, firsts, which, counts = np.unique(rows.course[at], True, True, True)
        leaders = matchers[rows.row[at[firsts]]].tolist()
        masks = self._grammars.masks(leaders)
        # A matcher that fails allows only the end. Those that follow it must not take that for a complete answer.
        for failed in (leader for leader in np.flatnonzero(counts > 1).tolist() if leaders[leader].is_error()):
            for row, guide in zip(rows.row[at[which == failed]], self._guides(at[which == failed]), strict=True):
                assert isinstance(guide, GrammarGuide)
                guide.matcher = matchers[row] = leaders[failed].deep_copy()
        return masks, which

    def _set_courses(self, at: Longs, keys: Longs) -> None:
        """New ones, the same for rows with the same key."""
        self._running.rows.course[at] = self._num_courses + np.unique(keys, return_inverse=True)[1]
        self._num_courses += len(at)

    def _guides(self, at: Longs) -> list[Guide]:
        return [sample.guide for sample in self._running.samples_at(at)]  # type: ignore[misc]
