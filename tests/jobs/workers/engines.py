"""Stand-in engines that tests of several workers can tell apart, slow down and kill."""

import os
import signal
import time
from dataclasses import replace

import numpy as np

from tests import standin

POISON = [999, 998, 997]


def is_first(name):
    """True for one engine of a job only."""
    try:
        os.mkdir(os.path.join(os.environ["STANDIN_FOLDER"], name))
    except FileExistsError:
        return False
    return True


class Named(standin.StandIn):
    def __init__(self, options):
        super().__init__(options)
        self.info = replace(self.info, device=f"{options.device}={os.environ['CUDA_VISIBLE_DEVICES']}")


class OneDies(standin.StandIn):
    """With rows ended, rows half sampled and rows half reported."""

    def step(self):
        if self.counters.steps == 12 and is_first("died"):
            time.sleep(0.2)  # so that its reports arrive, and are answered with stops
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step()


class OneCannotStart(standin.StandIn):
    def __init__(self, options):
        if is_first("failed"):
            raise standin.EngineError("the model leaves no memory for its KV cache")
        super().__init__(options)


class NoneCanStart(standin.StandIn):
    def __init__(self, options):
        raise standin.EngineError("the model leaves no memory for its KV cache")


class OneInHalfPrecision(standin.StandIn):
    def __init__(self, options):
        super().__init__(replace(options, dtype="float16") if is_first("half") else options)


class Poisoned(standin.StandIn):
    def _advance(self, number, prompt, *rest):
        if np.array_equal(prompt, POISON):
            raise standin.EngineError("the GPU failed: an illegal memory access was encountered")
        return super()._advance(number, prompt, *rest)
