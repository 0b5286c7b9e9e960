"""Part files: their names, and the totals in their footers, which spare `status` from reading any row."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, astuple, dataclass
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.pipeline.output.store import Store

_NAME = re.compile(r"part-(\d+of\d+)-(\d{6,})\.parquet")
_FOOTER_KEY = b"batchgen"


@dataclass(frozen=True)
class Totals:
    rows: int = 0  # input rows, counted by their first sample
    results: int = 0
    errors: int = 0
    cut_off: int = 0  # ended by length
    prompt_tokens: int = 0  # counting a prompt once, whatever its samples
    output_tokens: int = 0

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class Footer:
    totals: Totals
    run: str
    started: float  # when the run began to write, in seconds since the epoch
    committed: float
    job_id: str  # as in the manifest


def part_name(share: str, number: int) -> str:
    return f"part-{share}-{number:06d}.parquet"


def list_parts(store: Store) -> list[str]:
    return sorted(name for name in store.names() if _NAME.fullmatch(name))


def next_part_number(names: Iterable[str], share: str) -> int:
    matches = [_NAME.fullmatch(name) for name in names]
    return max((int(match[2]) + 1 for match in matches if match and match[1] == share), default=0)


def read_footer(store: Store, name: str) -> Footer:
    return store.read_with(name, lambda file: _footer(_open(file)))


def read_schema(store: Store, name: str) -> pa.Schema:
    return store.read_with(name, lambda file: _open(file).schema_arrow)


def read_part(store: Store, name: str, columns: Sequence[str] | None = None) -> tuple[Footer, pa.Table]:
    """Fetches only the footer and the bytes of the columns asked for."""

    def read(file: IO[bytes]) -> tuple[Footer, pa.Table]:
        part = _open(file)
        return _footer(part), part.read(columns, use_threads=False)

    return store.read_with(name, read)


def _open(file: IO[bytes]) -> pq.ParquetFile:
    return pq.ParquetFile(file, pre_buffer=True, page_checksum_verification=True)


def _footer(part: pq.ParquetFile) -> Footer:
    text = (part.metadata.metadata or {}).get(_FOOTER_KEY)
    if text is None:
        raise ValueError("batchgen did not write it, or another program has rewritten it.")
    fields = json.loads(text)
    totals = Totals(**fields["totals"])
    return Footer(totals, fields["run"], fields["started"], fields["committed"], fields["job_id"])


class PartEncoder:
    """Builds a part in memory, a row group at a time, so that little is left to do when it must be committed."""

    def __init__(self, schema: pa.Schema) -> None:
        self._sink = pa.BufferOutputStream()
        # Answers seldom repeat, so building a dictionary of them would only cost time.
        repeating = [name for name in schema.names if name not in ("row", "output", "reasoning")]
        self._writer = pq.ParquetWriter(
            self._sink, schema, compression="zstd", use_dictionary=repeating, write_page_checksum=True
        )
        self.totals = Totals()
        self.decoded_bytes = 0

    def add(self, table: pa.Table) -> None:
        self._writer.write_table(table)
        self.totals += _count(table)
        self.decoded_bytes += table.nbytes

    def finish(self, footer: Footer) -> bytes:
        self._writer.add_key_value_metadata({_FOOTER_KEY: json.dumps(asdict(footer))})
        self._writer.close()
        return bytes(self._sink.getvalue())


def _count(table: pa.Table) -> Totals:
    import pyarrow.compute as pc  # slow to import, and `status` does not need it

    def total(column: pa.ChunkedArray) -> int:
        return pc.sum(column).as_py() or 0

    first = pc.equal(table["sample"], 0)
    return Totals(
        rows=total(first),
        results=len(table),
        errors=total(pc.equal(table["finish_reason"], "error")),
        cut_off=total(pc.equal(table["finish_reason"], "length")),
        prompt_tokens=total(table["prompt_tokens"].filter(first)),
        output_tokens=total(table["output_tokens"]),
    )
