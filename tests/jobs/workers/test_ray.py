"""`--ray` on a real cluster of two nodes."""

import importlib.util
import ipaddress
import os
import socket
import subprocess
import sys
import tempfile
import time

import psutil
import pytest

from tests import standin
from tests.engine.tiny import save_tiny_model
from tests.jobs.launch import Job, ended
from tests.jobs.workers import engines, ray_cluster

HAS_RAY = bool(importlib.util.find_spec("ray"))


@pytest.fixture(scope="module")
def cluster():
    if not HAS_RAY:
        pytest.skip("needs Ray")
    # pytest's own folders are too deep for the names of Ray's sockets.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, pytest.MonkeyPatch.context() as patch:
        for name, value in (ray_cluster.VARIABLES | {"RAY_TMPDIR": folder}).items():
            patch.setenv(name, value)
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        environment = standin.environment(batch=4, step_seconds=0.02)
        with subprocess.Popen([sys.executable, "-m", ray_cluster.__name__], env=environment, **pipes) as process:
            process.address = process.stdout.readline().strip()
            yield process


def processes(cluster):
    return psutil.Process(cluster.pid).children(recursive=True)


def workers(cluster):
    found = []
    for process in processes(cluster):
        try:
            found += [process] if "batchgen.jobs.worker" in process.cmdline() else []
        except psutil.NoSuchProcess:
            continue
    return found


def wait_until_free(cluster):
    """A job that has ended, in whatever way, must leave no worker on the cluster."""
    deadline = time.monotonic() + 30
    while workers(cluster):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_real_engines_give_the_rows_of_one_process(cluster, run_job, write_input, tmp_path):
    save_tiny_model(tmp_path / "model", num_hidden_layers=1)
    path = write_input("in.jsonl", [{"prompt_token_ids": [3 + n % 7] * 9 + [n + 3]} for n in range(40)])
    options = path, "--device", "cpu", "--max-tokens", 8, "--kv-tokens", 2000, "--temperature", 1, "-n", 2
    how = {"model": tmp_path / "model", "engine": None}
    outcome = run_job(*options, "--ray", cluster.address, **how)
    assert outcome.rows == run_job(*options, output="single", **how).rows and "2 x cpu" in outcome.text
    wait_until_free(cluster)


def test_an_actor_killed_mid_run_loses_no_row(cluster, tmp_path):
    job = Job(tmp_path, rows=200)
    job.run()
    expected = job.complete_results()
    job.output = tmp_path / "on ray"
    with job.started("--ray", cluster.address) as process:
        job.wait_for_a_part()
        one, other = (worker.parent() for worker in workers(cluster))
        assert one.parent() != other.parent()  # two nodes
        servers = [server for each in (one, other, one.parent(), other.parent()) for server in each.net_connections()]
        assert servers and all(is_loopback(server.laddr.ip) for server in servers)
        os.kill(one.pid, 9)
        assert "unfinished rows go to the other 1: Ray lost" in ended(process, 0)
    assert job.complete_results() == expected
    wait_until_free(cluster)


def test_an_engine_is_given_its_nodes_gpu_and_no_more_are_waited_for(cluster, run_job, write_input):
    path = write_input("in.jsonl", [{"prompt_token_ids": [5, 6]}])
    assert "2 x cuda=0" in run_job(path, "--ray", cluster.address, engine=engines.Named).text
    outcome = run_job(path, "--ray", cluster.address, "--gpus", 3, output="other")
    assert outcome.code == 1 and "the job needs 3" in outcome.text


def test_no_cluster_or_no_ray_is_a_message(run_job, write_input):
    path = write_input("in.jsonl", [{"prompt_token_ids": [5, 6]}])
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        outcome = run_job(path, "--ray", f"127.0.0.1:{unheard.getsockname()[1]}")
    code, message = (1, "cannot join the Ray cluster") if HAS_RAY else (2, "batchgen[ray]")
    assert outcome.code == code and message in outcome.text
