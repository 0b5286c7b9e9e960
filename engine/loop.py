"""Plan, launch, collect."""

from batchgen.engine.constraints.grammars import Grammars
from batchgen.engine.request import Counters, EngineInfo, Requests, Results
from batchgen.engine.scheduler.rows import Ticket
from batchgen.engine.scheduler.scheduler import Scheduler
from batchgen.engine.step import Device, Launched


class Loop:
    """Queues each step's forward half before it reads the step before, so the host's work hides behind the device's."""

    def __init__(self, device: Device, info: EngineInfo, grammars: Grammars) -> None:
        self.device = device
        self.info = info
        self.grammars = grammars
        self._begin()

    def reset(self) -> None:
        """Drop all work, the cache and the counters."""
        self.scheduler.tree.dismantle()
        self._begin()

    def _begin(self) -> None:
        self.device.reset()
        self.scheduler = Scheduler(self.device.limits, self.grammars)
        self._in_flight: tuple[Ticket, Launched] | None = None

    @property
    def counters(self) -> Counters:
        return self.scheduler.counters

    @property
    def busy(self) -> bool:
        return self._in_flight is not None or self.scheduler.busy

    def submit(self, requests: Requests) -> None:
        self.scheduler.submit(requests)

    def expect_more(self, more: bool) -> None:
        """Say that the caller holds work back. Steps are then not spread out as for the end of a job."""
        self.scheduler.more_to_come = more

    def stop(self, request_id: int, sample: int) -> None:
        """End a watched sample soon. One that has ended already is ignored."""
        self.scheduler.stop(request_id, sample)

    def step(self) -> Results:
        previous, self._in_flight = self._in_flight, None
        if planned := self.scheduler.plan(self.device.min_chunk):
            self.device.launch_forward(planned[0])
        if previous:
            self.scheduler.collect(previous[0], previous[1].wait())
        if planned:
            # A grammar's mask needs the token that was just collected. It is filled while the forward half runs.
            plan, ticket = planned
            self._in_flight = ticket, self.device.launch_draws(plan.draws, self.scheduler.extras(ticket))
        return self.scheduler.outbox.take()
