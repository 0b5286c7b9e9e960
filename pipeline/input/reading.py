"""The records of input files, in order, parsed ahead on other threads."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from batchgen.pipeline.input.block import Block
from batchgen.pipeline.input.files import InputFile, reading
from batchgen.pipeline.input.jsonl import Chunk, parse_chunk, read_chunks, within
from batchgen.pipeline.input.parquet import is_parquet, read_parquet
from batchgen.pipeline.input.stream import check_unchanged, open_file

T = TypeVar("T")
Item = TypeVar("Item")

BLOCK_BYTES = 2 << 20
_FIRST_BLOCK_BYTES = (128 << 10, 256 << 10, 512 << 10, 1 << 20)  # small, so that the engine soon has work


def read_blocks(
    files: Sequence[InputFile],
    columns: Collection[str] | None = None,
    span_of: Callable[[InputFile], range | None] = lambda file: None,
) -> Generator[Block, None, None]:
    """Every record, readable or not, in exactly one block. A block may hold more than the `columns` asked for.

    `span_of` may narrow a file to some of its records.
    """
    sizes = itertools.chain(_FIRST_BLOCK_BYTES, itertools.repeat(BLOCK_BYTES))
    pieces = (piece for file in files for piece in _read_pieces(file, sizes, columns, span_of(file)))
    by_source = {file.source: file for file in files}
    source, row = None, 0
    for block in map_ahead(lambda piece: parse_chunk(piece, columns) if isinstance(piece, Chunk) else piece, pieces):
        if block.source != source:
            source, row = block.source, (span_of(by_source[block.source]) or range(0)).start
        block.first_row = row
        row += block.size
        if block.size:
            yield block


def map_ahead(action: Callable[[Item], T], items: Iterable[Item]) -> Iterator[T]:
    """Like `map`, on a thread a core. Unlike a pool's own `map`, it holds only a few items at a time."""
    threads = min(os.cpu_count() or 1, 16)
    ahead: deque[Future[T]] = deque()
    with ThreadPoolExecutor(threads, "batchgen-reader") as pool:
        for item in items:
            ahead.append(pool.submit(action, item))
            if len(ahead) > threads or ahead[0].done():
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def _read_pieces(
    file: InputFile, sizes: Iterator[int], columns: Collection[str] | None, span: range | None
) -> Iterator[Block | Chunk]:
    if span == range(0):
        return
    with reading(file.location), open_file(file) as raw:
        pieces: Iterator[Block | Chunk]
        if is_parquet(file, raw):
            pieces = read_parquet(file, raw, sizes, columns, span)
        else:
            chunks = read_chunks(file, raw, sizes)
            pieces = chunks if span is None else within(chunks, span)
        for piece in pieces:
            # No row may come from other contents than those that the manifest records.
            check_unchanged(file)
            yield piece
