"""Each shard reads its own records of a file, and no others."""

import gzip
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.pipeline.input import reading
from batchgen.pipeline.input.files import find_inputs
from batchgen.pipeline.input.survey import count_rows
from batchgen.pipeline.shard import Shard, all_shards

ROWS = 2000


def read(path, shard):
    (file,) = find_inputs([str(path)]).files
    span = shard.span(file.source, count_rows(file))
    return [
        (block.first_row + index, block.errors.get(index, value))
        for block in reading.read_blocks([file], ["n"], lambda _: span)
        for index, value in enumerate(block.values("n"))
    ]


@pytest.mark.parametrize("count", [2, 7])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_jsonl_shards_parse_each_record_once(write_input, monkeypatch, count, pack):
    chance, lines, expected, parsed = random.Random(count), [], [], []
    for row in range(ROWS):
        lines += [" "] * (row > 1000 and chance.random() < 0.1)
        is_cut = row % 300 == 299
        lines.append("{" if is_cut else json.dumps({"n": row, "pad": "x" * chance.randrange(2000)}))
        expected.append(f"line {len(lines)} of" if is_cut else row)
    path, parse = write_input("in.jsonl", pack("\r\n".join(lines).encode())), reading.parse_chunk
    monkeypatch.setattr(reading, "parse_chunk", lambda chunk, names: parsed.append(chunk.data) or parse(chunk, names))

    shares = [read(path, shard) for shard in all_shards(count)]
    found = [(row, v if v == row else v.partition(" in.jsonl")[0]) for share in sorted(shares) for row, v in share]
    assert found == list(enumerate(expected))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
    assert sum(data.count(b"{") for data in parsed) == ROWS


def test_a_parquet_shard_reads_only_its_row_groups(tmp_path):
    path = tmp_path / "in.parquet"
    pq.write_table(pa.table({"n": range(ROWS)}), path, row_group_size=300, write_page_checksum=True)
    shares = {shard: read(path, shard) for shard in all_shards(3)}
    assert sorted(pair for share in shares.values() for pair in share) == [(row, row) for row in range(ROWS)]

    data, footer = bytearray(path.read_bytes()), pq.read_metadata(path)
    for group in (0, 1, 5, 6):
        data[footer.row_group(group).column(0).data_page_offset - 20] ^= 0xFF
    path.write_bytes(data)
    (middle,) = (shard for shard, share in shares.items() if share[0][0] == ROWS // 3)
    assert read(path, middle) == shares[middle]


def test_files_of_one_row_are_spread_over_the_shards():
    rows = [sum(len(Shard(index, 4).span(f"{n}.jsonl", 1)) for n in range(400)) for index in range(4)]
    assert sum(rows) == 400 and min(rows) > 70
