"""Text to token ids and back, in batches, keeping users' text from becoming control tokens."""

import json
import re
import secrets
from array import array
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import tokenizers

from batchgen.pipeline.model.loader import ask_transformers

TOKEN_BYTES = 4  # a prompt is its int32 ids as `bytes`, which sort by prefix, join and pickle quickly


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> "Tokenizer":
    return Tokenizer(**ask_transformers("tokenizer", folder, trust_remote_code))


class Tokenizer:
    def __init__(
        self,
        backend: str,
        chat_template: str | dict[str, str] | None,
        special_tokens: dict[str, Any],
        eos_token_id: int | None,
    ) -> None:
        self.chat_template = chat_template
        self.special_tokens = special_tokens
        self.eos_token_id = eos_token_id
        self._backend = tokenizers.Tokenizer.from_str(backend)
        self._backend.no_truncation()
        self._backend.no_padding()
        self._added = self._backend.get_added_tokens_decoder()
        self.size = max(self._backend.get_vocab_size(with_added_tokens=False), max(self._added, default=0) + 1)
        # Some control tokens, such as </think>, are not marked special. Added words and runs of spaces are plain text.
        self._control = {
            token.content: number
            for number, token in self._added.items()
            if token.special or re.fullmatch(r"<.+>|\[.+\]", token.content)
        }
        self._find_control = re.compile(_any_of(list(self._control)))
        self._mark = secrets.token_hex(12)  # no input holds it, and templates leave letters and digits alone
        self._find_hidden = re.compile(rf"{self._mark}h(\d+)e")
        self._find_seam = re.compile(_any_of(self._seams()))
        probe = self._backend.encode("a")
        text = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None] or [len(probe)]
        self._opening, self.closing = _pack(probe.ids[: text[0]]), _pack(probe.ids[text[-1] + 1 :])
        # Some tokenizers put a space before a text. One that goes on from a prompt gets none, if a token leads it.
        self.lead = next(iter(self._seams()), "")

    def control_id(self, text: str) -> int | None:
        return self._control.get(text)

    def special_id(self, text: str) -> int | None:
        """The id of a token that `decode` leaves out."""
        number = self._control.get(text)
        return number if number is not None and self._added[number].special else None

    def protect(self, text: str) -> str:
        """Hides the control tokens in a user's text, so that `encode` gives their letters instead."""
        return self._find_control.sub(lambda match: f"{self._mark}h{self._control[match[0]]}e", text)

    def swap_protection(self, text: str) -> str:
        """Hides the control tokens that show, and shows those that were hidden."""
        parts = self._find_hidden.split(text)
        return "".join(self._added[int(part)].content if i % 2 else self.protect(part) for i, part in enumerate(parts))

    def without_lead(self, ids: bytes) -> bytes:
        return ids[TOKEN_BYTES:] if self.lead else ids

    def encode_continuations(self, texts: Sequence[str]) -> list[bytes]:
        """For users' texts that follow a prompt."""
        return list(map(self.without_lead, self.encode([self.lead + self.protect(text) for text in texts])))

    def encode(self, texts: Sequence[str]) -> list[bytes]:
        """The ids of exactly these texts. A piece that many of them share, such as a system turn, is done once."""
        pieces = [[text] if self._mark in text else self._split(text) for text in texts]
        distinct = dict.fromkeys(piece for split in pieces for piece in split)
        plain = [piece for piece in distinct if self._mark not in piece]
        encodings = self._backend.encode_batch_fast(plain, add_special_tokens=False)
        ids = {piece: _pack(encoding.ids) for piece, encoding in zip(plain, encodings, strict=True)}
        if protected := [piece for piece in distinct if self._mark in piece]:
            ids.update(zip(protected, self._encode_protected(protected), strict=True))
        return [b"".join([ids[piece] for piece in split]) for split in pieces]

    def add_special_tokens(self, ids: bytes) -> bytes:
        """For text that no chat template wrote: adds the tokenizer's BOS and the like, unless they are there."""
        return self._opening + ids.removeprefix(self._opening).removesuffix(self.closing) + self.closing

    def decode(self, outputs: Sequence[Sequence[int]], skip_special_tokens: bool = True) -> list[str]:
        return self._backend.decode_batch(outputs, skip_special_tokens=skip_special_tokens)

    def decode_for_tools(self, tokens: list[int]) -> str:
        """Like `decode`, but keeps the tags around a tool call, which some tokenizers mark special."""
        tags = self.special_id("<tool_call>"), self.special_id("</tool_call>")
        shown = [
            token for token in tokens if token in tags or token not in self._added or not self._added[token].special
        ]
        return self.decode([shown], skip_special_tokens=False)[0]

    def token_texts(self, count: int) -> list[str]:
        """Each of the first tokens as it reads in mid-text, where a decoder keeps its leading space."""
        before = self._backend.encode("a", add_special_tokens=False).ids
        start, *texts = self.decode([before, *([*before, token] for token in range(count))], skip_special_tokens=False)
        return [text.removeprefix(start) for text in texts]

    def _split(self, text: str) -> list[str]:
        starts = [0, *(match.start() for match in self._find_seam.finditer(text, 1)), len(text)]
        return [text[start:end] for start, end in pairwise(starts)]

    def _seams(self) -> list[str]:
        """The tokens before which the tokenizer itself always cuts a text, whatever stands around them."""
        tokens = self._added.values()
        if any(token.lstrip or token.rstrip for token in tokens):
            return []
        tails = "\0".join(token.content[1:] for token in tokens)
        return [
            token.content
            for token in tokens
            if token.special and not token.normalized and not token.single_word and token.content[0] not in tails
        ]

    def _encode_protected(self, texts: list[str]) -> list[bytes]:
        """A second tokenizer knows control tokens only under secret names, which the template's own are given."""
        backend, true_ids = self._renamed
        renamed = [self._find_control.sub(lambda match: self._secret(self._control[match[0]]), text) for text in texts]
        shown = [self._find_hidden.sub(lambda match: self._added[int(match[1])].content, text) for text in renamed]
        encodings = backend.encode_batch_fast(shown, add_special_tokens=False)
        return [_pack([true_ids.get(number, number) for number in encoding.ids]) for encoding in encodings]

    @cached_property
    def _renamed(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        backend = tokenizers.Tokenizer.from_str(json.dumps(json.loads(self._backend.to_str()) | {"added_tokens": []}))
        names = {
            number: self._secret(number) if token.content in self._control else token.content
            for number, token in self._added.items()
        }
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        backend.add_tokens(
            [
                tokenizers.AddedToken(names[number], **{flag: getattr(token, flag) for flag in flags})
                for number, token in self._added.items()
            ]
        )
        given = {token.content: number for number, token in backend.get_added_tokens_decoder().items()}
        return backend, {given[name]: number for number, name in names.items()}

    def _secret(self, number: int) -> str:
        return f"<{self._mark}c{number}>"


def _any_of(words: list[str]) -> str:
    """A pattern for the longest of the words. With no words, it matches nothing."""
    return "|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)"


def _pack(ids: list[int]) -> bytes:
    return array("i", ids).tobytes()
