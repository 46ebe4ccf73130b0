"""Signals and deaths, tried on real processes."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from helpers import ROOT, TINY, assert_identical, stored, train
from tenuto import checkpoint
from tenuto.logs import read_metrics

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


@contextmanager
def training(corpus, run, *overrides):
    """An endless run with a worker, in a process group of its own, once it is past step 4."""
    command = [ROOT / "train.py", TINY, "--data", corpus, "--out", run, "--device", "cpu", "--steps", 10**6]
    command = [sys.executable, *map(str, command), "data.workers=1", *overrides]
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            deadline = time.monotonic() + 180
            while not any(line["step"] > 4 for line in read_metrics(run)):
                assert process.poll() is None, process.stderr.read()
                assert time.monotonic() < deadline
                time.sleep(0.05)
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def assert_resumes_exactly(corpus, run):
    steps = max(checkpoint.numbered(run)) + 3
    resumed, unbroken = train(corpus, run, steps=steps), train(corpus, run.with_name("unbroken"), steps=steps)
    assert_identical(stored(resumed)["state"], stored(unbroken)["state"])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first(corpus, tmp_path, number):
    run = tmp_path / "run"
    with training(corpus, run, "train.save_every=100000", "train.validate_every=100000") as process:
        os.killpg(process.pid, number)  # to the workers too, as a terminal or a scheduler sends it
        _, errors = process.communicate(timeout=120)
    assert process.returncode == 128 + number
    assert "Traceback" not in errors
    assert max(checkpoint.numbered(run)) == max(line["step"] for line in read_metrics(run)) > 4
    assert not (run / "checkpoints/final.pt").exists()
    assert_resumes_exactly(corpus, run)


def test_a_killed_run_leaves_no_worker_and_resumes(corpus, tmp_path):
    with training(corpus, tmp_path / "run", "train.save_every=1") as process:
        assert psutil.Process(process.pid).children()
        process.kill()
        process.communicate(timeout=60)  # returns only once the workers, which share the pipe, are gone too
    assert_resumes_exactly(corpus, tmp_path / "run")


def test_a_killed_worker_ends_the_run_with_a_checkpoint(corpus, tmp_path):
    run = tmp_path / "run"
    with training(corpus, run, "train.save_every=100000", "train.validate_every=100000") as process:
        (worker,) = (child for child in psutil.Process(process.pid).children() if "spawn_main" in str(child.cmdline()))
        worker.kill()
        _, errors = process.communicate(timeout=120)
    assert process.returncode == 1
    assert "error: A loader worker died" in errors
    assert max(checkpoint.numbered(run)) > 4
