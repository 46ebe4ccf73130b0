"""Live tensor bytes depend on neither the epoch nor the data. The counts are exact, so nothing here is timed."""

import gc

import pytest
import soundfile
import torch

from helpers import train
from tenuto import cli
from tenuto.data.synthetic import babble
from tenuto.inference import vocoder as inference
from tenuto.memory.usage import LiveTensors
from tenuto.speedups.gan import FastGAN
from tenuto.training.monitor import Monitor


@pytest.fixture(autouse=True)
def no_garbage_collector():
    """A tensor that only the cycle collector would free is a leak too: nothing says when it runs."""
    gc.disable()
    yield
    gc.enable()


def assert_level_across_epochs(corpus, out, monkeypatch):
    readings, validated = [], Monitor.validated

    def read(*arguments):
        readings.append((tensors.live, tensors.peak))
        tensors.peak = 0
        validated(*arguments)

    monkeypatch.setattr(Monitor, "validated", read)
    with LiveTensors() as tensors:
        train(corpus, out, "train.validate_every=2", "train.save_every=2", "train.ema=0.9", steps=12, batch_size=5)
    settled = readings[2:]  # the first epoch creates the optimisers' moments
    assert len(settled) == 5
    assert len(set(settled)) == 1, f"tensor bytes changed between epochs: {settled}"


def test_memory_is_level_across_epochs_validations_and_saves(corpus, tmp_path, monkeypatch):
    assert_level_across_epochs(corpus, tmp_path / "run", monkeypatch)


@pytest.mark.parametrize(
    ("owner", "method"), [(FastGAN, "__call__"), (inference, "checked")], ids=["step", "validation"]
)
def test_that_check_fails_on_a_planted_leak(corpus, tmp_path, monkeypatch, owner, method):
    hoard, original = [], getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments: hoard.append(original(*arguments)) or hoard[-1])
    with pytest.raises(AssertionError, match="changed between epochs"):
        assert_level_across_epochs(corpus, tmp_path / "run", monkeypatch)


@pytest.mark.parametrize("work", ["validate", "vocode"])
def test_a_long_clip_needs_no_more_than_a_short_one(corpus, model, tmp_path, work):
    peaks = []
    for seconds in (25, 100):
        clip = tmp_path / f"{seconds}.wav"
        soundfile.write(clip, babble(0, seconds, 8000), 8000)
        with LiveTensors() as tensors:
            if work == "validate":
                train(corpus, tmp_path / f"run{seconds}", validation=clip, steps=1)
            else:
                assert cli.main(["vocode", str(model), str(clip), "-o", str(tmp_path / "out.wav"), "--device=cpu"]) == 0
        peaks.append(tensors.peak)
    assert peaks[1] <= 1.05 * peaks[0]


def test_the_counter_follows_storages():
    with LiveTensors() as tensors:
        first = torch.zeros(1000)
        view, second = first[:10], first + 1
        del first, second
        assert (tensors.live, tensors.peak) == (4000, 8000)
        del view
    assert tensors.live == 0
