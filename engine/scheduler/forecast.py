"""How many KV slots the running rows will hold in the coming steps, from the lengths seen so far."""

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.scheduler.rows import Rows
from batchgen.engine.step import Longs

Floats = NDArray[np.float64]

# Before any row has ended, assume that about half of them stop whenever the output doubles. Trusting max_tokens
# instead would run a handful of rows at a time when it is generous, which costs more than preempting some.
PRIOR_HAZARD, PRIOR_ROWS = 0.3, 2.0


class Forecast:
    def __init__(self, num_slots: int, max_context: int) -> None:
        self._num_slots = num_slots
        # Output lengths fall in bins, two to a doubling.
        self._edges = np.append(0, 64 * 2 ** (np.arange(2 * max_context.bit_length()) / 2))
        self._stopped = np.zeros(len(self._edges))
        self._cut_off = np.zeros(len(self._edges))
        # Steps from now. Use is bounded for each stretch between two of these.
        self._horizons = np.unique(np.append(0, np.geomspace(4, max_context + 4, 40).astype(np.int64)))
        self.begin_step(Rows.none())

    def observe(self, num_outputs: Longs, stopped: NDArray[np.bool_]) -> None:
        """Learn from rows that could stop early, and have ended."""
        self._stopped += self._histogram(num_outputs[stopped])
        self._cut_off += self._histogram(num_outputs[~stopped])

    def begin_step(self, rows: Rows) -> None:
        self._rows = rows
        self._certain_room = self._num_slots - int((rows.max_length - rows.shared).sum())
        self._admitted: list[tuple[int, int, int, bool]] = []
        self._room: Floats | None = None  # [stretches] worked out only if the worst case does not fit
        self._shapes: dict[tuple[int, int, bool], tuple[Floats, Floats]] = {}

    def reserve(self, slots: int, age: int, steps: int, can_stop: bool) -> bool:
        """Book a row that holds `slots`, has `age` outputs and may add `steps` more, if it is likely to fit."""
        self._certain_room -= slots + steps
        if self._certain_room >= 0:
            self._admitted.append((slots, age, steps, can_stop))
            return True
        if self._room is None:
            self._room = self._expected_room()
        if (age, steps, can_stop) not in self._shapes:
            alive, growth = self._future(np.array([age]), np.array([steps]), np.array([can_stop]))
            self._shapes[age, steps, can_stop] = alive[0], growth[0]
        alive, growth = self._shapes[age, steps, can_stop]
        demand = alive * slots + growth
        fits = not (demand > self._room).any()
        self._room = np.maximum(self._room - demand, 0)
        return fits

    def _expected_room(self) -> Floats:
        rows = self._rows
        running = rows.length - rows.shared, rows.length - rows.prompt_length, rows.max_length - rows.length
        admitted = np.array(self._admitted, np.int64).reshape(-1, 4).T
        slots, ages, steps, can_stop = np.hstack([[*running, rows.can_stop], admitted])
        # Kaplan-Meier: a row is evidence for the bins that it has left, and for the one in which it stopped.
        ended_in = self._stopped + self._cut_off + self._histogram(ages[can_stop > 0])
        passed = ended_in.sum() - ended_in.cumsum()
        hazard = (self._stopped + PRIOR_HAZARD * PRIOR_ROWS) / (self._stopped + passed + PRIOR_ROWS)
        self._log_survival = np.append(0, np.log1p(-hazard[:-1]).cumsum())  # at each edge
        alive, growth = self._future(ages, steps, can_stop > 0)
        return np.maximum(self._num_slots - (alive * slots[:, None] + growth).sum(0), 0)

    def _future(self, ages: Longs, steps: Longs, can_stop: NDArray[np.bool_]) -> tuple[Floats, Floats]:
        """[rows, stretches] the chance that a row runs, and the slots that it is expected to have added."""
        alive = (self._horizons[:-1] < steps[:, None]).astype(np.float64)
        if can_stop.any():
            distinct, which = np.unique(ages[can_stop], return_inverse=True)
            log_survival = np.interp(distinct[:, None] + self._horizons[:-1], self._edges, self._log_survival)
            alive[can_stop] *= np.exp(log_survival - log_survival[:, :1])[which]
        return alive, alive * np.minimum(steps[:, None], self._horizons[1:])

    def _histogram(self, num_outputs: Longs) -> Longs:
        return np.bincount(self._edges.searchsorted(num_outputs, "right") - 1, minlength=len(self._edges))
