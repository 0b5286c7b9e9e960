"""Matches what the engine returns with the rows that asked for it, and turns it into text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.request import Finish, Requests, Results
from batchgen.pipeline.model.files import Model
from batchgen.pipeline.requests import to_requests
from batchgen.pipeline.rows import Row
from batchgen.pipeline.stops import cut_at_stop, holds_stop, tail_start

_REASONS: dict[int, str] = {Finish.STOP: "stop", Finish.LENGTH: "length", Finish.ERROR: "error"}
_NO_TOKENS = np.empty(0, np.int32)


class Completion(NamedTuple):
    row: Row
    sample: int
    finish_reason: str
    tokens: NDArray[np.int32] = _NO_TOKENS
    text: str | None = None
    error: str | None = None


def failures(row: Row) -> Iterator[Completion]:
    """The results of a row that never reaches the engine."""
    return (Completion(row, sample, "error", error=row.error) for sample in row.samples)


@dataclass(slots=True)
class _Open:
    row: Row
    left: int  # samples that the engine has not ended
    checked: dict[int, int] = field(default_factory=dict)  # by sample, the tokens searched for stop strings


class _Report(NamedTuple):
    request: int
    sample: int
    finish: int
    tokens: NDArray[np.int32]
    error: str | None
    entry: _Open


class InFlight:
    """The rows that the engine holds. One thread may `begin` them while another `collect`s."""

    def __init__(self, model: Model, seed: int) -> None:
        self._model, self._seed = model, seed
        self._open: dict[int, _Open] = {}
        self._next_id = 0

    def begin(self, rows: Sequence[Row]) -> Requests:
        requests = to_requests(rows, self._next_id, self._model, self._seed)
        self._open.update({number: _Open(row, len(row.samples)) for number, row in enumerate(rows, self._next_id)})
        self._next_id += len(rows)
        return requests

    def collect(self, batches: Sequence[Results]) -> tuple[list[Completion], list[tuple[int, int]]]:
        """The samples that ended, and the requests and samples that the engine should now stop."""
        # Only a sample's last report matters, since each holds its whole output so far.
        reports = {report[:2]: report for results in batches for report in self._reports(results)}.values()
        ended = [report for report in reports if report.finish != Finish.RUNNING]
        for report in ended:
            report.entry.left -= 1
            if not report.entry.left:
                del self._open[report.request]
        return self._complete(ended), self._to_stop([report for report in reports if report.finish == Finish.RUNNING])

    def _reports(self, results: Results) -> Iterator[_Report]:
        ids = results.ids.tolist()
        tokens = [results.tokens[start:end] for start, end in pairwise(results.offsets.tolist())]
        columns = results.samples.tolist(), results.finishes.tolist(), tokens, results.errors
        return map(_Report, ids, *columns, [self._open[number] for number in ids])

    def _to_stop(self, running: list[_Report]) -> list[tuple[int, int]]:
        tokenizer = self._model.tokenizer if running else None
        if not tokenizer:
            return []
        tails = []
        for _, sample, _, tokens, _, entry in running:
            tails.append(tokens[tail_start(entry.checked.get(sample, 0), entry.row.settings.stop) :].tolist())
            entry.checked[sample] = len(tokens)
        # A tail decodes a little differently from the whole, so what it shows is confirmed.
        suspects = [
            report
            for report, text in zip(running, tokenizer.decode(tails), strict=True)
            if holds_stop(text, report.entry.row.settings.stop)
        ]
        texts = tokenizer.decode([report.tokens.tolist() for report in suspects])
        return [
            (report.request, report.sample)
            for report, text in zip(suspects, texts, strict=True)
            if holds_stop(text, report.entry.row.settings.stop)
        ]

    def _complete(self, ended: list[_Report]) -> list[Completion]:
        tokenizer = self._model.tokenizer if ended else None
        if not tokenizer:
            return [self._completion(report, None) for report in ended]
        spoken = [self._spoken(report) for report in ended]
        completions = []
        for report, tokens, text in zip(ended, spoken, tokenizer.decode(spoken), strict=True):
            row, stops = report.entry.row, report.entry.row.settings.stop
            # A stop string also saves a sample that failed after it, in tokens that nobody asked for.
            if holds_stop(text, stops) and (cut := cut_at_stop(tokenizer, tokens, stops)):
                completions.append(Completion(row, report.sample, "stop", report.tokens[: cut[0]], cut[1]))
            else:
                completions.append(self._completion(report, text))
        return completions

    def _spoken(self, report: _Report) -> list[int]:
        """The tokens of the text, which an end token is not."""
        tokens, settings = report.tokens.tolist(), report.entry.row.settings
        if report.finish == Finish.STOP and tokens:
            is_end = not settings.ignore_eos and tokens[-1] in self._model.end_tokens
            if is_end or tokens[-1] in settings.stop_token_ids:
                tokens.pop()
        return tokens

    def _completion(self, report: _Report, text: str | None) -> Completion:
        if report.finish == Finish.ERROR:
            return Completion(report.entry.row, report.sample, "error", error=report.error)
        return Completion(report.entry.row, report.sample, _REASONS[report.finish], report.tokens, text)
