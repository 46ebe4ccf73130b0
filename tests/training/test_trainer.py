"""Whole runs: what they leave, and how they resume."""

import errno
import math
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from filelock import FileLock
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tenuto
from helpers import GENERATORS, TINY, assert_identical, stored, train
from tenuto.cli import main
from tenuto.data.synthetic import babble
from tenuto.runtime.messages import RunError, TenutoError
from tenuto.speedups.gan import FastGAN
from tenuto.training.logs import read_metrics
from tenuto.training.validation import Validator


def checkpoints(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def logged(run, key):
    return {line["step"]: line[key] for line in read_metrics(run) if key in line}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def poison(monkeypatch, steps):
    step = FastGAN.__call__
    monkeypatch.setattr(
        FastGAN,
        "__call__",
        lambda gan, batch, n, rate: step(gan, batch * (math.nan if n + 1 in steps else 1), n, rate),
    )


@pytest.mark.parametrize("generator", ["hifigan", "vocos with prior"])
def test_it_learns(corpus, tmp_path, generator):
    train(corpus, tmp_path / "run", *GENERATORS[generator], "train.validate_every=40", steps=40)
    errors = logged(tmp_path / "run", "val/mel")
    assert errors[40] < 0.8 * errors[0]


def test_what_a_run_shows(corpus, tmp_path, capsys):
    run, data = tmp_path / "run", contents(corpus)
    train(corpus, run)
    printed = capsys.readouterr().out
    assert all(
        fact in printed for fact in ("10 clips", "hifigan", "(mpd)", "(msd)", "cpu", "fp32", "Finished at step 6")
    )
    assert contents(corpus) == data

    assert logged(run, "epoch") == {0: 0, 2: 1, 4: 2, 6: 2}
    assert logged(run, "learning_rate") == pytest.approx({2: 2e-3, 4: 2e-3 * 0.99, 6: 2e-3 * 0.99})
    assert list(logged(run, "val/mel")) == [0, 4, 6]
    line = next(line for line in read_metrics(run) if "loss/mel" in line)
    measured = {f"loss/{name}" for name in ("mel", "adversarial", "feature_matching", "discriminator")}
    measured |= {"grad_norm/generator", "grad_norm/discriminator", "learning_rate", "loss_scale"}
    measured |= {"time/step", "time/loader", "memory/resident_mib"}
    assert all(line[name] > 0 for name in measured)

    board = EventAccumulator(str(run / "tensorboard")).Reload().Tags()
    accuracies = {f"accuracy/{name}" for name in ("mpd0", "mpd1", "msd0", "msd1")}
    assert set(board["scalars"]) == {*measured, *accuracies, "val/mel", "skipped"}
    assert (len(board["audio"]), len(board["images"])) == (2, 1)
    (sample,) = (run / "samples/step_00000006").iterdir()
    real = soundfile.read(run / "samples/real" / sample.name)[0]
    np.testing.assert_allclose(soundfile.read(sample)[0], tenuto.load(run, "cpu").vocode(real), atol=2e-3)


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["train.precision=fp16", "train.ema=0.9", "train.micro_batch=3", "train.reconstruction_steps=3"],
        [*GENERATORS["vocos with prior"], "train.precision=bf16", "discriminators.mpd=null", "discriminators.msd=null"],
    ],
)
def test_a_resumed_run_is_bit_identical(corpus, tmp_path, overrides):
    unbroken = train(corpus, tmp_path / "unbroken", *overrides, steps=9)
    for steps in (2, 3, 7, 9):  # within an epoch and at the end of one
        resumed = train(corpus, tmp_path / "resumed", *overrides, steps=steps)
    assert_identical(stored(resumed)["state"], stored(unbroken)["state"])


def test_the_last_few_the_best_and_the_final_are_kept(corpus, tmp_path, monkeypatch):
    errors = iter([5, 3, 4, math.nan, 4])
    monkeypatch.setattr(Validator, "__call__", lambda *_: {"val/mel": next(errors)})
    run = tmp_path / "run"
    train(corpus, run, "train.validate_every=2", "train.save_every=1", "train.keep_checkpoints=2", steps=7)
    assert checkpoints(run) == ["best.pt", "final.pt", "step_00000006.pt", "step_00000007.pt"]
    best, final = stored(run / "checkpoints/best.pt"), stored(run / "checkpoints/final.pt")
    assert (best["progress"]["step"], final["progress"]["step"], final["format_version"]) == (2, 7, 5)
    assert logged(run, "val/mel")[6] is None


def test_changed_options_are_applied_and_reported(corpus, tmp_path, capsys):
    run = tmp_path / "run"
    train(corpus, run, steps=2)
    final = train(corpus, run, "optimizer.learning_rate=1e-9", "train.ema=0.9", "train.precision=fp16", batch_size=2)
    printed = capsys.readouterr().out
    for report in ("Resuming at step 2", "learning_rate: 0.002 -> 1e-09", "batch_size: 4 -> 2", "ema: null -> 0.9"):
        assert report in printed
    start, end = stored(run / "checkpoints/step_00000002.pt")["state"], stored(final)["state"]
    torch.testing.assert_close(end["average"], start["generator"], rtol=0, atol=1e-6)  # the tiny rate took effect


@pytest.mark.parametrize("change", ["audio.fmax=3000", "model.channels=32", "discriminators.msd=null"])
def test_changed_networks_are_refused(corpus, tmp_path, change):
    train(corpus, tmp_path / "run", steps=1)
    before = contents(tmp_path / "run")
    with pytest.raises(TenutoError, match=change.split("=")[0]):
        train(corpus, tmp_path / "run", change)
    assert contents(tmp_path / "run") == before


def test_a_run_keeps_its_held_out_clips_as_files_are_added(corpus, tmp_path, capsys):
    run = corpus / "run"  # and never trains on its own samples
    before = stored(train(corpus, run, steps=2))["progress"]["held_out"]
    for number in range(60):
        shutil.copy(corpus / "babble_000.wav", corpus / f"new_{number}.wav")
    assert stored(train(corpus, run))["progress"]["held_out"] == before
    printed = capsys.readouterr().out
    assert "training clips have changed" in printed
    assert f"{71 - len(before)} clips" in printed


def test_audio_that_was_rewritten_is_reported_on_resume(corpus, tmp_path, capsys):
    held_out = stored(train(corpus, tmp_path / "run", steps=1))["progress"]["held_out"]
    path = next(path for path in corpus.iterdir() if path.name not in held_out)
    path.write_bytes(path.read_bytes())
    train(corpus, tmp_path / "run", steps=1)
    assert "changed" not in capsys.readouterr().out
    for each in (path, corpus / held_out[0]):
        soundfile.write(each, soundfile.read(each)[0][::-1], 8000)
    train(corpus, tmp_path / "run", steps=1)
    printed = capsys.readouterr().out
    assert "audio of some training clips has changed" in printed
    assert "validation clips have changed" in printed


def test_one_short_clip_trains(tmp_path, capsys):
    soundfile.write(tmp_path / "only.wav", babble(0, 0.02, 8000), 8000)
    train(tmp_path / "only.wav", tmp_path / "run", steps=2)
    printed = capsys.readouterr()
    assert "too few clips" in printed.err
    assert "1 padded with silence" in printed.out
    assert logged(tmp_path / "run", "skipped") == {2: 0}


@pytest.mark.parametrize("damage", [lambda raw: raw[:5000], lambda raw: raw[:90000] + bytes(9000) + raw[99000:]])
def test_a_damaged_checkpoint_is_passed_over(corpus, tmp_path, capsys, damage):
    run = tmp_path / "run"
    expected = stored(train(corpus, run))["state"]
    newest = run / "checkpoints/step_00000006.pt"
    newest.write_bytes(damage(newest.read_bytes()))
    with (run / "metrics.jsonl").open("a", encoding="utf-8") as file:
        file.write('{"step": 7, "ep')
    assert_identical(stored(train(corpus, run))["state"], expected)
    assert "step_00000006.pt is damaged; going back to step_00000004.pt" in capsys.readouterr().err
    assert [line["step"] for line in read_metrics(run)] == [0, 2, 4, 4, 6, 6]


def test_a_run_never_restarts_over_damaged_checkpoints(corpus, tmp_path):
    train(corpus, tmp_path / "run", steps=1)
    for path in (tmp_path / "run/checkpoints").iterdir():
        path.write_bytes(b"")
    with pytest.raises(TenutoError, match="Every checkpoint"):
        train(corpus, tmp_path / "run")


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_loading_runs_no_code_and_knows_its_version(model, tmp_path):
    content = stored(model / "checkpoints/final.pt")
    torch.save(content | {"extra": Touch(tmp_path / "ran")}, tmp_path / "code.pt")
    torch.save(content | {"format_version": 6}, tmp_path / "newer.pt")
    assert tenuto.load(tmp_path / "code.pt").sample_rate == 8000
    assert not (tmp_path / "ran").exists()
    with pytest.raises(TenutoError, match="format version 6"):
        tenuto.load(tmp_path / "newer.pt")


def test_a_failed_save_loses_nothing(corpus, tmp_path, monkeypatch):
    train(corpus, tmp_path / "run", steps=2)
    before = contents(tmp_path / "run/checkpoints")

    def fill_the_disk(_, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(RunError, match="No space left"):
        train(corpus, tmp_path / "run", "train.keep_checkpoints=1")
    assert contents(tmp_path / "run/checkpoints") == before
    assert len(checkpoints(tmp_path / "run")) == len(before)


def test_a_non_finite_step_is_skipped_and_its_clips_named(corpus, tmp_path, monkeypatch, capsys):
    poison(monkeypatch, {1, 3, 5})
    train(corpus, tmp_path / "run", "train.max_skipped_steps=2")
    warnings = capsys.readouterr().err.splitlines()
    assert [line.split(" was skipped")[0] for line in warnings] == [f"warning: step {step}" for step in (1, 3, 5)]
    assert warnings[0].count("babble_") == 4
    assert logged(tmp_path / "run", "skipped") == {2: 1, 4: 1, 6: 1}
    assert all(loss > 0 for loss in logged(tmp_path / "run", "loss/mel").values())


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_streak_stops_the_run_and_keeps_the_good_checkpoint(corpus, tmp_path, monkeypatch, precision):
    options = ["train.max_skipped_steps=3", "train.save_every=1", "train.keep_checkpoints=1", "train.validate_every=99"]
    poison(monkeypatch, range(3, 99))
    with pytest.raises(RunError, match="3 steps in a row"):
        train(corpus, tmp_path / "run", *options, f"train.precision={precision}", steps=20)
    assert checkpoints(tmp_path / "run") == ["best.pt", "step_00000002.pt"]


def test_a_folder_in_use_or_not_ours_is_refused(corpus, tmp_path):
    train(corpus, tmp_path / "run", steps=1)
    with FileLock(tmp_path / "run/.lock"), pytest.raises(TenutoError, match="Another process"):
        train(corpus, tmp_path / "run")
    (corpus / "config.yaml").write_text("mine: true", encoding="utf-8")
    with pytest.raises(TenutoError, match="not a tenuto run"):
        train(corpus, corpus)


def test_the_demo(tmp_path, capsys):
    assert main(["demo", "--out", str(tmp_path), "--time", "5s"]) == 0
    assert "since --time has run out" in capsys.readouterr().out
    original, before, after = (soundfile.read(tmp_path / f"{name}.wav")[0] for name in ("original", "before", "after"))
    assert len(original) == len(before) == len(after)
    assert not np.array_equal(before, after)
    assert logged(tmp_path, "loss/discriminator")
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_files_that_another_program_has_open_do_not_end_a_run(corpus, tmp_path, monkeypatch, capsys):
    """As on Windows, where such a file can be neither replaced nor deleted."""
    run, options = tmp_path / "run", ("train.save_every=1", "train.keep_checkpoints=1")
    train(corpus, run, *options, steps=2)
    in_use, replace, unlink = set(run.rglob("*.*")) - {run / ".lock"}, Path.replace, Path.unlink

    def check(path):
        if Path(path) in in_use:
            raise PermissionError(13, "The file is being used by another process", str(path))

    monkeypatch.setattr(Path, "replace", lambda path, target: check(target) or replace(path, target))
    monkeypatch.setattr(Path, "unlink", lambda path, **options: check(path) or unlink(path, **options))
    last = train(corpus, run, *options, steps=4)
    assert "final.pt was left as it is" in capsys.readouterr().err
    assert stored(last)["progress"]["step"] == 4


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_stdout_does_not_end_a_run(corpus, tmp_path):
    command = [sys.executable, "-m", "tenuto", "train", TINY, "--data", corpus, "--out", tmp_path / "run", "--steps=2"]
    with Path("/dev/full").open("wb") as full:
        assert subprocess.run(command, stdout=full).returncode == 0
    assert stored(tmp_path / "run/checkpoints/final.pt")["progress"]["step"] == 2


def test_a_closed_stdout_loses_only_the_messages():
    reader, writer = os.pipe()
    os.close(reader)
    code = "from tenuto.runtime.messages import note, warn; note('a'); note('b'); warn('still running')"
    done = subprocess.run([sys.executable, "-c", code], stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, "warning: still running\n")


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="needs SIGHUP")
def test_a_hangup_during_validation_saves_and_the_resumed_run_validates_that_step(corpus, tmp_path, monkeypatch):
    validate, calls = Validator.__call__, []

    def hang_up_in_the_second(validator, *arguments):
        calls.append(None)
        if len(calls) == 2:
            signal.raise_signal(signal.SIGHUP)
        return validate(validator, *arguments)

    monkeypatch.setattr(Validator, "__call__", hang_up_in_the_second)
    with pytest.raises(SystemExit):
        train(corpus, tmp_path / "run")
    train(corpus, tmp_path / "run")
    assert [line["step"] for line in read_metrics(tmp_path / "run") if "val/mel" in line] == [0, 4, 6]
