"""The source-filter generator, and the optimiser, loss and discriminator that short runs use with it."""

import librosa
import numpy as np
import pytest
import torch

from helpers import CPU, GENERATORS, SOURCE_FILTER, assert_identical, crops, stored, tiny, train
from tenuto.dsp import AudioSpec, LogMel
from tenuto.gan.muon import orthogonalise
from tenuto.losses import HarmonicityLoss, STFTLoss
from tenuto.models.discriminators.spectral import LogSTFTConfig
from tenuto.models.source_filter import Oscillator, PostFilter
from tenuto.models.spectrum_network import SpectrumNetwork


@pytest.mark.parametrize("pitch", [86.13, 129.2, 310])  # at, between and far from multiples of the frame rate
def test_the_oscillator_holds_the_pitch_and_has_no_jumps(pitch):
    torch.manual_seed(0)
    phase = Oscillator(256)(torch.full((1, 256 * 600), pitch / 22050), 100 * torch.randn(1, 1, 600))
    error = (phase.diff() % 1 * 22050 - pitch)[0, 256 * 50 : -256 * 50]
    assert error.square().mean().sqrt() < 1.2
    assert error.abs().max() < 4


def test_the_post_filter_starts_as_the_identity_and_then_applies_its_gain():
    post_filter, wave, conditioning = PostFilter(AudioSpec(), 8), 0.1 * torch.randn(2, 2048), torch.randn(2, 128, 8)
    torch.testing.assert_close(post_filter(wave, conditioning), wave, rtol=0, atol=1e-5)
    with torch.no_grad():
        post_filter.network.output.bias[: post_filter.bands] = np.log(0.5)
    torch.testing.assert_close(post_filter(wave, conditioning), wave / 2, rtol=0, atol=1e-5)


def test_the_spectrum_network_starts_by_correcting_the_mels_error():
    audio, wave = AudioSpec(fmax=None), 0.1 * torch.randn(2, 4096)
    network, mel = SpectrumNetwork(audio, 8), LogMel(audio)(wave)
    torch.testing.assert_close(network(wave, mel), wave, rtol=0, atol=1e-5)
    torch.testing.assert_close(network(wave / 3, mel), wave, rtol=0, atol=1e-4)


def test_the_generator_learns_the_pitch():
    gan = tiny(
        *SOURCE_FILTER, "discriminators.mpd=null", "discriminators.msd=null", "model.pitch_range=[150,500]"
    ).build_step(CPU)
    time = torch.arange(1024) / 8000
    tones = torch.stack([sum((2 * torch.pi * k * f * time).sin() for k in (1, 2, 3)) / 9 for f in (200, 400)])
    losses = [gan(tones, step, 3e-3 * (1 - step / 60))["loss/pitch"] for step in range(60)]
    assert losses[-1] < losses[0] / 5


@pytest.mark.parametrize("shape", [(16, 64), (64, 16)])
def test_orthogonalising_keeps_the_singular_vectors(shape):
    torch.manual_seed(0)
    matrix = torch.randn(shape) * torch.linspace(0.1, 1, shape[1])
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    values = left.T @ orthogonalise(matrix[None])[0] @ right.T
    torch.testing.assert_close(values, values.diag().diag(), rtol=0, atol=1e-4)
    assert 0.6 < values.diag().min() <= values.diag().max() < 1.25


def test_muon_updates_matrices_orthogonally_and_skips_a_step_that_is_not_finite():
    gan = tiny(*SOURCE_FILTER, "optimizer.muon=true", "optimizer.weight_decay=0").build_step(CPU)
    weight = gan.task.generator.filters.blocks[1].expand.weight
    gan(crops(), 0, 1e-2)  # the last layer starts at zero, so no gradient passes it yet
    before = weight.detach().clone()
    gan(crops(), 1, 1e-2)
    assert torch.linalg.svdvals(weight - before).median().item() == pytest.approx(1e-2 * 0.2 * 48**0.5, rel=0.35)
    state = {name: each.clone() for name, each in gan.task.state_dict().items()}
    momentum = gan.generator_optimizer.adamw.state[weight]["momentum"].clone()
    assert gan(crops() * torch.nan, 2, 1e-2)["skipped"]
    assert_identical(dict(gan.task.state_dict()), state)
    assert_identical(gan.generator_optimizer.adamw.state[weight]["momentum"], momentum)


def test_a_run_with_muon_resumes_exactly(corpus, tmp_path):
    overrides = [*GENERATORS["source filter"], "optimizer.muon=true", "audio.n_fft=256", "audio.window=256"]
    overrides.append("data.augment=true")
    whole = train(corpus, tmp_path / "whole", *overrides)
    train(corpus, tmp_path / "parts", *overrides, steps=3)
    assert_identical(stored(train(corpus, tmp_path / "parts", *overrides))["state"], stored(whole)["state"])


def test_the_discriminators_have_their_own_learning_rate():
    gan = tiny("optimizer.discriminator_lr_factor=5").build_step(CPU)
    gan(crops(), 0, 1e-3)
    assert [each.adamw.param_groups[0]["lr"] for each in gan.optimizers] == [1e-3, 5e-3]


@pytest.mark.parametrize("sizes", [(512, 1024, 2048), (256, 512, 1024, 2048)])
def test_the_stft_loss_follows_its_definition(sizes):
    real, fake = crops(2, 4096)
    errors = []
    for size in sizes:
        spectra = (librosa.stft(wave.numpy(), n_fft=size, pad_mode="reflect") for wave in (real, fake))
        target, generated = ((np.abs(spectrum) ** 2 + 1e-9) ** 0.25 for spectrum in spectra)
        errors.append(np.linalg.norm(generated - target) / np.linalg.norm(target))
    loss = STFTLoss(AudioSpec(), len(sizes))
    assert loss(real[None], fake[None]).item() == pytest.approx(np.mean(errors), rel=1e-4)


def test_the_harmonicity_loss_prefers_any_noise_to_a_buzz_and_any_pitch_to_noise():
    generator, time = torch.Generator().manual_seed(0), torch.arange(8192) / 22050
    noise, other_noise = torch.randn(2, 1, 8192, generator=generator)
    pulses, higher = (
        sum((2 * torch.pi * k * pitch * time).cos() for k in range(1, 11000 // pitch))[None] / 6 + noise / 30
        for pitch in (150, 153)
    )
    loss = HarmonicityLoss(AudioSpec())
    assert loss(noise, other_noise) < loss(noise, pulses) / 3
    assert loss(pulses, higher) < loss(pulses, noise) / 3
    assert loss(noise, pulses / 10).item() == pytest.approx(loss(noise, pulses).item(), rel=0.01)
    silence = torch.zeros(1, 8192, requires_grad=True)
    loss(silence.detach(), silence).backward()
    assert silence.grad.isfinite().all()


def test_the_level_only_shifts_the_log_discriminators_input():
    wave = 0.1 * torch.randn(1, 4096)
    for discriminator in LogSTFTConfig().build(22050):
        shift = discriminator.preprocess(wave) - discriminator.preprocess(wave / 10)
        assert shift.median().item() == pytest.approx(np.log(100) / 4, rel=1e-3)
