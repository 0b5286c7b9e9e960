import contextlib

import numpy as np
import pytest

from batchgen.engine.request import EngineOptions, Finish, Requests, Sampling
from batchgen.jobs.dispatcher import Dispatcher
from batchgen.jobs.engine_process import EngineProcess
from tests import standin

LENGTH = 150


@pytest.mark.parametrize("is_stale", [True, False])
def test_only_a_stop_that_answers_the_second_attempt_ends_it(is_stale):
    variables = standin.environment(step_seconds=0.01)
    first, second = engines = [EngineProcess(EngineOptions("any"), standin.StandIn, variables) for _ in range(2)]
    with contextlib.closing(first), contextlib.closing(second):
        dispatcher = Dispatcher(lambda _: engines, None)
        prompt, one = np.array([5, 6], np.int32), np.zeros(1, np.int64)
        dispatcher.submit(Requests(one, prompt, np.array([0, 2]), one, [Sampling(LENGTH, watched=True)], [range(1)]))
        while not first.counters.steps:
            dispatcher.step()
        before_the_death = dispatcher.counters.steps
        first._process.kill()
        while not second.counters.steps:
            dispatcher.step()
        dispatcher.stop([(0, 0)], before_the_death if is_stale else dispatcher.counters.steps)
        while dispatcher.busy:
            results = dispatcher.step()
    expected = (Finish.LENGTH, True) if is_stale else (Finish.STOP, False)
    assert (results.finishes[-1], len(results.tokens) == LENGTH) == expected
