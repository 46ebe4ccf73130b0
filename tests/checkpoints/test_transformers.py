"""Importing folders that transformers itself wrote."""

import json

import numpy as np
import pytest
import torch

import tenuto
from helpers import stored, write_voices
from standins import speecht5_hifigan, transformers_speech, transformers_vits
from tenuto.checkpoints.progress import read_metrics
from tenuto.config.recipes import load_recipe
from tenuto.data.synthetic import babble

transformers = pytest.importorskip("transformers", reason="needs the transformers extra")


def assert_close(actual, expected, tolerance=1e-3):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("A Quick, brown fox!", {}),
        ("Hello - there ?", {"use_stochastic_duration_prediction": False, "speaking_rate": 0.7}),
        ("Hello there", {"num_speakers": 3, "speaker_embedding_size": 6, "tokenizer": {"add_blank": False}}),
        ("Țară", {"letters": "_ţară ", "tokenizer": {"language": "ron"}}),
        ("Ab Ba", {"letters": "_Aab ", "resblock_dilation_sizes": [[1, 2, 3, 4]]}),
        ("Ab, a", {"letters": "_Aab, ", "tokenizer": {"normalize": False}}),
    ],
)
def test_a_voice_speaks_as_in_transformers(tmp_path, text, options):
    voice = tenuto.load(transformers_vits(tmp_path, **options), "cpu")
    speaker = 2 if voice.speakers else None
    actual = voice.say(text, speaker=speaker and str(speaker), noise=0, duration_noise=0)
    assert_close(actual, transformers_speech(tmp_path, text, speaker))
    assert voice.sample_rate == 16000


def test_id_0_is_both_a_letter_and_the_blank(tmp_path):
    voice = tenuto.load(transformers_vits(tmp_path, letters="kab "), "cpu")
    assert voice._vocabulary.ids(voice.symbols("Kakk")[0]) == [0, 0, 0, 1, 0, 0, 0, 0, 0]


def test_a_voice_that_needs_romanised_text_says_so(tmp_path):
    voice = tenuto.load(transformers_vits(tmp_path, tokenizer={"is_uroman": True}), "cpu")
    assert voice.symbols("Salam") == ["salam"]
    with pytest.raises(tenuto.TenutoError, match="needs romanised text"):
        voice.say("ሰላም")


def test_unsupported_settings_and_a_missing_tokenizer_are_named(tmp_path):
    with pytest.raises(tenuto.TenutoError, match="wavenet_dilation_rate set to 2"):
        tenuto.load(transformers_vits(tmp_path, wavenet_dilation_rate=2))
    (transformers_vits(tmp_path) / "vocab.json").unlink()
    with pytest.raises(tenuto.TenutoError, match="needs its tokenizer"):
        tenuto.load(tmp_path)


def test_fine_tuning_keeps_the_voice_and_its_text_rules(tmp_path):
    base, clips = transformers_vits(tmp_path / "base"), write_voices(tmp_path / "clips", 5, ["anna"], (0.5, 1))
    options = ["data.segment=512", "discriminators.mpd.width=0.02", "discriminators.light_scale.width=0.02"]
    final = tenuto.train("vits", clips, tmp_path / "run", base=base, steps=1, batch_size=2, overrides=options)
    assert stored(final)["vocabulary"]["symbols"] == json.loads((base / "vocab.json").read_bytes())
    text = "Good morning, Anna!"
    assert_close(tenuto.load(final, "cpu").say(text, noise=0, duration_noise=0), transformers_speech(base, text))


@pytest.mark.parametrize("normalize", [True, False])
def test_speecht5s_vocoder_and_mel(tmp_path, normalize):
    model = speecht5_hifigan(tmp_path, normalize_before=normalize)
    vocoder, wave = tenuto.load(tmp_path, "cpu"), babble(0, 1, 16000)[: 60 * 256]
    mel = transformers.SpeechT5FeatureExtractor()(audio_target=wave, sampling_rate=16000).input_values[0]
    np.testing.assert_allclose(vocoder.mel(wave), mel.T, atol=1e-3)
    assert_close(vocoder.vocode(mel.T), model(torch.tensor(mel)).numpy(), 1e-4)


def test_fine_tuning_speecht5s_vocoder_keeps_its_normalisation(corpus, tmp_path):
    model, mel = speecht5_hifigan(tmp_path / "base"), torch.randn(20, 80) - 3
    options = ["data.segment=2048", "discriminators.mpd.width=0.02", "discriminators.msd.width=0.02"]
    run = tenuto.train(
        "hifigan_v1", corpus, tmp_path / "run", base=tmp_path / "base", steps=1, batch_size=2, overrides=options
    )
    assert_close(tenuto.load(run, "cpu").vocode(mel.T), model(mel).numpy(), 1e-4)


def test_vits_finetune_works_from_a_transformers_voice(tmp_path):
    base, clips = transformers_vits(tmp_path / "base"), write_voices(tmp_path / "clips", 5, ["anna"], (0.5, 1))
    stages = [f"stages.{stage.name}.steps=1" for stage in load_recipe("vits_finetune").schedule]
    options = [*stages, "data.segment=512", "train.mos=false"]
    final = tenuto.train("vits_finetune", clips, tmp_path / "run", base=base, overrides=options, device="cpu")
    text = "Good morning, Anna!"
    untuned, tuned = (tenuto.load(final, "cpu", blend=blend).say(text, noise=0, duration_noise=0) for blend in (0, 1))
    assert_close(untuned, transformers_speech(base, text))
    assert np.isfinite(tuned).all()
    assert not np.array_equal(tuned, untuned)


def test_vocoder_finetune_works_from_speecht5s_vocoder(corpus, tmp_path):
    speecht5_hifigan(tmp_path / "base")
    options = ["data.segment=2048", "train.discriminator_warmup_steps=1", "train.mos=false", "optimizer.warmup_steps=0"]
    run = tmp_path / "run"
    tenuto.train("vocoder_finetune", corpus, run, base=tmp_path / "base", steps=8, overrides=options, device="cpu")
    first, last = (line["val/mel"] for line in read_metrics(run) if "val/mel" in line)
    assert last < first
