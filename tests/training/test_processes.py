"""Signals, deaths and other faults, tried on real processes."""

import random
import sys
import time

import psutil
import pytest

if sys.platform != "linux":
    pytest.skip("needs Linux's signals and limits", allow_module_level=True)

from faults import FAULTS, running


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_a_fault_loses_nothing(corpus, tmp_path, fault):
    fault(corpus, tmp_path / "run", random.Random(0))


def test_a_killed_run_leaves_no_worker(corpus, tmp_path):
    with running(corpus, tmp_path / "run", "data.workers=1") as job:
        children = psutil.Process(job.process.pid).children()
    assert children

    def lives(child):
        try:
            return child.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 60
    while any(map(lives, children)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
