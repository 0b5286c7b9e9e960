"""Reads a run back as token ids: its prompts, made again from its input, each followed by its output."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from batchgen.jobs.options import Options
from batchgen.jobs.plan import Plan, make_plan
from batchgen.pipeline.errors import BatchgenError, UsageError
from batchgen.pipeline.input.reading import read_blocks
from batchgen.pipeline.locations import locate
from batchgen.pipeline.output.export import check_target, find_run_inputs
from batchgen.pipeline.output.manifest import read_existing_manifest
from batchgen.pipeline.output.parts import Totals, list_parts, read_footer, read_part, read_schema
from batchgen.pipeline.output.schema import KEY
from batchgen.pipeline.output.store import open_store
from batchgen.pipeline.rows.maker import RowMaker
from batchgen.pipeline.rows.own_settings import SettingsReader
from batchgen.pipeline.rows.row import Row
from batchgen.pipeline.rows.selection import select

Tokens = NDArray[np.int32]

MAX_PARTS = 64  # enough for a fair sample of a run that has more
# The options that decide each sample's prompt. `max_tokens` does where the prompt is truncated.
PROMPT_OPTIONS = (
    "prompt_column", "settings_from", "template", "system", "raw", "thinking", "on_too_long", "max_tokens", "n",
)  # fmt: skip
# Error rows have no output tokens, nor have the embeddings of a Batch file. Choices are scored, not generated.
_IS_GENERATED = (pc.field("output_tokens") > 0) & pc.field("choice_probs").is_null()


class _Result(NamedTuple):
    sample: int
    prompt_length: int
    tokens: Tokens


class PastRun:
    def __init__(
        self, output: str, model: str | None, moved_inputs: Sequence[str], trust_remote_code: bool = False
    ) -> None:
        """Refuses a run that cannot be read back, before anything large is loaded."""
        self._output, self._store = locate(output), open_store(output)
        self._manifest = read_existing_manifest(self._store)
        parts = list_parts(self._store)
        self._parts = [parts[index] for index in np.random.default_rng(0).permutation(len(parts))[:MAX_PARTS]]
        self._totals = sum((read_footer(self._store, name).totals for name in self._parts), Totals())
        settings = self._manifest.settings
        if settings.get("command") or settings.get("random-weights"):
            raise UsageError(f"{self._store.name} holds no text that a model's own weights generated.")
        if option := next(filter(settings.get, ("json-schema", "regex", "choices")), None):
            raise UsageError(f"{self._store.name} was run with --{option}. Such rows take no drafts, so need no head.")
        if self._totals.results == self._totals.errors:
            raise BatchgenError(f"{self._store.name} has no results to learn from yet.")
        self.plan = self._plan(model, trust_remote_code)
        self._files = find_run_inputs(list(self._manifest.inputs.values()), moved_inputs, output)

    def check_target(self, target: str) -> None:
        check_target(locate(target), self._output, self._files)

    def texts(self, max_tokens: int, padding: int = 0) -> Iterator[tuple[Tokens, int]]:
        """Each result's prompt and output as one, and the prompt's length. Of a larger run, a random share.

        Each counts as `padding` more tokens than it has.
        """
        wanted = self._sample(max_tokens, padding)
        maker = RowMaker(self.plan.model, self.plan.rows, datetime.fromisoformat(self._manifest.facts["date"]))
        reader = SettingsReader(self.plan.model, self.plan.rows)
        for file in (file for file in self._files if file.source in wanted):
            results = wanted[file.source]
            last_row = max(results)
            for block in read_blocks([file], self.plan.rows.columns):
                if block.first_row > last_row:
                    break
                if not (indices := [index for index in range(block.size) if block.first_row + index in results]):
                    continue
                selection = select(block, reader)  # every sample of every record, as nothing is said to be done
                selection = replace(selection, indices=indices, samples=[selection.samples[index] for index in indices])
                for row in maker.make(selection):
                    yield from (_joined(row, result) for result in results[row.row] if result.sample in row.samples)

    def _plan(self, model: str | None, trust_remote_code: bool) -> Plan:
        settings = self._manifest.settings
        is_folder = isinstance(settings["model"], dict)
        if is_folder and not model:
            raise UsageError(f"The model of {self._store.name} was a folder. Say where it is with --model.")
        recorded = {name: settings.get(name.replace("_", "-")) for name in PROMPT_OPTIONS}
        given: dict[str, Any] = {name: value for name, value in recorded.items() if value is not None}
        lengths = (settings.get(f"max-context (the {use} length)") for use in ("truncation", "RoPE"))
        given |= {"max_context": next(filter(None, lengths), None), "trust_remote_code": trust_remote_code}
        name = model or settings["model"]
        plan = make_plan(Options((), model=name, revision=settings.get("revision"), **given))
        if plan.model.identity["model"] != settings["model"]:
            raise UsageError(f"{name} is not the model that made {self._store.name}, or it has changed since.")
        return plan

    def _sample(self, max_tokens: int, padding: int) -> dict[str, dict[int, list[_Result]]]:
        """By source and row."""
        totals, generator = self._totals, np.random.default_rng(0)
        # The totals count a prompt once, and here each of its samples has a copy.
        mean_prompt = totals.prompt_tokens / max(totals.rows, 1)
        share = max_tokens / (totals.output_tokens + (mean_prompt + padding) * totals.results)
        has_ids = "output_token_ids" in read_schema(self._store, self._parts[0]).names
        text_columns = ["output_token_ids"] if has_ids else ["output", "reasoning", "tool_calls"]
        columns = [*KEY.names, "finish_reason", "prompt_tokens", "output_tokens", "choice_probs", *text_columns]
        wanted: dict[str, dict[int, list[_Result]]] = defaultdict(lambda: defaultdict(list))
        room, left_out = max_tokens, 0
        for name in self._parts:
            table = read_part(self._store, name, columns)[1]
            table = table.filter(generator.random(len(table)) < share).filter(_IS_GENERATED)
            if not has_ids:  # the marks around thoughts and calls are in no column
                plain = table.filter(pc.field("reasoning").is_null() & pc.field("tool_calls").is_null())
                table, left_out = plain, left_out + len(table) - len(plain)
            keys = (table[column].to_pylist() for column in (*KEY.names, "prompt_tokens"))
            for source, row, sample, prompt_length, tokens in zip(*keys, self._outputs(table), strict=True):
                size = prompt_length + len(tokens) + padding
                # A tokenizer may know tokens that its model lacks.
                if size <= room and tokens.max(initial=0) < self.plan.model.vocab_size:
                    room -= size
                    wanted[source][row].append(_Result(sample, prompt_length, tokens))
        if left_out > sum(map(len, wanted.values())):
            raise UsageError(
                "Results with reasoning or tool calls need their ids. Run with --token-ids into a new folder."
            )
        return wanted

    def _outputs(self, table: pa.Table) -> list[Tokens]:
        if "output_token_ids" in table.column_names:
            return list(table["output_token_ids"].to_numpy())
        tokenizer = self.plan.model.tokenizer
        assert tokenizer, "a model without one has token ids in its results"
        outputs = [np.frombuffer(ids, np.int32) for ids in tokenizer.encode(table["output"].to_pylist())]
        # An end token is counted, but is not in the text.
        end = np.array([] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id], np.int32)
        return [
            np.concatenate([tokens, end]) if reason == "stop" and count == len(tokens) + 1 else tokens
            for tokens, reason, count in zip(
                outputs, table["finish_reason"].to_pylist(), table["output_tokens"].to_pylist(), strict=True
            )
        ]


def _joined(row: Row, result: _Result) -> tuple[Tokens, int]:
    if result.prompt_length != row.prompt_tokens:
        raise BatchgenError(
            f"The prompt of row {row.row} of {row.source} had {result.prompt_length:,} tokens in the run "
            f"and has {row.prompt_tokens:,} now. Train with the versions that made the run."
        )
    return np.concatenate([np.frombuffer(row.tokens, np.int32), result.tokens]), result.prompt_length
