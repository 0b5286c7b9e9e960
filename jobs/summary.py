"""What a run did, and the text that ends it."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from batchgen.engine.request import Counters
from batchgen.pipeline.answers.completion import Completion
from batchgen.pipeline.output.parts import Totals
from batchgen.pipeline.rows.row import Row

_EXAMPLES = 3
_ERROR_KINDS = 100


class ErrorKinds:
    """Errors that differ only in their numbers are of one kind."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(self, row: Row, error: str) -> None:
        kind = re.sub(r"\d[\d,]*", "", error)
        if kind in self._first or len(self._first) < _ERROR_KINDS:
            self._counts[kind] += 1
            self._first.setdefault(kind, f"{row.source} row {row.row}: {error}")

    def lines(self, kinds: int) -> list[str]:
        return [f"  {count:,} like {printable(self._first[kind])}" for kind, count in self._counts.most_common(kinds)]


@dataclass
class Summary:
    output: str
    totals: Totals = field(default_factory=Totals)  # of the whole output; the rest is of this run
    rows: int = 0
    results: int = 0
    output_tokens: int = 0  # as `status` counts them; the engine's counter leaves out labels, which it only scores
    counters: Counters = field(default_factory=Counters)
    submitted: tuple[float | None, float | None] = None, None  # when the first and last requests were
    examples: list[Completion] = field(default_factory=list, repr=False)
    errors: ErrorKinds = field(default_factory=ErrorKinds, repr=False)
    stopped: bool = False
    files_left_out: int = 0
    has_batch_lines: bool = False

    def add(self, completions: Sequence[Completion]) -> None:
        self.results += len(completions)
        for completion in completions:
            self.rows += completion.sample == 0
            if completion.error:
                self.errors.add(completion.row, completion.error)
            elif len(self.examples) < _EXAMPLES:
                self.examples.append(completion)

    def lines(self, seconds: float) -> list[str]:
        totals, counters = self.totals, self.counters
        lines = [f"{'this run':<15}{self.results:,} results in {seconds:,.1f} s"]
        if not self.results and not self.stopped:
            lines = [f"{'this run':<15}nothing to do"]
        if counters.prompt_tokens:
            reused = max(0.0, 1 - counters.computed_prompt_tokens / counters.prompt_tokens)
            prompts = f"{counters.prompt_tokens:,}, {reused:.1%} reused"
            if self.stopped:  # prompts that were still waiting would pass for reused
                prompts = f"{counters.computed_prompt_tokens:,} computed"
            lines.append(f"{'prompt tokens':<15}{prompts}")
            lines.append(f"{'output tokens':<15}{self.output_tokens:,}")
        if counters.drafted_tokens:
            accepted = counters.accepted_tokens / counters.drafted_tokens
            lines.append(f"{'drafts':<15}{counters.drafted_tokens:,} tokens, {accepted:.1%} accepted")
        lines.append(
            f"{'in all':<15}{totals.rows:,} rows, {totals.results:,} results, {totals.errors:,} errors, "
            f"{totals.cut_off:,} cut off by length"
        )
        lines += self.errors.lines(3)
        if self.examples:
            lines += ["", *map(_example, self.examples)]
        if totals.results:
            export = f"batchgen export {shlex.quote(self.output)} results.jsonl"
            lines += [
                "",
                f"Read the results with pandas.read_parquet({self.output!r}),",
                f"or write OpenAI's output file: {export} --format openai"
                if self.has_batch_lines
                else f"or join them with the input: {export}",
            ]
        return lines


def printable(text: str) -> str:
    """Text from a file or a model must not steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def _example(completion: Completion) -> str:
    text = repr(completion.tokens[:50].tolist() if completion.text is None else completion.text)
    if completion.embedding is not None:
        text = f"a vector of {len(completion.embedding):,} numbers"
    elif completion.row.settings.task == "score" and completion.logprobs:
        text = f"logprob {completion.logprobs.chosen.sum():.3f} over {len(completion.tokens):,} tokens"
    elif completion.tool_calls:
        text = repr(completion.tool_calls)
    return f"{printable(completion.row.source)} row {completion.row.row}: {text[:100]}{'...' * (len(text) > 100)}"
