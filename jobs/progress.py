"""What a job says while it runs, on standard error."""

import contextlib
import sys
import time

from tqdm import tqdm

from batchgen.engine.request import Counters

_LINE_SECONDS = 10.0, 60.0  # between plain lines, in the first ten minutes and after


class Console:
    def __init__(self, quiet: bool) -> None:
        self.quiet = quiet

    def say(self, text: str) -> None:
        if not self.quiet:
            self.warn(text)

    def warn(self, text: str) -> None:
        with contextlib.suppress(OSError):  # a closed terminal must not cost the job its last commit
            tqdm.write(text, file=sys.stderr, nolock=True)


class Progress:
    """A bar on a terminal, and plain lines in a log. Its clock starts at the first `show`."""

    def __init__(self, console: Console, silent_seconds: float = 0.0) -> None:
        self._console, self._silent_seconds = console, silent_seconds
        self._total = self._before = 0
        self._bar: tqdm | None = None
        self._started: float | None = None
        self._last_line = 0.0

    def set_size(self, rows: int, rows_left: int) -> None:
        self._total, self._before = rows, rows - rows_left

    def show(self, rows: int, counters: Counters) -> None:
        """`rows` counts this run's."""
        if self._console.quiet:
            return
        self._started = self._started or time.monotonic()
        elapsed = time.monotonic() - self._started
        if elapsed < self._silent_seconds:
            return
        done = min(self._before + rows, self._total)
        speed = (  # `prompt_tokens` would count the prompts that are only waiting
            f"tokens/s: {counters.computed_prompt_tokens / max(elapsed, 0.1):,.0f} prefill, "
            f"{counters.output_tokens / max(elapsed, 0.1):,.0f} out"
        )
        if sys.stderr.isatty():
            if self._bar is None:
                self._bar = tqdm(
                    total=self._total, initial=self._before, unit=" rows", smoothing=0, miniters=0, dynamic_ncols=True
                )
            self._bar.set_postfix_str(speed, refresh=False)
            self._bar.update(done - self._bar.n)
        elif elapsed - self._last_line >= _LINE_SECONDS[elapsed > 600]:
            self._last_line = elapsed
            left = tqdm.format_interval(elapsed * (self._total - done) / rows) if rows else "?"
            self._console.say(f"{done:,} of {self._total:,} rows, {speed}, {left} left")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
