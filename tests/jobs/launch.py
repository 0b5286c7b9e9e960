"""A small job on the stand-in engine, for tests that interrupt the real command line and look at what it left."""

import contextlib
import json
import os
import random
import signal
import subprocess
import time

import pandas as pd

from tests import standin

SAMPLES = 2
UNCACHED = {"use_listings_cache": False}  # with options, pandas reads a URL through fsspec, as batchgen does
SLOW = {"batch": 4, "step_seconds": 0.05}  # knobs with which a run lasts until it is interrupted


class Job:
    def __init__(self, folder, rows=300):
        self.folder, self.input, self.output = folder, folder / "in", folder / "out"
        self.model = standin.save_shape(folder / "model")
        self.prompts = {}  # by source and row
        self._log = folder / "engine.log"
        (folder / "in").mkdir()
        self.add_file("a.jsonl", rows)
        self.add_file("b.jsonl", rows)

    def add_file(self, name, rows):
        chance, path = random.Random(name), self.folder / "in" / name
        prompts = [[chance.randrange(3, standin.VOCABULARY) for _ in range(chance.randint(3, 30))] for _ in range(rows)]
        lines = [json.dumps({"id": f"{name}:{row}", "prompt_token_ids": ids}) for row, ids in enumerate(prompts)]
        path.write_text("".join(f"{line}\n" for line in lines))
        os.utime(path, (time.time() - 3600,) * 2)  # or a run would first wait to see whether it still grows
        self.prompts |= {(name, row): prompt for row, prompt in enumerate(prompts)}

    def arguments(self, *more):
        sampling = ["-n", SAMPLES, "--temperature", 1]
        return ["run", self.input, "-o", self.output, "--model", self.model, *sampling, "--commit-every", 0.05, *more]

    @contextlib.contextmanager
    def started(self, *more, launcher=standin.command, **knobs):
        self._log.write_text("")
        with subprocess.Popen(
            launcher(*self.arguments(*more)),
            env=standin.environment(log=self._log, **knobs),
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        ) as process:
            self._process = process
            try:
                yield process
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)

    def run(self, *more, code=0, **knobs):
        with self.started(*more, **knobs) as process:
            return ended(process, code)

    def command(self, *arguments, code=0):
        done = subprocess.run(
            standin.command(*arguments), env=standin.environment(), cwd=self.folder, capture_output=True, text=True
        )
        assert done.returncode == code and "Traceback" not in done.stderr, done.stderr
        return done

    @property
    def engine_started(self):
        """In the last run."""
        return self._log.read_text().startswith("start")

    @property
    def samples_submitted(self):
        """In the last run."""
        return sum(int(line.split()[2]) for line in self._log.read_text().splitlines()[1:])

    @property
    def size(self):
        return len(self.prompts) * SAMPLES

    def wait_until(self, condition):
        """While the last run that was started goes on."""
        deadline = time.monotonic() + 60
        while not condition():
            assert self._process.poll() is None, self._process.stdout.read()
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def wait_for_a_part(self):
        self.wait_until(lambda: list(self.output.glob("part-*.parquet")))

    def results(self):
        """By key, read as a user would. No key may come twice."""
        local = "://" not in str(self.output)
        if local and not self.output.exists():
            return {}
        rows = pd.read_parquet(self.output, storage_options=None if local else UNCACHED).to_dict("records")
        results = {
            (row["source"], row["row"], row["sample"]): (
                row["id"],
                None if row["finish_reason"] == "error" else list(row["output_token_ids"]),
            )
            for row in rows
        }
        assert len(results) == len(rows)
        return results

    def complete_results(self):
        """Each row and sample must be there, with its own id."""
        results = self.results()
        expected = {(name, row, sample): f"{name}:{row}" for name, row in self.prompts for sample in range(SAMPLES)}
        assert {key: row_id for key, (row_id, _) in results.items()} == expected
        return results

    def resume(self, *more, **knobs):
        """The same command must keep what is committed, and do exactly the rest."""
        retried = "--retry-errors" in more
        kept = {key: result for key, result in self.results().items() if not (retried and result[1] is None)}
        self.run(*more, **knobs)
        assert self.samples_submitted == self.size - len(kept)
        results = self.complete_results()
        assert {key: results[key] for key in kept} == kept
        return results


def ended(process, code):
    """What the run printed. The pipe closes only once the engine's process has gone too."""
    printed = process.communicate(timeout=120)[0]
    assert process.returncode == code and "Traceback" not in printed, printed
    return printed
