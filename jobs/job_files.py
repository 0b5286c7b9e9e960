"""The files that a run reads, and where it writes."""

from collections.abc import Sequence
from dataclasses import replace

from batchgen.jobs.plan import Plan
from batchgen.jobs.progress import Console
from batchgen.pipeline.input.files import InputFile, find_inputs, real_name, stem
from batchgen.pipeline.input.identity import as_of_now, identify
from batchgen.pipeline.input.unfinished import find_unfinished
from batchgen.pipeline.locations import locate
from batchgen.pipeline.output.manifest import InputRecord


def output_url(plan: Plan) -> str:
    return plan.options.output or f"{stem(plan.options.inputs[0])}.out"


def job_files(plan: Plan, console: Console) -> tuple[list[InputFile], int]:
    """The files to work on, and how many more are left for a later run."""
    inputs = find_inputs(plan.options.inputs, output_url(plan))
    if inputs.ignored:
        more = f" and {len(inputs.ignored) - 3:,} more" if len(inputs.ignored) > 3 else ""
        console.say(f"Passing over {', '.join(inputs.ignored[:3])}{more}: hidden, or not named as Parquet or JSONL.")
    unfinished = find_unfinished(inputs.files)
    for source, reason in unfinished.items():
        console.warn(f"Leaving {source} for a later run, as it may not be complete: {reason}.")
    return [file for file in inputs.files if file.source not in unfinished], len(unfinished)


def identify_files(
    files: Sequence[InputFile], recorded: dict[str, InputRecord]
) -> tuple[list[InputFile], list[InputRecord]]:
    """A file keeps the name it first had, also if it is now reached through a link or through another folder."""
    present = {file.source for file in files}
    absent = [record for record in recorded.values() if record.source not in present]
    if absent and present - recorded.keys():
        old_names = {r.location if "://" in r.location else real_name(locate(r.location)): r.source for r in absent}
        files = [replace(file, source=old_names.get(real_name(file.location), file.source)) for file in files]
    identities = identify(files, {source: record.identity for source, record in recorded.items()})
    pairs = zip(files, identities, strict=True)
    return list(files), [InputRecord(f.source, f.location.name, as_of_now(identity, f)) for f, identity in pairs]
