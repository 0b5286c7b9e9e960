"""Plan, launch, collect."""

from batchgen.engine.request import Counters, EngineInfo, Requests, Results
from batchgen.engine.scheduler.scheduler import Scheduler, Ticket
from batchgen.engine.step import Device, Launched


class Loop:
    """Keeps one step queued behind the one that runs, so that the host's work hides behind the device's."""

    def __init__(self, device: Device, info: EngineInfo) -> None:
        self.device = device
        self.info = info
        self.reset()

    def reset(self) -> None:
        """Drop all work, the cache and the counters."""
        self.scheduler = Scheduler(self.device.limits)
        self._in_flight: tuple[Ticket, Launched] | None = None

    @property
    def counters(self) -> Counters:
        return self.scheduler.counters

    @property
    def busy(self) -> bool:
        return self._in_flight is not None or self.scheduler.busy

    def submit(self, requests: Requests) -> None:
        self.scheduler.submit(requests)

    def stop(self, request_id: int, sample: int) -> None:
        """End a watched sample soon. One that has ended already is ignored."""
        self.scheduler.stop(request_id, sample)

    def step(self) -> Results:
        previous, self._in_flight = self._in_flight, None
        if planned := self.scheduler.plan(self.device.min_chunk):
            plan, ticket = planned
            self._in_flight = ticket, self.device.launch(plan)
        if previous:
            ticket, launched = previous
            self.scheduler.collect(ticket, launched.wait())
        return self.scheduler.outbox.take()
