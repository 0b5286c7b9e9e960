"""Whatever ends a run, the same command finishes the job. `KILL_SEEDS=25` makes it a hundred kills."""

import os
import random
import resource
import signal
import sys
import time

import pytest

from tests.jobs.launch import SLOW, Job, ended

# Python reports each file operation before it happens, so a kill can land between any two steps of a commit.
DIE_AT_A_FILE_OPERATION = """
import itertools, os, runpy, sys
text, number, count = sys.argv.pop(1), int(sys.argv.pop(1)), itertools.count(1)
def hook(event, arguments):
    if event in ("open", "os.link", "os.rename", "os.remove") and text in str(arguments[0]) and next(count) == number:
        os.kill(os.getpid(), 9)
sys.addaudithook(hook)
runpy.run_module("tests.standin", run_name="__main__")
"""


def dying_at(text, number):
    return lambda *arguments: [sys.executable, "-c", DIE_AT_A_FILE_OPERATION, text, str(number), *map(str, arguments)]


def kill(job, moment, chance, *more, **knobs):
    before = job.results()
    if moment == "any":
        with job.started(*more, **SLOW, **knobs) as process:
            time.sleep(chance.uniform(0, 2))
            chance.choice([os.kill, os.killpg])(process.pid, signal.SIGKILL)
            ended(process, -signal.SIGKILL)
    else:
        launcher = dying_at("/.part-" if moment == "commit" else "/out/", chance.randint(1, 20))
        job.run(*more, launcher=launcher, code=-signal.SIGKILL, **SLOW, **knobs)
    assert before.keys() <= job.results().keys()


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("undisturbed"), rows=500).resume()


@pytest.mark.parametrize("seed", range(int(os.environ.get("KILL_SEEDS", 2))))
def test_kills_lose_and_repeat_nothing(tmp_path, undisturbed, seed):
    job, chance = Job(tmp_path, rows=500), random.Random(seed)
    other = ["any", "any file operation"]
    for moment in chance.sample(["commit", other[seed % 2]], 2):
        kill(job, moment, chance, fail_every=3)
    assert any(tokens is None for _, tokens in job.resume(fail_every=3).values())

    for moment in chance.sample(["commit", other[1 - seed % 2]], 2):
        kill(job, moment, chance, "--retry-errors")
    assert job.resume("--retry-errors") == undisturbed
    assert not list(job.output.glob(".*"))


def test_a_kill_during_overwrite_leaves_a_job_that_resumes(tmp_path):
    job = Job(tmp_path)
    expected = job.resume(fail_every=3)
    job.run("--overwrite", launcher=dying_at("/out/part-", 2), code=-signal.SIGKILL)
    assert job.resume(fail_every=3) == expected


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_disk_that_takes_no_more_ends_the_run_with_a_message(tmp_path):
    job = Job(tmp_path)
    with job.started(**SLOW) as process:
        job.wait_for_a_part()
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (100, 100))  # writes are now cut short, as on a full disk
        printed = ended(process, 1)
    assert f"Cannot write {job.output}/part-" in printed and "the same command resumes" in printed
    assert 0 < len(job.results()) < job.size
    job.resume()
