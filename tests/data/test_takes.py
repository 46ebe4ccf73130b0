"""Takes as people record them: with silence, noise, clicks and breaths, at any level and bandwidth."""

import numpy as np
import pytest
import soundfile
import soxr

from helpers import TINY_VOICE
from tenuto.cli.check import check
from tenuto.config.recipes import load_recipe
from tenuto.data.audio import read_whole
from tenuto.data.takes import LEVEL, measure
from tenuto.training.dataset import load_data

RATE = 16000
RANDOM = np.random.default_rng(0)


def vowel(seconds, pitch=120):
    time = np.arange(round(seconds * RATE)) / RATE
    wave = sum(np.sin(2 * np.pi * pitch * k * time) / k for k in range(1, 3000 // pitch))
    return 0.1 * wave / wave.std()


def hiss(seconds, decibels):
    """White noise, that many dB above the vowels."""
    return 0.1 * 10 ** (decibels / 20) * RANDOM.standard_normal(round(seconds * RATE))


def pause(seconds):
    return np.zeros(round(seconds * RATE))


def take(*parts, noise=-55):
    wave = np.concatenate(parts)
    return (wave + hiss(len(wave) / RATE, noise)).astype(np.float32)


def kept(wave):
    return np.ravel(measure(wave, RATE).parts) / RATE


@pytest.mark.parametrize("noise", [-70, -45, -25])
@pytest.mark.parametrize("gain", [1, 0.03])
def test_silence_and_the_buttons_click_are_cut_at_any_level_of_noise(noise, gain):
    wave = take(hiss(0.01, 8), pause(0.99), vowel(1), pause(0.9), hiss(0.02, 8), pause(0.1), noise=noise)
    assert kept(gain * wave) == pytest.approx([0.93, 2.07], abs=0.04)


def test_a_recorders_digital_silence_does_not_hide_the_rooms_noise():
    wave = np.concatenate([pause(0.3), take(pause(0.7), vowel(1), pause(1), noise=-35)]).astype(np.float32)
    assert kept(wave) == pytest.approx([0.93, 2.07], abs=0.04)


def test_weak_consonants_are_kept_and_a_breath_is_not():
    fricative, burst, breath = hiss(0.15, -35), hiss(0.04, -30), np.convolve(hiss(0.45, -25), np.ones(4) / 4)
    weak = take(pause(1), fricative, vowel(0.5), pause(0.2), burst, pause(1))
    assert kept(weak) == pytest.approx([0.93, 1.96], abs=0.04)
    assert kept(take(pause(0.45), breath, pause(0.1), vowel(1), pause(1)))[0] == pytest.approx(0.9, abs=0.05)


def test_a_long_pause_is_shortened_and_a_trimmed_clip_is_left_whole():
    assert kept(take(vowel(0.5), pause(0.4), vowel(0.5), pause(3), vowel(0.5))) == pytest.approx(
        [0, 1.67, 4.13, 4.9], abs=0.04
    )
    for wave in (vowel(0.4), hiss(0.4, 0), vowel(0.01)):
        assert measure(take(wave), RATE).parts == [(0, len(wave))]


@pytest.mark.parametrize("pitch", [55, 210, 600])
def test_the_level_the_noise_and_the_pitch_are_measured(pitch):
    found = measure(take(pause(1), vowel(1, pitch), pause(1), noise=-40), RATE)
    assert (found.level, found.snr) == pytest.approx((-20, 40), abs=2)
    assert found.pitch == pytest.approx(pitch, rel=0.03)


def test_training_and_validation_get_the_speech_at_one_level_and_the_files_stay(tmp_path):
    for name, gains in (("train", (1, 0.1, 3)), ("held", (0.2,))):
        (tmp_path / name).mkdir()
        for index, gain in enumerate(gains):
            soundfile.write(tmp_path / name / f"{index}.wav", gain * take(pause(1), vowel(0.6), pause(2)), RATE)
            (tmp_path / name / f"{index}.txt").write_text("Hello.", encoding="utf-8")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    data = load_data(load_recipe(TINY_VOICE), [tmp_path / "train"], tmp_path / "held", None)
    waves = [row for group in next(data.loader.batches(0, 0, 0)).arrays for row in group.audio]
    for wave in [*waves, *data.split.validation[0].read_pieces(8000)]:
        assert len(wave) / 8000 == pytest.approx(0.75, abs=0.05)
        assert 20 * np.log10(wave[1200:4800].std()) == pytest.approx(LEVEL, abs=0.5)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_only_an_end_that_is_cut_fades(tmp_path):
    wave = take(vowel(1), pause(1), noise=-35)
    soundfile.write(tmp_path / "take.wav", wave, RATE, "FLOAT")
    edit = measure(wave, RATE).edit
    edited = read_whole(tmp_path / "take.wav", RATE, edit=edit) / edit.gain
    np.testing.assert_allclose(edited[:RATE], wave[:RATE], atol=1e-6)
    assert edited[-RATE // 100 :].std() < 0.1 * wave[-RATE // 100 :].std()


def test_check_names_the_clips_that_lack_frequencies_which_the_model_needs(tmp_path):
    for origin in (48000, 22050, 8000):
        wave = soxr.resample(take(pause(0.3), vowel(1)), RATE, 48000) + hiss(3.9, -30)
        soundfile.write(
            tmp_path / f"{origin}.wav", soxr.resample(soxr.resample(wave, 48000, origin), origin, 48000), 48000
        )
    for recipe, named in (("vocos_48k", ["22050", "8000"]), ("vocoder_quick", ["8000"])):
        report = check([tmp_path], recipe, [])
        assert [each["path"].split("/")[-1][:-4] for each in report["doubts"] if "upsampled" in each["reason"]] == named
    assert [item["bandwidth_hz"] for item in report["items"]] == pytest.approx([11025, 24000, 4000], rel=0.05)
