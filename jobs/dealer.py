"""Decides which of several engines gets each request, and remembers who holds what.

Requests come sorted by prompt. An engine then shares more with the last prompt it was given than with any earlier one,
so one comparison tells how many tokens it would have to compute again to take over from another.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.request import Finish, Requests, Results, Sampling

# An engine orders and paces its steps by what waits in it, so it gets many samples. It gets fewer as the job runs
# out, because what a slow engine holds cannot be taken back.
MOST_SAMPLES = 16_384
FEWEST_SAMPLES = 2048
_KV_MEMORIES = 4  # of prompts are enough too, however few the samples
_REFILL = 0.9  # waiting until an engine is this empty saves many small messages
_WASTE = 0.02  # of the work given to one engine in a row may be done again by the next
_LIKELY_OUTPUT = 512  # where a row can stop early, its `max_tokens` says little


@dataclass(eq=False)
class Hand:
    """What one engine holds."""

    kv_tokens: int
    samples: int = 0
    prompt_tokens: int = 0  # that it has to compute
    work: int = 0  # those and the likely outputs
    last: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))

    def fullness(self, most_samples: int) -> float:
        return max(self.samples / most_samples, self.prompt_tokens / (_KV_MEMORIES * self.kv_tokens))


@dataclass(slots=True)
class Card:
    """An unfinished request."""

    id: int
    prompt: NDArray[np.int32]
    seed: int
    sampling: Sampling
    samples: set[int]  # that have not ended
    new_tokens: int  # of the prompt, for its holder or else beyond the prompt before it
    output_tokens: int  # a guess, for all its samples
    holder: Hand | None = None
    losses: int = 0  # engines that died holding it
    lost_at: int = -1  # when the last did

    @property
    def work(self) -> int:
        return self.new_tokens + self.output_tokens


class Dealer:
    def __init__(self, hands: Sequence[Hand]) -> None:
        self._hands = list(hands)
        self.cards: dict[int, Card] = {}  # by id
        self.waiting: deque[Card] = deque()
        self._waiting_samples = 0
        self._work = 0  # of all the cards
        self._last_added = hands[0].last
        self._current = hands[0]
        self._streak = 0  # the work given to the current hand since the card with which it took over

    def add(self, requests: Requests) -> None:
        prompts = [requests.tokens[start:end] for start, end in pairwise(requests.offsets.tolist())]
        columns = requests.ids.tolist(), prompts, requests.seeds.tolist(), requests.sampling, requests.samples
        for number, prompt, seed, sampling, samples in zip(*columns, strict=True):
            new_tokens, self._last_added = len(prompt) - _shared(self._last_added, prompt), prompt
            card = Card(number, prompt, seed, sampling, set(samples), new_tokens, _output(sampling) * len(samples))
            self.cards[number] = card
            self.waiting.append(card)
            self._waiting_samples += len(samples)
            self._work += card.work

    def deal(self) -> dict[Hand, Requests]:
        """Gives each prefix group to the hand with the least work, while any has room."""
        most = min(max(self._waiting_samples // len(self._hands), FEWEST_SAMPLES), MOST_SAMPLES)
        with_room = [hand for hand in self._hands if hand.fullness(most) < _REFILL]
        dealt: dict[Hand, list[Card]] = {}
        while self.waiting and with_room:
            card = self.waiting.popleft()
            hand = self._give(card, min(with_room, key=attrgetter("work")))
            dealt.setdefault(hand, []).append(card)
            if hand in with_room and hand.fullness(most) >= 1:
                with_room.remove(hand)
        return {hand: _as_requests(cards) for hand, cards in dealt.items()}

    def settle(self, hand: Hand, results: Results) -> None:
        ended = results.finishes != Finish.RUNNING
        for number, sample in zip(results.ids[ended].tolist(), results.samples[ended].tolist(), strict=True):
            card = self.cards[number]
            card.samples.remove(sample)
            hand.samples -= 1
            if not card.samples:
                del self.cards[number]
                hand.prompt_tokens -= card.new_tokens
                hand.work -= card.work
                self._work -= card.work

    def take_back(self, hand: Hand, now: int) -> list[Card]:
        """The hand's engine has died. What it had not finished is dealt next."""
        self._hands.remove(hand)
        if hand is self._current and self._hands:
            self._current, self._streak = self._hands[0], 0
        lost = [card for card in self.cards.values() if card.holder is hand]
        for card in lost:
            card.holder, card.losses, card.lost_at = None, card.losses + 1, now
        self.waiting.extendleft(reversed(lost))
        self._waiting_samples += hand.samples
        return lost

    def _give(self, card: Card, emptiest: Hand) -> Hand:
        shared, takes_over = _shared(self._current.last, card.prompt), False
        if emptiest is not self._current:
            shared_there = _shared(emptiest.last, card.prompt)
            # A group too large for one engine is split as soon as the time saved pays for its prefix.
            is_large = self._streak * len(self._hands) >= self._work
            if shared - shared_there <= self._streak * (1 if is_large else _WASTE):
                self._current, shared, takes_over = emptiest, shared_there, True
        hand = card.holder = self._current
        self._work += len(card.prompt) - shared - card.new_tokens
        card.new_tokens = len(card.prompt) - shared
        self._streak = card.output_tokens if takes_over or not hand.samples else self._streak + card.work
        self._waiting_samples -= len(card.samples)
        hand.last = card.prompt
        hand.samples += len(card.samples)
        hand.prompt_tokens += card.new_tokens
        hand.work += card.work
        return hand


def _shared(one: NDArray[np.int32], other: NDArray[np.int32]) -> int:
    length = min(len(one), len(other))
    if not length or one[0] != other[0]:
        return 0
    return int((one[:length] != other[:length]).argmax()) or length


def _output(sampling: Sampling) -> int:
    if sampling.forced:
        return len(sampling.forced[0])
    may_stop = sampling.stop_token_ids or sampling.watched
    return min(sampling.max_tokens, _LIKELY_OUTPUT) if may_stop else sampling.max_tokens


def _as_requests(cards: list[Card]) -> Requests:
    return Requests(
        ids=np.array([card.id for card in cards], np.int64),
        tokens=np.concatenate([card.prompt for card in cards]),
        offsets=np.cumsum([0, *(len(card.prompt) for card in cards)], dtype=np.int64),
        seeds=np.array([card.seed for card in cards], np.uint64),
        sampling=[card.sampling for card in cards],
        samples=[sorted(card.samples) for card in cards],
    )
