"""Contracts that every generator, critic and transform keeps."""

import librosa
import numpy as np
import pytest
import torch

from helpers import GENERATORS, crops, tiny
from tenuto.configs import BUILT_IN
from tenuto.dsp import AudioSpec, InverseSTFT, LogMel
from tenuto.losses import multiscale_mel_loss
from tenuto.models.discriminators import MultiPeriodConfig, MultiScaleConfig
from tenuto.recipes import load_recipe

CONFIGS = {name: tiny(*overrides) for name, overrides in GENERATORS.items()} | {
    name: load_recipe(name, ["model.channels=32"]) for name in BUILT_IN if not load_recipe(name).is_voice
}


@pytest.mark.parametrize("name", CONFIGS)
def test_context_covers_the_receptive_field_and_little_more(name):
    config = CONFIGS[name]
    generator, hop = config.model.build(config.audio), config.audio.hop
    mel = torch.randn(1, config.audio.bands, 101, requires_grad=True)
    generator(mel)[0, 50 * hop : 51 * hop].square().sum().backward()
    reach = (mel.grad.abs().sum((0, 1)).nonzero() - 50).abs().max().item()
    assert reach <= generator.context <= reach + 1


def test_hifigan_v1_needs_13_frames():
    assert CONFIGS["hifigan_v1"].model.build(AudioSpec()).context == 13


@pytest.mark.parametrize("name", GENERATORS)
def test_output_is_fp32_under_autocast(name):
    config = CONFIGS[name]
    with torch.autocast("cpu", torch.bfloat16):
        mel = LogMel(config.audio)(crops())
        wave = config.model.build(config.audio)(mel)
    torch.testing.assert_close(mel, LogMel(config.audio)(crops()), rtol=0, atol=0)
    assert wave.dtype == torch.float32
    assert (wave != wave.bfloat16()).any()


@pytest.mark.parametrize(("family", "published"), [(MultiPeriodConfig, 41_105_770), (MultiScaleConfig, 29_618_821)])
@pytest.mark.parametrize("width", [1, 0.3, 0.125])
def test_width_scales_the_critics(family, published, width):
    critics = torch.nn.ModuleList(family(width=width).build())
    size = sum(weight.numel() for weight in critics.parameters())
    assert size == published if width == 1 else size < published * width
    assert all(len(critic(crops(3, 500)).scores) == 3 for critic in critics)


def test_spectral_norm_moves_on_refresh_alone():
    critic = MultiScaleConfig(scales=1, width=0.05).build()[0]
    layer = critic.layers[-1]
    with torch.no_grad():
        layer.parametrizations.weight.original.normal_()
    before = layer.weight.detach()
    critic(crops())
    assert torch.equal(layer.weight, before)
    for _ in range(100):
        critic.refresh()
    assert torch.linalg.matrix_norm(before.flatten(1), 2) > 2
    assert torch.linalg.matrix_norm(layer.weight.flatten(1), 2).item() == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize("framing", ["same", "centered"])
@pytest.mark.parametrize(("n_fft", "window", "hop"), [(1024, 1024, 256), (1280, 1280, 320), (1024, 320, 80)])
def test_inverse_stft_undoes_the_stft(framing, n_fft, window, hop):
    audio = AudioSpec(n_fft=n_fft, window=window, hop=hop, framing=framing)
    wave = torch.randn(2, 20 * hop)
    padded = torch.nn.functional.pad(wave, (audio.padding, audio.padding), mode="reflect")
    spectrum = torch.stft(padded, n_fft, hop, window, torch.hann_window(window), center=False, return_complex=True)
    torch.testing.assert_close(InverseSTFT(audio)(spectrum.abs(), spectrum.angle()), wave, rtol=0, atol=1e-5)


def test_a_clip_shorter_than_the_padding_is_reflected_again():
    wave = crops(1, 256)
    spectrum = librosa.stft(np.pad(wave[0].numpy(), 384, "reflect"), n_fft=1024, hop_length=256, center=False)
    mel = LogMel(AudioSpec())
    expected = np.log(np.maximum(mel.bank.numpy() @ np.sqrt(np.abs(spectrum) ** 2 + 1e-9), 1e-5))
    np.testing.assert_allclose(mel(wave)[0], expected, atol=1e-3)


@pytest.mark.filterwarnings("ignore:Empty filters")
def test_multiscale_mel_loss_follows_its_definition():
    real, fake = crops(2, 4096)

    def log_mel(wave, size, bands):
        settings = {"n_fft": size, "hop_length": size // 4, "n_mels": bands, "power": 1, "pad_mode": "reflect"}
        return np.log10(np.maximum(librosa.feature.melspectrogram(y=wave.numpy(), sr=22050, **settings), 1e-5))

    scales = [(32 * 2**power, 5 * 2**power) for power in range(7)]
    expected = sum(np.abs(log_mel(real, *scale) - log_mel(fake, *scale)).mean() for scale in scales)
    assert multiscale_mel_loss(22050)(real[None], fake[None]).item() == pytest.approx(expected, rel=1e-4)


def test_silence_has_a_finite_gradient():
    silence = torch.zeros(1, 4096, requires_grad=True)
    multiscale_mel_loss(22050)(crops(1, 4096), silence).backward()
    assert silence.grad.isfinite().all()
