"""Which rows are a task's own. That depends on one file's name and length, so other files may come and go."""

import re
import zlib
from dataclasses import dataclass


@dataclass(frozen=True)
class Shard:
    index: int = 0
    count: int = 1

    @classmethod
    def parse(cls, text: str) -> "Shard":
        match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text)
        if not match or int(match[1]) >= int(match[2]):
            raise ValueError(f"{text!r} is not I/N with I from 0 to N - 1, such as 0/8 or 7/8")
        return cls(int(match[1]), int(match[2]))

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    @property
    def name(self) -> str:
        """As in the names of parts and claims."""
        return f"{self.index}of{self.count}"

    def span(self, source: str, rows: int) -> range:
        """Its rows of a file. They are consecutive, since neighbours often share a prefix.

        Each file is dealt from another shard on, or files of a row or two would all go to the same one.
        """
        piece = (self.index + zlib.crc32(source.encode())) % self.count
        return range(rows * piece // self.count, rows * (piece + 1) // self.count)


WHOLE_JOB = Shard()


def all_shards(count: int) -> list[Shard]:
    return [Shard(index, count) for index in range(count)]
