"""The types of the input's columns that are copied to the results. Every part must agree on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from batchgen.pipeline.errors import UsageError
from batchgen.pipeline.input.block import plain_name
from batchgen.pipeline.input.files import InputFile
from batchgen.pipeline.input.survey import Survey, merge_surveys, sample_files, survey_file
from batchgen.pipeline.rows.row import RowOptions
from batchgen.pipeline.settings.batch_lines import may_hold_lines


@dataclass(frozen=True)
class Census:
    surveys: dict[str, Survey]  # by source

    @property
    def rows(self) -> int:
        """That were surveyed."""
        return sum(survey.rows for survey in self.surveys.values())

    @property
    def types(self) -> dict[str, pa.DataType]:
        return merge_surveys(self.surveys.values()).types

    @property
    def is_sample(self) -> bool:
        """Whether only the start of some file was surveyed."""
        return not all(survey.is_whole for survey in self.surveys.values())

    @property
    def jsonl_sources(self) -> set[str]:
        return {source for source, survey in self.surveys.items() if survey.is_jsonl}

    def check(self, options: RowOptions, types: Mapping[str, pa.DataType], has_overflow: bool = False) -> None:
        """Refuses a misspelt column, and values that the results' column, of the given type, would lose."""
        known = set(map(plain_name, types))
        for option, names in (("--keep", options.keep), ("--settings-from", options.settings_from)):
            for name in names:
                if self.rows and plain_name(name) not in known:
                    raise UsageError(f"{option} names the column `{name}`, which the input does not have.")
        refuses_lines = options.takes_lines and not (has_overflow or may_hold_lines(types))
        for source, survey in self.surveys.items():
            if refuses_lines and may_hold_lines(survey.types):
                raise UsageError(f"{source} has OpenAI Batch lines, unlike the job so far. Give them their own output.")
            if has_overflow and survey.is_jsonl:
                continue
            for name, kind in survey.types.items():
                fits = kind == pa.null() or (name in types and survey.fits(name, types[name]))
                if name in options.carried and not fits:
                    before = f"as {types[name]}" if name in types else "not at all"
                    raise UsageError(
                        f"{source} has the column `{name}` as {kind}, and the results so far have it {before}. "
                        "Change the file, or give it an output of its own."
                    )


def take_census(files: Sequence[InputFile], options: RowOptions, sample: bool = False) -> Census:
    """A JSONL column's type can change on the last line. A `sample` is quick, and may miss that."""
    columns = list(dict.fromkeys([*options.carried, *options.settings_from, *["url"] * options.takes_lines]))
    found = sample_files(files, columns) if sample else (survey_file(file, columns) for file in files)
    surveys = {file.source: survey for file, survey in zip(files, found, strict=True)}
    # Only all of the input can tell a rare column from a misspelt one.
    unseen = {*options.keep, *options.settings_from} - merge_surveys(surveys.values()).types.keys()
    for file in files:
        if unseen and not (survey := surveys[file.source]).is_whole:
            types = survey_file(file, sorted(unseen)).types
            surveys[file.source] = replace(survey, types=survey.types | types)
            unseen -= types.keys()
    return Census(surveys)
