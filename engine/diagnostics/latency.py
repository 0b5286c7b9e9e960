"""The time of one prefill and of one decode step."""

import time

import numpy as np

from batchgen.engine.diagnostics.synthetic import complete
from batchgen.engine.loop import Loop
from batchgen.engine.request import EngineError

DECODE_STEPS = 32


def measure_latency(loop: Loop, batch: int, length: int) -> dict[str, float]:
    """Milliseconds for `batch` unrelated prompts of `length` tokens. A large prefill takes several steps."""
    limits = loop.device.limits
    if batch > limits.max_rows or batch * (length + DECODE_STEPS + 2) > limits.num_slots:
        raise EngineError(
            f"{batch} rows of {length} tokens exceed {limits.max_rows} rows or {limits.num_slots} KV tokens"
        )
    prompts = np.random.default_rng(0).integers(limits.vocab_size, size=(batch, length)).tolist()

    def timed(max_tokens: int) -> tuple[float, int]:
        start, steps = time.perf_counter(), loop.counters.steps
        complete(loop, prompts, max_tokens)
        return 1000 * (time.perf_counter() - start), loop.counters.steps - steps

    for _ in range(2):  # the first round warms up
        loop.reset()
        prefill, prefill_steps = timed(1)
    # The prompts are cached now. The difference of two runs leaves out the time to admit them.
    (short, short_steps), (long, long_steps) = timed(1), timed(DECODE_STEPS + 1)
    decode = (long - short) / max(long_steps - short_steps, 1)
    return {"prefill_ms": prefill, "prefill_steps": prefill_steps, "decode_step_ms": decode}
