"""Signals, deaths and other faults, tried on real processes."""

import random
import sys
import time

import psutil
import pytest

if sys.platform != "linux":
    pytest.skip("needs Linux's signals and limits", allow_module_level=True)

from faults import FAULTS, running
from helpers import write_voices
from kills import kill_a_finetune, kill_a_vocoder


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_a_fault_loses_nothing(corpus, tmp_path, fault):
    fault(corpus, tmp_path / "run", random.Random(0))


def test_a_vocoder_survives_kills_and_hangups(corpus, tmp_path):
    assert len(kill_a_vocoder(corpus, tmp_path / "run", 1, random.Random(0))) == 2


def test_a_fine_tune_survives_a_signal_in_each_stage(voice_run, tmp_path):
    data = write_voices(tmp_path / "speaker", speakers=("anna", "dora"))
    assert len(kill_a_finetune(voice_run, data, tmp_path / "run", 1, random.Random(0))) == 8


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
