"""Chunked inference matches whole-clip inference, uses few tensor shapes, and keeps lengths and levels."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch

import tenuto
from helpers import GENERATORS, scan, stored, tiny
from tenuto.checkpoints.upstream.names import upsampler
from tenuto.cli import main
from tenuto.config.recipes import load_recipe
from tenuto.data.synthetic import babble
from tenuto.dsp import LogMel
from tenuto.inference.vocoder import Vocoder
from tenuto.training.validation import Validator
from upstream import load_weights, normal

SPEECH = babble(0, 12, 8000)


def build(name):
    config = tiny(*GENERATORS[name])
    torch.manual_seed(0)
    generator = config.model.build(config.audio).requires_grad_(False)
    for weight in generator.parameters():  # freshly initialised layers barely use the edge of their context
        weight += 0.05 * torch.randn_like(weight)
    generator.postprocess = True
    return generator, config.audio


def cut(array, seed):
    """Pieces of random sizes, some of them empty."""
    return np.split(array, np.sort(np.random.default_rng(seed).integers(0, array.shape[-1] + 1, 7)), -1)


@pytest.mark.parametrize("name", GENERATORS)
def test_chunks_of_a_mel_equal_the_whole(name):
    generator, audio = build(name)
    vocoder, mel = Vocoder(generator, audio), LogMel(audio)(torch.from_numpy(SPEECH)[None])[0]
    for frames in (1, 2, 3, 17, 31, 32, 33, 64, 100, 255, 256, 257, 300, 513, 1000):
        whole = generator(mel[None, :, :frames])[0].numpy()
        limit = 1e-5 * np.abs(whole).max(initial=1)  # a random network can go far beyond full scale
        assert len(whole) == (frames - (name.endswith("centered") and name != "hifigan centered")) * audio.hop
        np.testing.assert_allclose(vocoder.vocode(mel[:, :frames]), whole, rtol=0, atol=limit)
        for window in (1, 50):
            chunks = vocoder.stream(cut(mel[:, :frames].numpy(), frames), window)
            np.testing.assert_allclose(np.concatenate(list(chunks)), whole, rtol=0, atol=limit)


@pytest.mark.parametrize("name", GENERATORS)
def test_audio_keeps_its_length_and_equals_the_whole(name):
    generator, audio = build(name)
    vocoder = Vocoder(generator, audio)
    for samples in (1, 31, 32, 33, 500, 8192, 8193, 30001):
        wave = SPEECH[:samples]
        mel = LogMel(audio)(torch.from_numpy(np.pad(wave, (0, -samples % audio.hop)))[None])
        whole = generator(mel)[0, :samples].numpy()
        assert len(whole) == samples
        np.testing.assert_allclose(vocoder.mel(wave), mel[0], rtol=0, atol=1e-5)
        full_scale = max(1, np.abs(whole).max())  # a random APNet goes far beyond 1
        for chunked in (vocoder.vocode(wave), np.concatenate(list(vocoder.stream(cut(wave, 1), 40)))):
            np.testing.assert_allclose(chunked, whole, rtol=0, atol=1e-5 * full_scale)
    assert len(vocoder.vocode(SPEECH[:0])) == 0


def test_full_size_hifigan_in_chunks():
    config = load_recipe("hifigan_v1")
    generator = load_weights(config.model.build(config.audio), "hifigan_v1", upsampler(3)).requires_grad_(False)
    mel = normal("mel", (80, 150), -3, 1.5)
    chunks = list(Vocoder(generator, config.audio).stream(mel, window=64))
    np.testing.assert_allclose(np.concatenate(chunks), generator(mel[None])[0], rtol=0, atol=1e-5)
    assert len(chunks) == 4


def test_the_network_sees_few_shapes_and_runs_without_gradients():
    generator, audio = build("hifigan")
    seen = set()
    generator.register_forward_hook(lambda _, inputs, __: seen.add((inputs[0].shape[-1], torch.is_grad_enabled())))
    vocoder = Vocoder(generator, audio)
    for frames in range(32, 900, 13):
        for _ in vocoder.stream(torch.full((audio.bands, frames), -5.0)):
            assert torch.is_grad_enabled()  # the caller's own code is left as it was
    assert seen == {(32, False), (64, False), (128, False), (256, False)}


def test_a_stream_yields_before_its_input_ends():
    pieces = iter(np.split(SPEECH, 96))
    assert len(next(Vocoder(*build("vocos")).stream(pieces, window=64))) > 0
    assert len(list(pieces)) > 88


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.zeros((2, 900)), r"log-mel \(16, frames\), not \(2, 900\)"),
        (np.zeros(900, np.int16), "floating-point"),
        (np.full(900, np.nan), "NaN"),
    ],
)
def test_bad_arrays_are_refused(source, message):
    with pytest.raises(tenuto.TenutoError, match=message):
        Vocoder(*build("vocos")).vocode(source)


@pytest.mark.parametrize("name", ["hifigan", "vocos centered"])
def test_validation_equals_the_whole_clip_error(name, tmp_path):
    soundfile.write(tmp_path / "long.wav", SPEECH, 8000, "FLOAT")
    generator, audio = build(name)
    real, mel, samples = torch.from_numpy(SPEECH)[None], LogMel(audio), []
    fake = generator(mel(real))[:, : real.shape[1]]
    validator = Validator(generator, tiny(*GENERATORS[name]), SimpleNamespace(validation=scan([tmp_path])))
    error = validator(samples.append, lambda: False)
    assert error["val/mel"] == pytest.approx((mel(real) - mel(fake)).abs().mean().item(), rel=1e-4)
    np.testing.assert_allclose(samples[0].waves, torch.cat([real, fake])[:, :80000], atol=1e-5)


def test_load_takes_the_ema_of_the_newest_checkpoint(model):
    config, mel = tiny(), torch.randn(1, 16, 9) - 5
    generator = config.model.build(config.audio).requires_grad_(False)
    generator.load_state_dict(stored(model / "checkpoints/final.pt")["state"]["average"])
    vocoder = tenuto.load(model, "cpu")
    assert vocoder.audio == config.audio
    np.testing.assert_allclose(vocoder.vocode(mel[0]), generator(mel)[0], rtol=0, atol=2e-7)


def vocode(model, source, output):
    return main(["vocode", str(model), str(source), "-o", str(output), "--device", "cpu"])


def test_vocode_writes_the_models_own_samples(model, tmp_path):
    wave, vocoder = SPEECH[:70001], tenuto.load(model, "cpu")
    soundfile.write(tmp_path / "in.wav", wave, 8000, "FLOAT")
    mel = vocoder.mel(wave)
    for name, array in {"mel": mel, "turned": mel.T, "batched": mel[None].astype(np.float64)}.items():
        np.save(tmp_path / f"{name}.npy", array)
    for name in ("in.wav", "mel.npy", "turned.npy", "batched.npy"):
        assert vocode(model, tmp_path / name, tmp_path / "new/out.wav") == 0
        written, sample_rate = soundfile.read(tmp_path / "new/out.wav")
        assert (sample_rate, len(written)) == (8000, len(wave) if name == "in.wav" else mel.shape[1] * 32)
        np.testing.assert_allclose(written[: len(wave)], vocoder.vocode(wave), atol=1 / 16384)


def test_vocoding_a_folder_continues_after_a_bad_file(model, tmp_path, capsys):
    (tmp_path / "in/deep").mkdir(parents=True)
    soundfile.write(tmp_path / "in/deep/good.flac", SPEECH[:16000], 16000)
    (tmp_path / "in/bad.wav").write_bytes(b"RIFF")
    assert vocode(model, tmp_path / "in", tmp_path / "out") == 2
    assert [path.name for path in (tmp_path / "out").rglob("*.*")] == ["good.wav"]
    assert soundfile.info(tmp_path / "out/deep/good.wav").frames == 8000
    printed = capsys.readouterr()
    assert "bad.wav" in printed.err
    assert "resampled from 16,000 Hz" in printed.out


@pytest.mark.parametrize(
    ("source", "output", "message"),
    [
        ("in.wav", "in.wav", "would be overwritten"),
        ("in.wav", ".", "would be overwritten"),
        (".", ".", "inside the input"),
        (".", "old.wav", "must name a folder"),
        ("in.wav", "out.xyz", "must end in one of .wav"),
        ("absent.wav", "old.wav", "does not exist"),
        ("late_nan.wav", "old.wav", "NaN"),
        ("bands.npy", "old.wav", "takes floats (16, frames)"),
        ("objects.npy", "old.wav", "not a plain NumPy array"),
    ],
)
def test_vocode_refuses_and_loses_nothing(model, tmp_path, capsys, source, output, message):
    soundfile.write(tmp_path / "in.wav", SPEECH[:900], 8000)
    soundfile.write(tmp_path / "late_nan.wav", np.append(SPEECH, np.nan), 8000, "FLOAT")
    np.save(tmp_path / "bands.npy", np.zeros((80, 50)))
    np.save(tmp_path / "objects.npy", np.array([{}]))
    (tmp_path / "old.wav").write_bytes(b"precious")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert vocode(model, tmp_path / source, tmp_path / output) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_several_mels_are_not_joined_and_a_torch_mel_is_named(model, tmp_path, capsys):
    mel = np.full((16, 20), -5, np.float32)
    with pytest.raises(tenuto.TenutoError, match="takes one array"):
        tenuto.load(model, "cpu").vocode([mel, mel])
    (tmp_path / "in").mkdir()
    np.save(tmp_path / "in/first.npy", mel)
    torch.save(torch.tensor(mel), tmp_path / "in/second.pt")
    for source, status in (("in", 0), ("in/second.pt", 2)):
        assert vocode(model, tmp_path / source, tmp_path / "out") == status
        assert "second.pt: a mel must be a .npy file" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "likeness"),
    [
        (lambda mel: mel, None),
        (lambda mel: mel - 2, None),  # a quiet recording
        (lambda mel: np.exp(2 * mel), "power, with no logarithm"),
        (lambda mel: 20 / np.log(10) * mel, "decibels"),
        (lambda mel: (mel - mel.mean(1, keepdims=True)) / mel.std(1, keepdims=True), "normalised"),
        (lambda mel: mel / np.log(10), "base-10"),
    ],
)
def test_a_mel_of_another_scale_is_refused_if_that_is_certain(model, tmp_path, capsys, change, likeness):
    vocoder = tenuto.load(model, "cpu")
    np.save(tmp_path / "given.npy", mel := change(vocoder.mel(babble(0, 2, 8000))))
    is_certain = likeness not in (None, "base-10")
    with pytest.raises(tenuto.TenutoError, match=likeness) if is_certain else nullcontext():
        vocoder.vocode(mel)
    assert main(["vocode", str(model), str(tmp_path / "given.npy"), "-o", str(tmp_path / "out.wav")]) == 2 * is_certain
    assert (tmp_path / "out.wav").exists() != is_certain
    messages = [line for line in capsys.readouterr().err.splitlines() if "given.npy" in line]
    assert [likeness in line for line in messages] == ([True] if likeness else [])


def test_a_batch_of_one_mel_is_taken_and_a_wrong_argument_is_refused(model):
    vocoder = tenuto.load(model, "cpu")
    mel = vocoder.mel(babble(0, 1, 8000))
    np.testing.assert_array_equal(vocoder.vocode(mel[None]), vocoder.vocode(mel))
    for wrong in ("clip.wav", None, 3, np.stack([mel, mel])):
        for method in (vocoder.vocode, vocoder.mel, lambda source: list(vocoder.stream(source))):
            with pytest.raises(tenuto.TenutoError):
                method(wrong)
