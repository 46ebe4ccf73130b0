"""Importing other trainers' checkpoints."""

import json
import os
import shutil
from pathlib import Path

import librosa
import numpy as np
import pytest
import torch

import standins
import tenuto
from helpers import CPU
from tenuto.checkpoints.pretrained import load_matching
from tenuto.checkpoints.reader import read_model
from tenuto.checkpoints.upstream.symbols import VITS_SYMBOLS
from tenuto.cli import main
from tenuto.data.text.phonemes import phonemise
from tenuto.data.text.sentences import prepare
from upstream import assert_agrees, case, tone, weights

CASES = {
    "mpd": "mpd",
    "msd": "msd",
    "mrd": "mrd",
    "band_mrd": "band_mrd",
    "cqt": "cqtd",
    "light_scale": "vits_discriminator",
}
JOHN = "hf://rhasspy/piper-voices/en/en_US/john/medium/en_US-john-medium.onnx"


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # full-size weights


def small_hifigan(folder, **changes):
    files = {"g_00000002": {"generator": weights("hifigan_v3")}, "config.json": case("hifigan_v3")["config"] | changes}
    return standins.save(folder, files)


@pytest.mark.parametrize("name", standins.FORMATS)
@torch.no_grad()
def test_each_format_gives_upstreams_numbers(name, folder):
    write, reference, _, families = standins.FORMATS[name]
    path = write(folder)
    assert_agrees(*standins.sound_of(tenuto.load(path, "cpu"), reference))

    pretrained = read_model(path, with_discriminators=True)
    assert pretrained.config.discriminators.enabled.keys() == families
    discriminators = pretrained.config.discriminators.build(pretrained.config.audio.sample_rate, False)
    named = {f"{family}{index}": each for family in discriminators for index, each in enumerate(discriminators[family])}
    assert load_matching(torch.nn.ModuleDict(named).state_dict(), pretrained.discriminators, name) == ([], [])
    for family in families - {"mpd"} if name in ("Amphion", "VITS") else families:  # other strides, other weights
        assert_agrees(discriminators[family][0](tone(8192)).logits, case(CASES[family])["expect"]["score.0"])


def test_coquis_decibel_mel(folder):
    vocoder, wave = tenuto.load(standins.coqui_hifigan(folder), CPU.type), tone(8192)[0].numpy()
    mel = librosa.feature.melspectrogram(y=wave, n_fft=1024, hop_length=256, n_mels=80, power=1, pad_mode="reflect")
    decibels = 20 * np.log10(mel.clip(1e-8)) - 20
    np.testing.assert_allclose(vocoder.mel(wave), (8 * (decibels + 100) / 100 - 4).clip(-4, 4), atol=1e-3)


def test_voices_keep_their_token_ids_speaker_names_and_speed(folder):
    def ids(voice, text, speaker=None):
        return voice._vocabulary.ids(prepare(text, speaker, None, voice._vocabulary, voice.text).lines[0].symbols)

    coqui = tenuto.load(standins.coqui_vits(folder / "coqui"), "cpu")
    assert ids(coqui, "B\u00e4.", "p7") == [31, 5, 31, 30, 31, 2, 31]
    assert coqui.speakers[7] == "p7"
    piper = tenuto.load(standins.piper(folder / "piper"), "cpu")
    assert ids(piper, "ab") == [1, 0, 6, 0, 7, 0, 2]
    assert len(piper.say("abc")) == len(piper.say("abc", speed=0.5)) > len(piper.say("abc", speed=1))
    original = read_model(standins.vits(folder / "vits")).vocabulary
    assert original.ids(" 'A") == [0, 16, 0, 176, 0, 17, 0]


def test_a_folder_means_its_last_checkpoint_and_a_config_may_lie_elsewhere(folder, capsys):
    small_hifigan(folder / "run")
    (folder / "run/g_00000001").write_bytes(b"older")
    (folder / "run/config.json").rename(folder / "mine.json")
    np.save(folder / "mel.npy", np.full((9, 80), -5, np.float32))
    command = ["vocode", str(folder / "run"), str(folder / "mel.npy"), "-o", str(folder / "out.wav")]
    assert main(command) == 2
    assert "name it with --config" in capsys.readouterr().err
    assert main([*command, "--config", str(folder / "mine.json")]) == 0
    assert "g_00000002" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"upsample_initial_channel": 128}, r"has input.bias as \[256\], where the configuration makes it \[128\]"),
        ({"resblock": "1"}, "does not match its config: it lacks stages.0.blocks.0.plain"),
        ({"hop_size": 300}, "strides multiply to 256"),
        ({"upsample_rates": None}, "settings that tenuto does not support"),
    ],
)
def test_a_wrong_config_is_refused(folder, changes, message):
    with pytest.raises(tenuto.TenutoError, match=message):
        tenuto.load(small_hifigan(folder, **changes))


def test_other_bad_files_are_refused(folder):
    path = small_hifigan(folder)
    (folder / "config.json").write_text(json.dumps({"sampling_rate": 8000}), encoding="utf-8")
    torch.save({"mpd": {}}, folder / "do_00000002")
    (folder / "voice.onnx").write_bytes(b"version https://git-lfs")
    for bad, message in [
        (path, "'n_fft' is missing"),
        ("do_00000002", "give the generator's"),
        ("config.json", "damaged"),
    ]:
        with pytest.raises(tenuto.TenutoError, match=message):
            tenuto.load(folder / bad)
    with pytest.raises(tenuto.TenutoError, match=r"not an ONNX file|onnx extra"):
        tenuto.load(folder / "voice.onnx")


@pytest.mark.parametrize(("function", "opens"), [(shutil.copyfile, True), (os.link, False)])
def test_pickled_code_never_runs(folder, function, opens):
    class Payload:
        def __reduce__(self):
            return function, (str(folder / "config.json"), str(folder / "proof"))

    small_hifigan(folder)
    torch.save({"generator": weights("hifigan_v3"), "extra": Payload()}, folder / "model.pth")
    if opens:
        assert tenuto.load(folder / "model.pth").sample_rate == 22050
    else:
        with pytest.raises(tenuto.TenutoError, match="running code"):
            tenuto.load(folder / "model.pth")
    assert not (folder / "proof").exists()


def test_a_published_piper_voice_speaks_as_in_piper():
    piper = pytest.importorskip("piper", reason="needs the phonemes extra")
    pytest.importorskip("onnx", reason="needs the onnx extra")
    hub = pytest.importorskip("huggingface_hub", reason="needs the hub extra")
    try:
        path = Path(hub.hf_hub_download("rhasspy/piper-voices", JOHN.split("/", 4)[-1]))
    except OSError:
        pytest.skip("needs the network, for a Piper voice")
    voice, text = tenuto.load(JOHN, "cpu"), "The birch canoe slid on the smooth planks."
    no_noise = piper.SynthesisConfig(noise_scale=0, noise_w_scale=0, normalize_audio=False)
    (theirs,) = (chunk.audio_float_array for chunk in piper.PiperVoice.load(path).synthesize(text, no_noise))
    np.testing.assert_allclose(voice.say(text, noise=0, duration_noise=0), theirs, atol=1e-3 * np.abs(theirs).max())
    with pytest.raises(tenuto.TenutoError, match="only speaks"):
        voice.convert(theirs)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes), encoding="utf-8")


def symbols_of(path, text):
    model = read_model(path)
    return " ".join(line.symbols for line in prepare(text, None, None, model.vocabulary, model.config.text).lines)


def test_coquis_cleaners(folder, capsys):
    path, letters = standins.coqui_vits(folder), standins.LETTERS + "\u0131"
    edit_config(
        folder,
        characters={"characters_class": "VitsCharacters", "pad": "_", "punctuations": " .,-:&", "characters": letters},
    )
    for cleaner, expected in {
        "basic_cleaners": "dr. li - b&b: x-y.",
        "basic_turkish_cleaners": "dr. l\u0131 - b&b: x-y.",
        "multilingual_cleaners": "dr. li b&b, x y.",
        "french_cleaners": "dr. li b et b, x y.",
        "portuguese_cleaners": "dr. li b e b, x y.",
        "english_cleaners": "doctor li b and b, x y.",
        "my_cleaners": "dr. li - b&b: x-y.",
    }.items():
        edit_config(folder, text_cleaner=cleaner)
        assert symbols_of(path, "Dr. LI - (B&B): x-y.") == expected
        assert ("lacks the cleaner" in capsys.readouterr().err) == (cleaner == "my_cleaners")


def test_vits_transliterates(folder):
    pytest.importorskip("unidecode", reason="needs the phonemes extra")
    path = standins.vits(folder)
    edit_config(folder, data=case("vits_ljs")["config"]["data"] | {"text_cleaners": ["transliteration_cleaners"]})
    assert symbols_of(path, "Straße, Привет") == "strasse, privet"


def test_mms_opens_as_it_is_released_and_keeps_its_accents(folder):
    path, letters = standins.vits(folder), ["a", "\u00f1", *VITS_SYMBOLS[2:].replace("a", "\u00e1")]
    (folder / "vocab.txt").write_text("".join(f"{letter}\n" for letter in letters), encoding="utf-8")
    mms = {"text_cleaners": ["transliteration_cleaners"], "training_files": "train.ltr"}
    edit_config(folder, data=case("vits_ljs")["config"]["data"] | mms)
    assert symbols_of(path, "un a\u00f1o m\u00e1s") == "un a\u00f1o m\u00e1s"
    assert read_model(path).vocabulary.ids("\u00f1a") == [0, 1, 0, 0, 0]


def test_a_letter_that_shares_id_0_with_the_blank_is_spoken(folder):
    path = standins.vits(folder)
    assert "_" not in read_model(path).vocabulary.symbols
    data = case("vits_ljs")["config"]["data"] | {"text_cleaners": ["basic_cleaners"]}
    edit_config(folder, data=data, symbols=["k", *VITS_SYMBOLS[1:].replace("k", "_")])
    assert symbols_of(path, "Kick") == "kick"
    assert read_model(path).vocabulary.ids("k") == [0, 0, 0]


def test_a_link_that_loops_is_named(tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    with pytest.raises(tenuto.TenutoError, match="a link that loops"):
        read_model(tmp_path / "loop")


def test_an_arabic_piper_voice_gets_vowel_marks(folder):
    piper = pytest.importorskip("piper", reason="needs the phonemes extra")
    path, text = standins.piper(folder), "ذهب الولد إلى المدرسة"
    table = {symbol: [row] for symbol, (row,) in piper.phoneme_ids.DEFAULT_PHONEME_ID_MAP.items()}
    edit_config(folder, phoneme_type="espeak", espeak={"voice": "ar"}, phoneme_id_map=table)
    theirs = piper.PiperVoice(None, piper.PiperConfig(256, 1, 22050, "ar", {}, "espeak")).phonemize(text)
    assert symbols_of(path, text) == "".join(theirs[0]) != phonemise(text, "ar")


def test_pipers_default_speaker(folder, capsys):
    path = standins.piper(folder, "vits_vctk")
    edit_config(folder, speaker_id_map={"anna": 0, "ben": 5}, default_speaker_id=5)
    model = read_model(path)
    assert [prepare("a", name, None, model.vocabulary, model.config.text).speaker for name in (None, "anna")] == [5, 0]
    assert "no speaker was chosen" not in capsys.readouterr().err
