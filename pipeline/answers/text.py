"""Generated tokens as text: the thoughts apart, and the answer up to its stop."""

from collections.abc import Sequence

from batchgen.engine.request import Finish, Logprobs
from batchgen.pipeline.answers.completion import Completion, Report, failure
from batchgen.pipeline.answers.stops import cut_at_stop, holds_stop, tail_start
from batchgen.pipeline.answers.thinking import NO_THOUGHTS, Split, Thinking, Thoughts
from batchgen.pipeline.answers.tool_calls import find_tool_calls
from batchgen.pipeline.model.files import Model
from batchgen.pipeline.model.tokenizer import Tokenizer

_REASONS: dict[int, str] = {Finish.STOP: "stop", Finish.LENGTH: "length"}
_ENDED_THINKING = "the model ended inside its thinking and gave no answer; try another seed, or --thinking off"
_CUT_BY_STOP = "`stop` or `stop_token_ids` ended the output before its schema or regex did; drop them"


class Decoder:
    def __init__(self, model: Model) -> None:
        self._model, self._tokenizer = model, model.tokenizer
        self._thoughts = Thoughts.of(model.tokenizer)

    def with_stop(self, running: Sequence[Report], checked: Sequence[int]) -> list[Report]:
        """Those whose answers hold a stop string by now. Their first `checked` tokens held none."""
        tokenizer = self._tokenizer
        if not tokenizer:
            return []
        tails = [
            report.tokens[max(self._split(report).answer, tail_start(count, report.row.settings.stop)) :].tolist()
            for report, count in zip(running, checked, strict=True)
        ]
        # A tail decodes a little differently from the whole, so what it shows is confirmed.
        pairs = zip(running, tokenizer.decode(tails), strict=True)
        suspects = [report for report, text in pairs if self._stops(report, text)]
        answers = [report.tokens[self._split(report).answer :].tolist() for report in suspects]
        pairs = zip(suspects, tokenizer.decode(answers), strict=True)
        return [report for report, text in pairs if self._stops(report, text)]

    def complete(self, ended: Sequence[Report]) -> list[Completion]:
        tokenizer = self._tokenizer
        if not tokenizer:
            return [_completion(report, None) for report in ended]
        splits = list(map(self._split, ended))
        spoken = [self._spoken(report, split.answer) for report, split in zip(ended, splits, strict=True)]
        texts = tokenizer.decode(spoken)
        return [self._complete(tokenizer, *each) for each in zip(ended, splits, spoken, texts, strict=True)]

    def _complete(self, tokenizer: Tokenizer, report: Report, split: Split, spoken: list[int], text: str) -> Completion:
        row, settings = report.row, report.row.settings
        # A stop string also saves a sample that failed after it, in tokens that nobody asked for.
        if self._stops(report, text) and (cut := cut_at_stop(tokenizer, spoken, settings.stop)):
            report, text = _first_tokens(report, split.answer + cut[0]), cut[1]
        elif row.has_tools:
            text = tokenizer.decode_for_tools(spoken)
        completion = _completion(report, text)
        if report.finish == Finish.STOP and (settings.has_grammar or settings.choices):
            if not split.is_closed:
                return failure(row, report.sample, _ENDED_THINKING)
            if settings.has_grammar and report.tokens[-1] not in self._model.end_tokens:
                return failure(row, report.sample, _CUT_BY_STOP)
        elif row.has_tools and not settings.has_grammar and not completion.error:
            rest, calls = find_tool_calls(text)
            completion = completion._replace(text=rest, tool_calls=calls) if calls else completion
        if split.thoughts and not completion.error:
            reasoning = tokenizer.decode([self._spoken(report, 0)[split.thoughts]])[0].strip()
            completion = completion._replace(reasoning=reasoning)
        return completion

    def _split(self, report: Report) -> Split:
        if not self._thoughts or report.row.thinking == Thinking.NO:
            return NO_THOUGHTS
        return self._thoughts.split(report.tokens, report.row.thinking, exact=report.row.settings.regex is not None)

    def _stops(self, report: Report, text: str) -> bool:
        return holds_stop(text, report.row.settings.stop)

    def _spoken(self, report: Report, start: int) -> list[int]:
        """The tokens of the text, which an end token is not."""
        tokens, settings = report.tokens[start:].tolist(), report.row.settings
        if report.finish == Finish.STOP and tokens:
            is_end = (settings.has_grammar or not settings.ignore_eos) and tokens[-1] in self._model.end_tokens
            if is_end or tokens[-1] in settings.stop_token_ids:
                tokens.pop()
        return tokens


def _completion(report: Report, text: str | None) -> Completion:
    if report.finish == Finish.ERROR:
        return failure(report.row, report.sample, report.error)
    return Completion(report.row, report.sample, _REASONS[report.finish], report.tokens, text, None, report.logprobs)


def _first_tokens(report: Report, count: int) -> Report:
    logprobs = Logprobs._make(array[:count] for array in report.logprobs) if report.logprobs else None
    return report._replace(finish=Finish.STOP, tokens=report.tokens[:count], logprobs=logprobs)
