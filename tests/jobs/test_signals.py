import json
import os
import signal
import time

import pytest

from tests.jobs.launch import SLOW, Job, ended


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path, rows=2000)


@pytest.mark.parametrize(
    ("number", "send"),
    [(signal.SIGTERM, os.killpg), (signal.SIGUSR1, os.kill), (signal.SIGINT, os.killpg)],
    ids=["SIGTERM to every process", "SIGUSR1", "Ctrl-C"],
)
def test_a_signal_commits_and_exits_75(job, number, send):
    with job.started("--commit-every", 600, **SLOW) as process:
        job.wait_until(lambda: job.samples_submitted)
        time.sleep(1.5)
        assert not job.results()
        send(process.pid, number)
        send(process.pid, number)  # an impatient second one must not spoil the commit
        assert number.name in ended(process, 75)
    assert 0 < len(job.results()) < job.size
    assert json.loads(job.command("status", job.output, "--json").stdout)["state"] == "stopped"
    job.resume()


@pytest.mark.parametrize("stuck", ["load_seconds", "step_seconds"])
def test_a_signal_waits_neither_for_the_model_nor_for_long_rows(job, stuck):
    with job.started(**{stuck: 3600}) as process:
        job.wait_until(lambda: list(job.output.glob("_batchgen/manifest-*")))
        time.sleep(0.5)
        process.terminate()
        assert "SIGTERM" in ended(process, 75)


def test_max_runtime_commits_and_exits_75(job):
    assert "--max-runtime" in job.run("--max-runtime", 5, "--commit-every", 600, code=75, **SLOW)
    assert 0 < len(job.results()) < job.size
    job.resume("--max-runtime", "1h")


def test_a_signal_to_one_job_leaves_its_neighbour_running(job, tmp_path_factory):
    other = Job(tmp_path_factory.mktemp("other"), rows=60)
    with job.started(**SLOW) as signalled, other.started(**SLOW) as neighbour:
        job.wait_for_a_part()
        signalled.send_signal(signal.SIGUSR1)
        ended(signalled, 75)
        ended(neighbour, 0)
    other.complete_results()
