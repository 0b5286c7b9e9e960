"""Matches what the engine returns with the rows that asked for it."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from batchgen.engine.request import Finish, Logprobs, Requests, Results
from batchgen.pipeline.answers.choices import draw_label, label_shares
from batchgen.pipeline.answers.completion import Completion, Report, failure
from batchgen.pipeline.answers.text import Decoder
from batchgen.pipeline.answers.thinking import Thinking
from batchgen.pipeline.model.files import Model
from batchgen.pipeline.requests import COLDEST, RequestMaker, scores_labels
from batchgen.pipeline.rows.row import Row


def failures(row: Row) -> Iterator[Completion]:
    """The results of a row that never reaches the engine."""
    return (failure(row, sample, row.error) for sample in row.samples)


class Collected(NamedTuple):
    completions: list[Completion]
    to_stop: list[tuple[int, int]]  # requests and samples
    to_submit: Requests | None  # the labels of rows that have finished thinking


@dataclass(slots=True)
class _Open:
    row: Row
    left: int  # samples that the engine has not ended
    thought: Completion | None  # what came before the labels
    checked: dict[int, int] = field(default_factory=dict)  # by sample, the tokens searched for stop strings
    labels: list[Report] = field(default_factory=list)


class InFlight:
    """The rows that the engine holds. One thread may `begin` them while another `collect`s."""

    def __init__(self, model: Model, seed: int, cache_output: bool = False) -> None:
        """With `cache_output`, a later prompt that continues an output finds it in the prefix cache."""
        self._model, self._requests = model, RequestMaker(model, seed, cache_output)
        self._open: dict[int, _Open] = {}
        self._numbering = threading.Lock()
        self._next_id = 0

    def begin(self, rows: Sequence[Row], thoughts: Sequence[Completion | None] = ()) -> Requests:
        with self._numbering:
            first_id, self._next_id = self._next_id, self._next_id + len(rows)
        requests = self._requests.make(rows, first_id)
        entries = map(_Open, rows, map(len, requests.samples), thoughts or [None] * len(rows))
        self._open.update(dict(enumerate(entries, first_id)))
        return requests

    def collect(self, batches: Sequence[Results]) -> Collected:
        # Only a sample's last report matters, since each holds its whole output so far.
        reports = {report[:2]: report for results in batches for report in self._reports(results)}.values()
        completions: list[Completion] = []
        running, generated = [], []
        for report in reports:
            if report.finish == Finish.RUNNING:
                running.append(report)
                continue
            entry = self._open[report.request]
            entry.left -= 1
            if report.row.settings.task != "generate":
                completions.append(self._measured(report))
            elif scores_labels(report.row):
                entry.labels.append(report)
                completions += [] if entry.left else self._chosen(entry)
            else:
                generated.append(report)
            if not entry.left:
                del self._open[report.request]
        thoughts: list[Completion] = []
        for completion in self._decoder.complete(generated) if generated else []:
            goes_on = completion.row.settings.choices and completion.finish_reason == "stop"
            (thoughts if goes_on else completions).append(completion)
        to_submit = self.begin(list(map(self._after_thinking, thoughts)), thoughts) if thoughts else None
        return Collected(completions, self._to_stop(running) if running else [], to_submit)

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self._model)

    def _reports(self, results: Results) -> Iterator[Report]:
        ids, nothing = results.ids.tolist(), [None] * len(results)
        tokens = [results.tokens[start:end] for start, end in pairwise(results.offsets.tolist())]
        columns = results.samples.tolist(), results.finishes.tolist(), tokens, results.errors
        extras = results.logprobs or nothing, results.embeddings or nothing
        return map(Report, ids, *columns, *extras, [self._open[number].row for number in ids])

    def _to_stop(self, running: list[Report]) -> list[tuple[int, int]]:
        checked = []
        for report in running:
            by_sample = self._open[report.request].checked
            checked.append(by_sample.get(report.sample, 0))
            by_sample[report.sample] = len(report.tokens)
        return [(report.request, report.sample) for report in self._decoder.with_stop(running, checked)]

    def _measured(self, report: Report) -> Completion:
        if report.finish == Finish.ERROR:
            return failure(report.row, report.sample, report.error)
        if report.embedding is None:
            return Completion(report.row, report.sample, "stop", report.tokens, logprobs=report.logprobs)
        return Completion(report.row, report.sample, "stop", embedding=report.embedding)

    def _after_thinking(self, thought: Completion) -> Row:
        assert self._model.tokenizer
        (gap,) = self._model.tokenizer.encode_continuations(["\n\n"])  # as chat templates write it
        tokens = thought.row.tokens + thought.tokens.tobytes() + gap
        return thought.row._replace(tokens=tokens, samples=[thought.sample], thinking=Thinking.NO)

    def _chosen(self, entry: _Open) -> list[Completion]:
        labels, thought = sorted(entry.labels, key=lambda report: report.sample), entry.thought
        row, settings = thought.row if thought else entry.row, entry.row.settings
        if error := next((label.error for label in labels if label.error), None):
            return [failure(row, sample, error) for sample in entry.row.samples]
        logprobs = np.array([sum(label.logprobs.chosen.tolist()) for label in labels if label.logprobs])
        shares = label_shares(row.scored, logprobs)
        completions = []
        for sample in entry.row.samples:
            number = int(shares.argmax())
            if settings.choice_temperature >= COLDEST:
                number = draw_label(shares, settings.choice_temperature, self._requests.seed(row), sample)
            tokens, records = labels[number].tokens, None if settings.logprobs is None else labels[number].logprobs
            if thought:
                tokens = np.concatenate([thought.tokens, tokens])
                if thought.logprobs and records:
                    records = Logprobs._make(map(np.concatenate, zip(thought.logprobs, records, strict=True)))
            text, reasoning = (settings.choices or ())[number], thought.reasoning if thought else None
            completions.append(Completion(row, sample, "stop", tokens, text, None, records, reasoning, None, shares))
        return completions
