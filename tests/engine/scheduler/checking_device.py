"""A device that computes nothing but checks everything.

A slot's "keys" are the whole text up to its token. Each token's attention must then read exactly its own prefixes.
"""

import random
import zlib
from collections import Counter, defaultdict
from types import SimpleNamespace

import numpy as np

from batchgen.engine.request import Logprobs
from batchgen.engine.step import FREE, MAX_DRAFTS, NUM_LEVELS, OWN_PART, Outcome


def fingerprint(text):
    return zlib.crc32(bytes(text)) % 10_000


def next_token(text, seed, vocab):
    return random.Random(zlib.crc32(bytes(text)) + seed).randrange(vocab)


class CheckingDevice:
    def __init__(self, limits, min_chunk=None):
        self.limits, self.min_chunk = limits, min_chunk
        self.table, self.slot_tokens, self.keys = {}, {}, {}
        self.last, self.seed, self.guesses = {}, {}, {}
        self.states = {0: ()}  # each is the text that it has taken in
        self.computed = Counter()  # by text
        self.num_reads = 0
        self.step_sizes = []
        self.rng = random.Random(0)

    def reset(self):
        pass

    def launch_forward(self, plan):
        for row, state in zip(plan.new_rows.tolist(), plan.new_states, strict=True):
            assert 1 <= row <= self.limits.max_rows
            self.last[row], self.seed[row] = int(state["last"]), int(state["seed_high"]) << 32 | int(state["seed_low"])
        for array, (indices, values) in ((self.table, plan.table_writes), (self.slot_tokens, plan.token_writes)):
            assert len(set(indices)) == len(indices), "writes to one place would race"
            array.update(zip(indices.tolist(), values.tolist(), strict=True))
        assert max(len(plan.tokens), len(plan.draws)) <= self.limits.full_sizes[-1]
        self.step_sizes.append(len(plan.tokens))
        self.texts = self._forward(plan)
        self._check_attention(plan, self.texts)
        if self.limits.num_snapshots:
            self._check_segments(plan.segments, self.texts)

    def launch_draws(self, draws, extras):
        outcome = self._draw(draws, self.texts, extras)
        return SimpleNamespace(wait=lambda: outcome)

    def _text(self, table, end):
        return tuple(self.slot_tokens[self.table[table + position]] for position in range(end))

    def _forward(self, plan):
        texts, written = [], set()
        for row, offset, table, _, _, given in plan.tokens.tolist():
            if offset > 0:
                texts.append((*texts[-1], self.guesses[row][offset - 1] if given == FREE else given))
            else:
                texts.append(self._text(table, self.last[row] + offset + 1))
            slot = self.table[table + len(texts[-1]) - 1]
            assert 1 <= slot <= self.limits.num_slots
            # A hybrid computes cached tokens again, to the same keys.
            assert slot not in written or (self.limits.num_snapshots and self.keys[slot] == texts[-1])
            written.add(slot)
            self.keys[slot] = texts[-1]
        self.computed.update(texts)
        return texts

    def _check_attention(self, plan, texts):
        seen, parts = defaultdict(list), defaultdict(list)
        assert (plan.items[:, 1] <= self.limits.item_tokens).all()
        items = [(self.table, *item) for item in [*plan.items.tolist(), *plan.chunks.tolist()]]
        if copying := self.limits.copying:
            copy = [self.table[entry] for entry in plan.copied.entries.tolist()]
            assert len(copy) <= copying.max_keys and not len(copy) % copying.block
            assert all(slot in self.keys for slot in copy), "a slot that was never written may hold NaN"
            assert not ((plan.copied.items[:, 2] + plan.copied.items[:, 3]) % copying.block).any()
            items += [(copy, *item) for item in plan.copied.items.tolist()]
        for slots, first, count, table, start, end, part in items:
            self.num_reads += end - start
            for token in range(first, first + count):
                span = range(start, min(end, len(texts[token])))
                assert span, "a softmax over nothing"
                seen[token] += [self.keys[slots[table + position]] for position in span]
                parts[token].append(part)
        next_part = len(texts)
        for token, (text, (*_, first_part, num_parts, _)) in enumerate(zip(texts, plan.tokens.tolist(), strict=True)):
            assert sorted(seen[token], key=len) == [text[: end + 1] for end in range(len(text))]
            assert sorted(parts[token]) == [OWN_PART, *range(num_parts)] and first_part == next_part
            next_part += num_parts
        assert next_part <= len(texts) + self.limits.max_parts

    def _check_segments(self, segments, texts):
        assert sorted(token for first, count, *_ in segments for token in range(first, first + count)) == [
            *range(len(texts))
        ]
        assert list(segments[:, 4]) == sorted(segments[:, 4]) and segments[:, 4].max() < NUM_LEVELS
        for level in range(NUM_LEVELS):
            own = segments[segments[:, 4] == level, :4].tolist()
            uses = Counter(state for *_, source, target in own for state in {source, target})
            for first, count, source, target in own:
                assert uses[target] == 1, "a level's segments run at once"
                assert 1 <= target <= self.limits.max_rows + self.limits.num_snapshots
                self.states[target] = self.states[source]
                for text in texts[first : first + count]:
                    assert text[:-1] == self.states[target]
                    self.states[target] = text

    def _draw(self, draws, texts, extras):
        vocab = self.limits.vocab_size
        tokens = [next_token(texts[token], self.seed[row], vocab) for token, row, *_ in draws.tolist()]
        if extras:
            tokens = np.where(extras.given == FREE, tokens, extras.given).tolist()
        hits, matches = np.zeros((2, len(tokens)), np.int32)
        for draw, (_, row, offset, table, num_drafts, sure) in enumerate(draws.tolist()):
            if offset:
                continue
            own = tokens[draw : draw + num_drafts + 1]
            for place, token in enumerate(own):
                self.slot_tokens[self.table[table + self.last[row] + 1 + place]] = token
            guesses = own if sure else [*self.guesses.get(row, []), -1]
            hits[draw] = np.cumprod(np.equal(own, guesses[: len(own)])).sum()
            self.last[row] += min(int(hits[draw]), num_drafts) + 1
            text, self.guesses[row] = self._text(table, self.last[row] + 1), []
            for _ in range(MAX_DRAFTS + 1):
                right = next_token((*text, *self.guesses[row]), self.seed[row], vocab)
                self.guesses[row].append(right if self.rng.random() < 0.8 else self.rng.randrange(vocab))
            matches[draw] = self.rng.randrange(3)
        # A token's "log-probability" names the text that it was drawn after.
        chosen = np.array([fingerprint(texts[token]) for token in draws[:, 0]], np.float32)
        logprobs = Logprobs(chosen, *np.zeros((2, len(tokens), 0))) if extras and extras.logprobs is not None else None
        return Outcome(np.array(tokens, np.int32), hits, matches, logprobs)
