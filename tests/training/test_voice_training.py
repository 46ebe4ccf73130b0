"""Whole runs of a voice."""

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tenuto
from helpers import assert_identical, stored, train_voice, write_voices
from tenuto.memory.usage import LiveTensors
from tenuto.models.vits.model import VITS
from tenuto.runtime.messages import RunError, TenutoError
from tenuto.speedups.gan import FastGAN
from tenuto.training.logs import read_metrics
from tenuto.training.stages import StageFollower

SENTENCES = "text.test_sentences=['Hello dog.', 'cyrus|سلام', 'ben|fa|دنیا']"


def test_it_learns_and_speaks_its_test_sentences(voices, tmp_path, capsys):
    run = tmp_path / "run"
    train_voice(voices, run, SENTENCES, "train.validate_every=40", "model.durations=deterministic", steps=40)
    printed = capsys.readouterr().out
    assert all(fact in printed for fact in ("vits", "cyrus (", "fa (", "padding", "Finished at step 40"))
    for key in ("val/mel", "loss/kl", "loss/mel"):
        values = [line[key] for line in read_metrics(run) if key in line]
        assert values[-1] < 0.9 * values[0], key
    left = {path.name for path in (run / "samples/step_00000040").iterdir()}
    assert left >= {f"sentence_{index}.{suffix}" for index in range(3) for suffix in ("wav", "png")}
    tags = EventAccumulator(str(run / "tensorboard")).Reload().Tags()
    assert "sentence_2/alignment" in tags["images"]
    assert "sentence_2/spoken" in tags["audio"]


def test_a_resumed_run_is_bit_identical(voices, tmp_path):
    options = "train.micro_batch=2", "train.ema=0.9", "data.balance=both"
    train_voice(voices, tmp_path / "broken", *options, steps=2)
    resumed, unbroken = (train_voice(voices, tmp_path / name, *options, steps=5) for name in ("broken", "unbroken"))
    assert_identical(stored(resumed)["state"], stored(unbroken)["state"])


def test_a_new_speaker_on_resume_is_refused(voices, tmp_path):
    train_voice(voices, tmp_path / "run", steps=1)
    write_voices(voices, speakers=("anna", "dora", "cyrus"))
    with pytest.raises(TenutoError, match="no place for their speakers 'dora'"):
        train_voice(voices, tmp_path / "run")


def test_a_bad_test_sentence_is_refused_before_anything_is_written(voices, tmp_path):
    with pytest.raises(TenutoError, match=r"number 2: There is no speaker 'ana'\. Did you mean anna"):
        train_voice(voices, tmp_path / "run", "text.test_sentences=[Hello, 'ana|Hello']")
    assert not (tmp_path / "run").exists()


def test_a_minute_long_clip_trains_and_no_step_exceeds_the_dry_run(tmp_path, monkeypatch):
    short, long = write_voices(tmp_path / "a", clips=7), write_voices(tmp_path / "b", 1, seconds=(60, 60))
    peaks, shapes = {"dry_run": [], "__call__": []}, set()

    def watch(owner, name):
        original = getattr(owner, name)

        def watched(*arguments):
            tensors.peak = 0
            result = original(*arguments)
            peaks[name].append(tensors.peak)
            return result

        monkeypatch.setattr(owner, name, watched)

    watch(StageFollower, "dry_run")
    watch(FastGAN, "__call__")
    fit = VITS.prior_losses
    monkeypatch.setattr(VITS, "prior_losses", lambda *given: shapes.add(given[3].shape[::2]) or fit(*given))
    validation = write_voices(tmp_path / "c", clips=1, seconds=(0.4, 0.4))
    with LiveTensors() as tensors:
        train_voice([short, long], tmp_path / "run", "model.durations=deterministic", validation=validation, steps=2)
    assert any(rows == 1 and 14_500 < frames <= 15_000 for rows, frames in shapes)
    assert not any(line.get("skipped") for line in read_metrics(tmp_path / "run"))
    assert max(peaks["__call__"]) <= 1.02 * max(peaks["dry_run"])


def test_a_worst_batch_that_does_not_fit_ends_the_run_before_step_1(voices, tmp_path, monkeypatch):
    fit = VITS.prior_losses

    def small_card(model, ids, token_mask, latent, *rest):
        is_estimate = hasattr(latent.untyped_storage(), "is_fake")  # fake tensors take no memory
        if latent.shape[-1] > 250 and not is_estimate:
            raise torch.OutOfMemoryError
        return fit(model, ids, token_mask, latent, *rest)

    monkeypatch.setattr(VITS, "prior_losses", small_card)
    with pytest.raises(RunError, match=r"even for one clip at a time.*max_seconds"):
        train_voice(voices, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("symbols", ["espeak", "phonemes"])
def test_a_voice_of_phonemes(voices, tmp_path, symbols):
    if symbols == "espeak":
        pytest.importorskip("piper", reason="needs the phonemes extra")
    path = train_voice(voices, tmp_path / "run", f"text.symbols={symbols}", steps=1)
    table = stored(path)["vocabulary"]["symbols"]
    assert table["h"] == 20 if symbols == "espeak" else "H" in table
    assert len(tenuto.load(path, "cpu").say("Hello there.", speaker="anna")) > 20 * 32
