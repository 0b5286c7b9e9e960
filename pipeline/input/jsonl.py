"""Cuts a JSONL stream into chunks of whole lines, and parses a chunk."""

import codecs
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.json as arrow_json

from batchgen.pipeline.errors import UsageError
from batchgen.pipeline.input.block import Block, Column, among
from batchgen.pipeline.input.files import InputFile
from batchgen.pipeline.input.types import JSON_TEXT, is_beyond_floats, leaves, values_type

MAX_LINE_BYTES = 64 << 20
MAX_NESTING = 48  # Parquet readers refuse a schema that is much deeper
_HEAD_BYTES = 64 << 10
_SAMPLE_BYTES = 8 << 10
_TOO_LONG = b"\0too long\n"  # stands in for a line over the limit
_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_BLANK = b" \t\r\f\v\x1a"


@dataclass(frozen=True)
class Chunk:
    file: InputFile
    data: bytes  # whole lines, each with its newline
    first_line: int  # from 1
    ends: np.ndarray  # [lines] where each newline is
    file_bytes: int


def read_chunks(file: InputFile, raw: IO[bytes], sizes: Iterator[int]) -> Iterator[Chunk]:
    magic = raw.read(4)
    raw.seek(0)
    codec = next((codec for start, codec in _CODECS.items() if magic.startswith(start)), None)
    stream = pa.CompressedInputStream(raw, codec) if codec else raw
    line, position = 1, 0
    for data in _whole_lines(stream, sizes, file):
        ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
        yield Chunk(file, data, line, ends, raw.tell() - position)
        line, position = line + len(ends), raw.tell()


def parse_chunk(chunk: Chunk, columns: Collection[str] | None) -> Block:
    table = _parse_with_arrow(chunk)
    block = _parse_each_line(chunk, columns) if table is None else _from_table(chunk.file, table)
    block.file_bytes = chunk.file_bytes
    return block


def count_records(chunk: Chunk) -> int:
    return _count_objects(chunk) or sum(1 for _ in _records(chunk))


def within(chunks: Iterator[Chunk], span: range) -> Iterator[Chunk]:
    """Just the records with these numbers. Those before them are counted, and never parsed."""
    first = 0
    for chunk in chunks:
        records = count_records(chunk)
        start, stop = max(span.start - first, 0), min(span.stop - first, records)
        if start < stop:
            yield chunk if stop - start == records else _cut(chunk, start, stop)
        first += records
        if first >= span.stop:
            return


def _cut(chunk: Chunk, start: int, stop: int) -> Chunk:
    lines = [number - chunk.first_line for number, _ in _records(chunk)]
    first, last = lines[start], lines[stop - 1]
    offset = int(chunk.ends[first - 1]) + 1 if first else 0
    data, ends = chunk.data[offset : chunk.ends[last] + 1], chunk.ends[first : last + 1] - offset
    file_bytes = chunk.file_bytes * len(data) // len(chunk.data)
    return replace(chunk, data=data, first_line=chunk.first_line + first, ends=ends, file_bytes=file_bytes)


def _whole_lines(stream: IO[bytes], sizes: Iterator[int], file: InputFile) -> Iterator[bytes]:
    data = stream.read(next(sizes)).removeprefix(codecs.BOM_UTF8)
    _refuse_other_formats(data[:_HEAD_BYTES], file)
    held: list[bytes | memoryview] = []  # the start of a line that is not complete yet
    held_bytes = 0
    while data:
        end = data.rfind(b"\n") + 1
        if end and held_bytes + data.find(b"\n") > MAX_LINE_BYTES:
            yield _TOO_LONG + data[data.find(b"\n") + 1 : end]
        elif end:
            yield b"".join([*held, memoryview(data)[:end]])
        if end:
            held, held_bytes = [], 0
        held_bytes += len(data) - end
        held = [*held, data[end:]] if held_bytes <= MAX_LINE_BYTES else []
        data = stream.read(next(sizes))
    if held_bytes:
        yield b"".join([*held, b"\n"]) if held else _TOO_LONG


def _refuse_other_formats(head: bytes, file: InputFile) -> None:
    """Any of these would otherwise give an error row for every line."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in head[:4]:
        cause = "is UTF-16 or binary. Save it as JSONL in UTF-8"
    elif re.match(rb"\s*\[", head) and not re.search(rb"\]\s*\n\{", head):
        cause = "is a JSON array. Write one object a line, for instance with: jq -c '.[]'"
    elif re.match(rb'\s*\{\s*\n\s*"', head):
        cause = "spreads an object over several lines. Write one object a line, for instance with: jq -c ."
    elif re.search(rb"\}\r\{", head):
        cause = "ends its lines with a carriage return alone. Save it with Unix or Windows line ends"
    elif head.strip() and not re.search(rb"(?m)^[ \t]*\{", head):
        cause = "is neither Parquet nor JSONL. If it is CSV or a spreadsheet, convert it to one of the two"
    else:
        return
    raise UsageError(f"{file.location.name} {cause}")


def _parse_with_arrow(chunk: Chunk) -> pa.Table | None:
    """The fast way, which needs no interpreter lock. It takes only chunks whose records are like their first few.

    Arrow's own inference is not used, as it turns text into dates and large integers into floats.
    """
    records = _count_objects(chunk)
    if not records:
        return None
    sample_end = chunk.ends[min(int(np.searchsorted(chunk.ends, _SAMPLE_BYTES)), len(chunk.ends) - 1)]
    if sample_end > 64 * _SAMPLE_BYTES:
        return None
    try:
        kind = values_type([_parse_line(line) for line in chunk.data[:sample_end].split(b"\n") if line.strip()])
        # A struct has one order of keys, while a template prints a tool's definition in the order written.
        if kind == JSON_TEXT or not kind.num_fields or _struct_depth(kind) > 2:
            return None
        table = arrow_json.read_json(
            pa.BufferReader(chunk.data),
            arrow_json.ReadOptions(use_threads=False, block_size=len(chunk.data) + 1),
            arrow_json.ParseOptions(explicit_schema=pa.schema(kind), unexpected_field_behavior="error"),
        )
        table.validate(full=True)  # the parser does not check UTF-8
    except (ValueError, pa.ArrowException):
        return None
    plain = (leaf for column in table.columns for chunk in column.chunks for _, leaf in leaves(chunk))
    may_be_rounded = any(leaf.type == pa.float64() and is_beyond_floats(leaf) for leaf in plain)
    return table if len(table) == records and not may_be_rounded else None


def _count_objects(chunk: Chunk) -> int | None:
    """The lines that are not empty, if each starts and ends with a brace, so that no object can span two."""
    data = np.frombuffer(chunk.data, np.uint8)
    starts = np.concatenate([[0], chunk.ends[:-1] + 1])
    lasts = chunk.ends - 1 - (data[chunk.ends - 1] == ord("\r"))
    filled = lasts >= starts
    braced = (data[starts[filled]] == ord("{")) & (data[lasts[filled]] == ord("}"))
    return len(braced) if braced.all() else None


def _struct_depth(kind: pa.DataType) -> int:
    below = max((_struct_depth(kind.field(index).type) for index in range(kind.num_fields)), default=0)
    return below + pa.types.is_struct(kind)


def _from_table(file: InputFile, table: pa.Table) -> Block:
    columns = {name: table[name].combine_chunks() for name in table.column_names}
    return Block(file.source, len(table), columns, table.column_names)


def _records(chunk: Chunk) -> Iterator[tuple[int, bytes]]:
    for number, line in enumerate(chunk.data.split(b"\n"), chunk.first_line):
        if line := line.removeprefix(codecs.BOM_UTF8).strip(_BLANK):  # files that were joined keep their BOMs
            yield number, line


def _parse_each_line(chunk: Chunk, wanted: Collection[str] | None) -> Block:
    records, errors = [], {}
    for number, line in _records(chunk):
        try:
            records.append(_parse_line(line))
        except ValueError as error:
            errors[len(records)] = f"line {number} of {chunk.file.source} {error}"
            records.append({})
    names = list(dict.fromkeys(key for record in records for key in record))
    columns: dict[str, Column] = {name: [record.get(name) for record in records] for name in among(names, wanted)}
    return Block(chunk.file.source, len(records), columns, names, errors)


def _parse_line(line: bytes) -> dict[str, Any]:
    if line == _TOO_LONG.strip():
        raise ValueError(f"is over the limit of {MAX_LINE_BYTES >> 20} MiB")
    too_deep = f"is nested more than {MAX_NESTING} levels deep"
    try:
        record = json.loads(line.decode(), strict=False)
        if _SURROGATE.search(line):
            json.dumps(record, ensure_ascii=False).encode()
    except UnicodeError:
        raise ValueError("is not valid Unicode; save the file as UTF-8, without half surrogate pairs") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}") from None
    except ValueError:
        raise ValueError("holds a number with thousands of digits") from None
    except RecursionError:
        raise ValueError(too_deep) from None
    if not isinstance(record, dict):
        raise ValueError('is not a JSON object, such as {"prompt": "..."}')
    if line.count(b"[") + line.count(b"{") > MAX_NESTING and _nesting(record) > MAX_NESTING:
        raise ValueError(too_deep)
    return record


def _nesting(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return depth
