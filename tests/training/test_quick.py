"""vits_quick at a tiny size: a voice whose latent is the mel."""

from itertools import groupby

import numpy as np
import pytest
import torch

import tenuto
from helpers import TINY_QUICK, assert_identical, stored, write_voices
from tenuto.config.recipes import load_recipe
from tenuto.data.audio import write_pieces
from tenuto.data.text.sentences import SynthesisConfig
from tenuto.dsp import STFT, AudioSpec
from tenuto.models import mel_voice
from tenuto.pitch import track_pitch

RATE = 8000
LETTERS = {"a": (130, 600), "e": (190, 1500), "i": (260, 2800)}  # each is a tone: its pitch and its formant in Hz


def train(data, out, *overrides, **options):
    overrides = ["train.estimate_memory=false", *overrides]
    return tenuto.train(TINY_QUICK, data, out, overrides=overrides, device="cpu", **options)


def write_tones(folder):
    random, time = np.random.default_rng(0), np.arange(640) / RATE
    lines = []
    for index in range(40):
        spoken = "".join(random.choice(list(LETTERS), 5))
        tones = [
            sum(np.sin(2 * np.pi * f * time) / (1 + ((f - formant) / 400) ** 2) for f in range(pitch, 3900, pitch))
            for pitch, formant in map(LETTERS.get, spoken)
        ]
        wave = 0.05 * np.concatenate(tones) + 1e-3 * random.normal(size=5 * len(time))
        write_pieces(folder / f"{index}.wav", [wave], RATE)
        lines.append(f"{index}|{spoken}\n")
    (folder / "metadata.csv").write_text("".join(lines), encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quick")
    tenuto.train(TINY_QUICK, write_voices(folder / "clips"), folder / "run", device="cpu")
    return folder / "run"


def test_it_learns_the_pitch_of_each_letter(tmp_path):
    options = "train.reconstruction_steps=999", "optimizer.learning_rate=0.01", "model.dropout=0", "train.log_every=50"
    voice = tenuto.load(train(write_tones(tmp_path / "clips"), tmp_path / "run", *options, steps=150), "cpu")
    wave = torch.from_numpy(voice.say("eiaie"))
    assert len(wave) == pytest.approx(5 * 640, rel=0.3)
    pitch = track_pitch(wave[None], STFT(AudioSpec(RATE, 256, 256, 32, fmax=None)), 100, 300)[0][0]
    heard = [letter for frame in pitch for letter, (hertz, _) in LETTERS.items() if abs(frame / hertz - 1) < 0.1]
    assert len(heard) > 0.7 * len(pitch)
    held = [letter for letter, frames in groupby(heard) if len(list(frames)) > 3]
    assert "".join(letter for letter, _ in groupby(held)) == "eiaie"


def test_a_resumed_run_is_bit_identical(run, tmp_path):
    train(run.parent / "clips", tmp_path / "run", steps=3)
    resumed = train(run.parent / "clips", tmp_path / "run")
    assert_identical(stored(resumed)["state"], stored(run / "checkpoints/final.pt")["state"])


def test_chunks_give_the_mel_of_the_whole_sentence(run):
    voice = tenuto.load(run, "cpu")
    model, ids = voice.network, [3 + index % 9 for index in range(400)]
    torch.manual_seed(0)
    for weight in model.prior.parameters():
        weight += 0.05 * torch.randn_like(weight)
    frames, chunks = voice._synthesizer.latents(ids, 1, 0, SynthesisConfig(noise=0), torch.Generator())
    embeddings = model.embed(torch.tensor([1]), torch.tensor([0]))
    states, _ = model.predict(torch.tensor([ids]), torch.ones(1, 1, 400), embeddings, torch.zeros(1, 2, 400))
    states = states.repeat_interleave(frames, 2)
    mask = torch.ones_like(states[:, :1])
    whole = model.to_frames(states, 0 * mask.expand(1, model.noise_channels, -1), mask, embeddings.speaker)[0]
    torch.testing.assert_close(torch.cat(list(chunks), 1), whole, atol=1e-3, rtol=0)


def test_the_duration_loss_is_lowest_at_the_mean_duration():
    """The geometric mean of these durations is 4. The last token is padding."""
    frames, mask = torch.tensor([1.0, 4, 16, 0]), torch.tensor([1.0, 1, 1, 0])
    candidates = torch.arange(1, 20) / 2
    losses = torch.stack([mel_voice._poisson_loss(each.log().expand(4), mask, frames) for each in candidates])
    assert candidates[losses.argmin()] == 7 - 0.5  # synthesis rounds up


def test_only_stochastic_durations_take_noise(run, tmp_path, capsys):
    stochastic = train(run.parent / "clips", tmp_path / "run", "model.durations=stochastic")
    for model, is_ignored in ((stochastic, False), (run, True)):
        voice = tenuto.load(model, "cpu")
        lengths = {len(voice.say("Hello there.", speaker="anna", duration_noise=noise)) for noise in (0, 2)}
        assert (len(lengths) == 1) == is_ignored
        assert capsys.readouterr().err.count("the duration noise is ignored") == is_ignored


def test_sharpening_deepens_ripples_and_leaves_the_level():
    level, mask = torch.full((1, 80, 40), -5.0), torch.ones(1, 1, 40)
    torch.testing.assert_close(mel_voice._sharpened(level, mask), level)
    over_bands = (2 * torch.pi * torch.arange(80)[:, None] / 5).sin()
    over_time = (2 * torch.pi * torch.arange(40) / 7).sin()
    sharpened = mel_voice._sharpened(level + over_bands + over_time, mask)
    expected = level + torch.linspace(1, 1.7, 80)[:, None] * over_bands + 1.4 * over_time
    torch.testing.assert_close(sharpened[0, 7:-7, 3:-3], expected[0, 7:-7, 3:-3])


def test_it_starts_from_its_own_kind_of_voice_only(run, voice_run, tmp_path, capsys):
    data = write_voices(tmp_path / "clips", speakers=("dora",))
    assert tenuto.load(train(data, tmp_path / "run", base=run, steps=1), "cpu").say("Hello.").any()
    assert "new             nothing" in capsys.readouterr().out
    with pytest.raises(tenuto.TenutoError, match="Take vits_finetune"):
        train(data, tmp_path / "other", base=voice_run)
    with pytest.raises(tenuto.TenutoError, match="Take vits_quick"):
        tenuto.train("vits_finetune", data, tmp_path / "other", base=run)


def test_what_it_cannot_do_is_refused(run):
    voice = tenuto.load(run, "cpu")
    assert len(voice.convert(np.zeros(999), "anna")) == 999
    with pytest.raises(tenuto.TenutoError, match="cannot convert between speakers"):
        voice.convert(np.zeros(999), "anna", "ben")
    with pytest.raises(tenuto.TenutoError, match=r"model\.couplings would be ignored"):
        load_recipe("vits_quick", ["model.couplings=2"])
