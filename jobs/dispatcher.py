"""Several engines that look like one.

The dispatcher takes the place of an engine's loop in a worker's process, so it shares no interpreter lock with the
pipeline, and its engines end with it.
"""

import selectors
import sys
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from batchgen.engine.request import Counters, EngineError, EngineInfo, EngineOptions, Requests, Results
from batchgen.jobs.dealer import Card, Dealer, Hand
from batchgen.jobs.engine_process import EngineProcess
from batchgen.jobs.signals import in_background

T = TypeVar("T")
MakeEngines = Callable[[EngineOptions], Sequence[EngineProcess]]

_POLL_SECONDS = 0.005  # how long a command may wait while no engine reports
_NO_RESULTS = Results(
    np.empty(0, np.int64), np.empty(0, np.int32), np.empty(0, np.int8), np.empty(0, np.int32), np.zeros(1, np.int64), ()
)


@dataclass(frozen=True)
class PoolInfo(EngineInfo):
    """The sizes are those of the smallest engine."""

    engines: int


class EnginePool(EngineProcess):
    """The job's handle on a dispatcher."""

    needs_prefix_order = True

    def __init__(self, options: EngineOptions, make_engines: MakeEngines) -> None:
        super().__init__(options, partial(Dispatcher, make_engines))
        self._steps_seen = 0  # before the results that were last received

    @property
    def engines(self) -> int:
        return self.info.engines if isinstance(self.info, PoolInfo) else 1

    def receive(self, timeout: float) -> list[Results]:
        self._steps_seen = self.counters.steps
        return super().receive(timeout)

    def stop(self, samples: list[tuple[int, int]]) -> None:
        if samples:
            self.tell(Dispatcher.stop, samples, self._steps_seen)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Runs it in every engine, and gives the first one's answer."""
        return self._ask(Dispatcher.call, function, *arguments)


class Dispatcher:
    def __init__(self, make_engines: MakeEngines, options: EngineOptions) -> None:
        self._all = make_engines(options)
        self._alive = list(self._all)
        self._selector = selectors.DefaultSelector()
        for engine in self._all:
            self._selector.register(engine, selectors.EVENT_READ, engine)
        self._hands: dict[EngineProcess, Hand] = {}
        self.info = _together(self._on_each(EngineProcess.wait_until_ready))
        self._begin()

    @property
    def counters(self) -> Counters:
        return Counters(*map(sum, zip(*(vars(engine.counters).values() for engine in self._all), strict=True)))

    @property
    def busy(self) -> bool:
        return bool(self._dealer.cards or self._outbox)

    def submit(self, requests: Requests) -> None:
        self._dealer.add(requests)

    def expect_more(self, more: bool) -> None:
        self._more = more

    def stop(self, samples: list[tuple[int, int]], steps_seen: int) -> None:
        """A stop that may answer a dead engine's report is dropped, or it would cut the second attempt short.

        At worst the sample then runs to its end, and is trimmed like any other that overran.
        """
        by_hand: dict[Hand | None, list[tuple[int, int]]] = {}
        for number, sample in samples:
            if (card := self._dealer.cards.get(number)) and steps_seen > card.lost_at:
                by_hand.setdefault(card.holder, []).append((number, sample))
        for engine, hand in self._hands.items():
            engine.stop(by_hand.get(hand, []))

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        return self._on_each(lambda engine: engine.call(function, *arguments))[0]

    def reset(self) -> None:
        self._on_each(EngineProcess.reset)
        self._begin()

    def step(self) -> Results:
        if not self._outbox:
            self._feed()
            self._gather()
        return self._outbox.popleft() if self._outbox else _NO_RESULTS

    def _begin(self) -> None:
        self._hands = {engine: Hand(engine.wait_until_ready().kv_tokens) for engine in self._alive}
        self._dealer = Dealer(list(self._hands.values()))
        self._outbox: deque[Results] = deque()
        self._more = self._more_as_told = False

    def _feed(self) -> None:
        dealt = self._dealer.deal()
        more = self._more or bool(self._dealer.waiting)
        for engine, hand in self._hands.items():
            if more != self._more_as_told:
                engine.expect_more(more)
            if hand in dealt:
                engine.submit(dealt[hand])
        self._more_as_told = more

    def _gather(self) -> None:
        for key, _ in self._selector.select(_POLL_SECONDS):
            try:
                batches = key.data.receive(0)
            except EngineError as error:
                if len(self._alive) == 1 and self._outbox:
                    return  # what the others sent goes out first
                self._bury(key.data, error)
                continue
            for results in batches:
                self._dealer.settle(self._hands[key.data], results)
            self._outbox += batches

    def _on_each(self, action: Callable[[EngineProcess], T]) -> list[T]:
        outcomes = {engine: in_background(partial(action, engine)) for engine in self._alive}
        wait(outcomes.values())
        if any(not outcome.exception() for outcome in outcomes.values()):  # or the cause is common, and is told once
            for engine, outcome in outcomes.items():
                if isinstance(error := outcome.exception(), EngineError):
                    self._bury(engine, error)
        for engine in set(self._all) - set(self._alive):
            engine.counters = Counters()  # the action may have emptied those of the living
        return [outcomes[engine].result() for engine in self._alive]

    def _bury(self, engine: EngineProcess, error: EngineError) -> None:
        self._selector.unregister(engine)
        self._alive.remove(engine)
        engine.close()
        hand = self._hands.pop(engine, None)
        lost = self._dealer.take_back(hand, self.counters.steps) if hand else []
        if not self._alive:
            raise EngineError(_none_left(len(self._all), lost, error))
        print(
            f"batchgen: engine {self._all.index(engine)} is lost, and its {len(lost):,} unfinished rows go to the "
            f"other {len(self._alive)}: {error}",
            file=sys.stderr,
            flush=True,
        )


def _together(infos: list[EngineInfo]) -> PoolInfo:
    if len(dtypes := sorted({info.dtype for info in infos})) > 1:
        raise EngineError(f"the engines chose different precisions, {' and '.join(dtypes)}; pick one with --dtype")
    devices = ", ".join(f"{count} x {name}" for name, count in Counter(info.device for info in infos).items())
    sizes = min(info.max_context for info in infos), min(info.kv_tokens for info in infos)
    return PoolInfo(devices, dtypes[0], *sizes, len(infos))


def _none_left(engines: int, lost: list[Card], error: EngineError) -> str:
    suspects = [len(card.prompt) for card in lost if card.losses == engines > 1]
    hint = ""
    if suspects:
        hint = (
            f" A row may be the cause: each of them died holding the same {len(suspects):,}, "
            f"with prompts of up to {max(suspects):,} tokens."
        )
    return f"no engine is left of {engines}. The same command goes on from here.{hint} The last one's end: {error}"
