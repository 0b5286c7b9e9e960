"""The output file of an OpenAI Batch: a line for each request, in input order."""

import hashlib
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import groupby
from operator import itemgetter
from typing import Any

from batchgen.pipeline.cells import as_object, from_json, is_unset
from batchgen.pipeline.errors import UsageError
from batchgen.pipeline.locations import locate
from batchgen.pipeline.output.export import Committed, Exported, Match
from batchgen.pipeline.output.export_file import write_lines
from batchgen.pipeline.output.openai_bodies import Answered, Result, error_body, response_body
from batchgen.pipeline.rows.prompt_cells import PROMPT_COLUMNS
from batchgen.pipeline.settings.batch_lines import EMBEDDINGS, LINE_COLUMNS, BatchLine, read_line

_COLUMNS = (*LINE_COLUMNS, *PROMPT_COLUMNS, "settings", "n")
_OTHER_RUNS = "--format openai is for a run over OpenAI Batch lines; leave it out to export any other."
_PYTHON_ROWS = 128  # results become Python objects so many at a time, as each may hold thousands of numbers
_place = itemgetter("source", "row")


def export_openai(output: str, file: str, moved_inputs: Sequence[str] = ()) -> Exported:
    target = locate(file)
    if not target.name.endswith(".jsonl"):
        raise UsageError(f"{target.name} must end in .jsonl, as the output of an OpenAI Batch is JSONL.")
    committed = Committed(output, target, moved_inputs)
    made_prompts = any(map(committed.manifest.settings.get, ("template", "prompt-column")))
    if made_prompts or "embedding" not in (field.name for field in committed.generated):  # as every run of lines has
        raise UsageError(f"{committed.name} holds no answers to OpenAI Batch lines. {_OTHER_RUNS}")
    lines = _Lines(committed)
    with committed.matches(_COLUMNS) as matches:
        write_lines(target, lines.of(matches))
    return Exported(target.name, lines.count, max(0, committed.input_rows - lines.count))


class _Lines:
    def __init__(self, committed: Committed) -> None:
        manifest = committed.manifest
        self._settings = manifest.settings
        self._created = int(datetime.fromisoformat(manifest.facts["date"]).timestamp())
        self._job = f"{manifest.facts['date']} {manifest.settings}"
        self.count = 0

    def of(self, matches: Iterator[Match]) -> Iterator[dict[str, Any]]:
        for (source, row), group in groupby(_with_records(matches), lambda pair: _place(pair[0])):
            results, (record, *_) = zip(*group, strict=True)
            name = hashlib.blake2b(f"{self._job} {row} {source}".encode(), digest_size=12).hexdigest()
            error = next((result["error"] for result in results if result["finish_reason"] == "error"), None)
            if body := error_body(error) if error else self._body(name, record, results):
                self.count += 1
                response = {"status_code": 400 if error else 200, "request_id": f"req_{name}", "body": body}
                yield {"id": f"batch_req_{name}", "custom_id": record["custom_id"], "response": response, "error": None}

    def _body(self, name: str, record: dict[str, Any], results: Sequence[Result]) -> dict[str, Any] | None:
        """None while some of the request's results are not committed."""
        if not all(is_unset(record[column]) for column in PROMPT_COLUMNS):
            source, row = _place(results[0])
            raise UsageError(f"Row {row} of {source} is not an OpenAI Batch line. {_OTHER_RUNS}")
        line = read_line(*(record[column] for column in LINE_COLUMNS))
        n = 1 if line.url == EMBEDDINGS else self._samples(line, record)
        if len(results) < n * len(line.prompts):
            return None
        body = from_json(record["body"])
        as_base64 = body.get("encoding_format") == "base64"
        return response_body(Answered(line.url, name, self._model(body), self._created, n, as_base64), results)

    def _model(self, body: dict[str, Any]) -> str:
        """A folder is recorded by its contents and has no name, so the request's own serves."""
        return next(name for name in (self._settings["model"], body.get("model"), "local") if isinstance(name, str))

    def _samples(self, line: BatchLine, record: dict[str, Any]) -> int:
        """The `n` that the run used."""
        from_column = record["n"] if "n" in self._settings["settings-from"] else None
        given = line.settings.get("n"), (as_object(record["settings"]) or {}).get("n"), from_column
        return next((int(n) for n in given if n and not is_unset(n)), self._settings["n"])


def _with_records(matches: Iterator[Match]) -> Iterator[tuple[Result, dict[str, Any]]]:
    converted = None
    for block, indices, results in matches:
        if block is not converted:
            cells = zip(*map(block.objects, _COLUMNS), strict=True)
            converted, records = block, [dict(zip(_COLUMNS, row, strict=True)) for row in cells]
        for start in range(0, len(results), _PYTHON_ROWS):
            for result, index in zip(results.slice(start, _PYTHON_ROWS).to_pylist(), indices[start:], strict=False):
                yield result, records[index]
