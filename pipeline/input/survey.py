"""A quick pass over a file for its row count and column types, which one block cannot tell."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from batchgen.pipeline.input.block import among, plain_name
from batchgen.pipeline.input.files import InputFile, reading
from batchgen.pipeline.input.jsonl import Chunk, count_records, parse_chunk, read_chunks
from batchgen.pipeline.input.parquet import has_long_integers, is_parquet, open_parquet, pandas_index
from batchgen.pipeline.input.reading import BLOCK_BYTES, map_ahead
from batchgen.pipeline.input.stream import check_unchanged, open_file
from batchgen.pipeline.input.types import (
    JSON_TEXT,
    Path,
    arrow_type,
    can_hold,
    column_type,
    long_integers,
    merge_types,
    paths_of,
)

SAMPLE_BYTES = 16 << 20
_LEAST_SAMPLE_BYTES = 64 << 10  # of each file


@dataclass(frozen=True)
class Survey:
    rows: int
    types: dict[str, pa.DataType]  # for `types.to_array`, by column, in the order first seen
    long_integers: frozenset[Path] = frozenset()  # that floats would round; each path starts with a column's plain name
    is_jsonl: bool = False
    is_whole: bool = True  # or else it is of the file's start

    def fits(self, name: str, kind: pa.DataType) -> bool:
        """Whether a column of that type would keep the values of this one."""
        return can_hold(kind, self.types[name]) and not _rounds(kind, name, self.long_integers)


def survey_file(file: InputFile, columns: Sequence[str] | None = None, stored_bytes: float = math.inf) -> Survey:
    """Of the named `columns`, as `Block.column` finds them, or else of all, under their own names.

    Of JSONL it reads about `stored_bytes` at most.
    """
    with reading(file.location), open_file(file) as raw:
        if is_parquet(file, raw):
            parquet = open_parquet(file, raw)
            types = {field.name: arrow_type(field.type) for field in parquet.schema_arrow}
            integers = {name: paths_of(types[name], pa.types.is_int64) for name in among(list(types), columns)}
            long = _under(
                {name: paths for name, paths in integers.items() if paths and has_long_integers(parquet, name)}
            )
            types |= dict.fromkeys(pandas_index(parquet), pa.int64())
            return Survey(parquet.metadata.num_rows, _select(types, columns), long)
        chunks = read_chunks(file, raw, itertools.repeat(int(min(BLOCK_BYTES, stored_bytes))))
        head = chunks if stored_bytes >= file.size else _head(chunks, stored_bytes)
        survey = merge_surveys(map_ahead(lambda chunk: _survey_chunk(chunk, columns), head))
        return replace(survey, is_jsonl=True, is_whole=next(chunks, None) is None)


def sample_files(files: Sequence[InputFile], columns: Sequence[str]) -> Iterator[Survey]:
    """Surveys the same share of each file, so that the time does not grow with their size."""
    jsonl_bytes = sum(file.size for file in files if not file.source.lower().endswith((".parquet", ".pq")))
    share = SAMPLE_BYTES / jsonl_bytes if jsonl_bytes > SAMPLE_BYTES else math.inf
    return map_ahead(lambda file: survey_file(file, columns, max(_LEAST_SAMPLE_BYTES, share * (file.size + 1))), files)


def count_rows(file: InputFile) -> int:
    rows = survey_file(file, []).rows
    check_unchanged(file)  # the count is recorded, and decides each shard's rows
    return rows


def _head(chunks: Iterator[Chunk], stored_bytes: float) -> Iterator[Chunk]:
    for chunk in chunks:
        yield chunk
        stored_bytes -= chunk.file_bytes
        if stored_bytes <= 0:
            return


def merge_surveys(surveys: Iterable[Survey]) -> Survey:
    rows, long = 0, frozenset[Path]()
    types: dict[str, pa.DataType] = {}
    for survey in surveys:
        rows += survey.rows
        long |= survey.long_integers
        for name, kind in survey.types.items():
            types[name] = merge_types([types.get(name, kind), kind])
    return Survey(rows, {name: JSON_TEXT if _rounds(kind, name, long) else kind for name, kind in types.items()}, long)


def _rounds(kind: pa.DataType, name: str, long: frozenset[Path]) -> bool:
    return bool(long and long & _under({name: paths_of(kind, pa.types.is_floating)}))


def _under(paths: dict[str, set[Path]]) -> frozenset[Path]:
    return frozenset((plain_name(name), *path) for name, inside in paths.items() for path in inside)


def _survey_chunk(chunk: Chunk, columns: Sequence[str] | None) -> Survey:
    if columns is not None and not (columns and _may_mention(chunk, columns)):
        return Survey(count_records(chunk), {})
    block = parse_chunk(chunk, columns)
    types = {name: column_type(block.columns[name]) for name in among(block.names, columns)}
    long = _under({name: long_integers(block.columns[name], kind) for name, kind in types.items()})
    return Survey(block.size, _select(types, columns), long)


def _may_mention(chunk: Chunk, columns: Sequence[str]) -> bool:
    """Searching is many times faster than parsing."""
    if not all(re.fullmatch(r"\w+", name, re.ASCII) for name in columns):
        return True  # JSON has several ways to write such a name
    pattern = rf'(?i)"(?:\xef\xbb\xbf|\\ufeff)?\s*(?:{"|".join(columns)})\s*"'  # as `plain_name` reads it
    return pc.match_substring_regex(pa.scalar(chunk.data), pattern).as_py()


def _select(types: dict[str, pa.DataType], columns: Sequence[str] | None) -> dict[str, pa.DataType]:
    if columns is None:
        return types
    found = {column: [types[name] for name in among(list(types), [column])] for column in columns}
    return {column: merge_types(kinds) for column, kinds in found.items() if kinds}
