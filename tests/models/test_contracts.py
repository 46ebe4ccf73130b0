"""Contracts that every generator, discriminator and transform keeps."""

import sys

import librosa
import numpy as np
import pytest
import torch

from helpers import CPU, GENERATORS, SPECTRAL, crops, tiny
from tenuto.config.recipes import load_recipe
from tenuto.configs import BUILT_IN
from tenuto.dsp import AudioSpec, InverseSTFT, LogMel, mel_bank
from tenuto.losses import multiscale_mel_loss
from tenuto.memory.usage import LiveTensors
from tenuto.models.bigvgan import BigVGANConfig, Snake
from tenuto.models.discriminators.cqt import LOWEST, ConstantQ
from tenuto.models.discriminators.waveform import MultiPeriodConfig, MultiScaleConfig
from tenuto.runtime.messages import TenutoError
from tenuto.speedups import cpu_conv
from tenuto.speedups.cpu_conv import convolve

CONFIGS = {name: tiny(*overrides) for name, overrides in GENERATORS.items()} | {
    name: load_recipe(name, ["model.channels=64"]) for name in BUILT_IN if not load_recipe(name).is_voice
}


@pytest.mark.parametrize("name", CONFIGS)
def test_context_covers_the_receptive_field_and_little_more(name, monkeypatch):
    monkeypatch.setattr(cpu_conv, "BLOCKS_PAY", False)  # its rounding errors would spread across a whole block
    config = CONFIGS[name]
    generator, hop = config.model.build(config.audio), config.audio.hop
    generator.postprocess = True
    mel = torch.randn(1, config.audio.bands, 161, requires_grad=True)
    # RNDVoC's GRN starts at zero, and its outermost gradients underflow. A NaN follows every path regardless.
    scale = torch.nan if config.model.kind == "rndvoc" else 1
    if config.model.kind == "source_filter":  # no gradient flows through its pitch, so follow a NaN forwards
        mel = mel.detach().index_fill(2, torch.tensor(80), torch.nan)
        radius = (generator(mel)[0].isnan().nonzero() // hop - 80).abs().max().item()
        assert radius <= generator.context <= radius + 3
        return
    (scale * generator(mel)[0, 80 * hop : 81 * hop].square().sum()).backward()
    radius = (mel.grad.abs().sum((0, 1)).nonzero() - 80).abs().max().item()
    # At the far ends of BigVGAN's filters, the gradient is too small for fp32.
    assert radius <= generator.context <= radius + (1 if config.model.kind != "bigvgan" else 1 + radius // 2)


@torch.no_grad()
def test_refinements_bring_a_loaded_vocos_closer_to_its_mel():
    config, errors = CONFIGS["vocos refined"], []
    generator, analyse = config.model.build(config.audio), LogMel(config.audio)
    for generator.postprocess in (False, True):
        errors.append((analyse(generator(analyse(crops()))) - analyse(crops())).abs().mean())
    assert errors[1] < errors[0] / 2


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
def test_width_scales_the_discriminators(family, published, width):
    discriminators = torch.nn.ModuleList(family(width=width).build(22050))
    size = sum(weight.numel() for weight in discriminators.parameters())
    assert size == published if width == 1 else size < published * width
    assert all(len(discriminator(crops(3, 500)).logits) == 3 for discriminator in discriminators)


def test_spectral_norm_changes_only_in_update_spectral_norm():
    discriminator = MultiScaleConfig(scales=1, width=0.05).build(22050)[0]
    layer = discriminator.layers[-1]
    with torch.no_grad():
        layer.parametrizations.weight.original.normal_()
    before = layer.weight.detach()
    discriminator(crops())
    assert torch.equal(layer.weight, before)
    for _ in range(100):
        discriminator.update_spectral_norm()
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


@pytest.mark.parametrize("activation", ["snake", "snakebeta"])
def test_snake_follows_its_formula_on_slow_signals_and_stores_only_its_input(activation):
    snake = Snake(BigVGANConfig(activation=activation, log_scale=False), 4)
    with torch.no_grad():
        snake.alpha.fill_(2)
    x = torch.linspace(0, 30, 10_000).sin().repeat(1, 4, 1).requires_grad_()
    with LiveTensors() as tensors:
        y = snake(x)
    assert tensors.live < 2.01 * x.nbytes
    torch.testing.assert_close(y, x + (2 * x).sin() ** 2 / (2 if activation == "snake" else 1), rtol=0, atol=2e-3)


def test_apnets_losses_follow_their_definitions():
    config, real = CONFIGS["apnet centered"], crops(2)
    generator, mel = config.model.build(config.audio).requires_grad_(False), LogMel(config.audio)(real)
    wave, losses = generator.forward_with_losses(mel, real)
    torch.testing.assert_close(wave, generator(mel))
    log_amplitude, phase = (part.numpy() for part in generator.predict(mel))
    target = generator.stft(real).numpy()  # at the mirrored edges, phases of +pi and -pi are a matter of rounding
    resynthesised = librosa.stft(wave.numpy(), n_fft=128, hop_length=32, win_length=64, pad_mode="reflect")
    predicted, error = np.exp(log_amplitude + 1j * phase), phase - np.angle(target)
    parts = np.abs((predicted - target).real).mean() + np.abs((predicted - target).imag).mean()
    expected = {
        "amplitude": 45 * np.mean((log_amplitude - np.log(np.abs(target) + 1e-5)) ** 2),
        "phase": -100 * sum(np.cos(np.diff(error, n, axis, prepend=0)).mean() for n, axis in [(0, 0), (1, 1), (1, 2)]),
        "spectrum": 20 * (np.mean(np.abs(predicted - resynthesised) ** 2) + 2.25 * parts),
    }
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(expected, rel=1e-3)


def test_the_stft_discriminator_follows_its_definition():
    discriminators, wave = load_recipe("hifigan_16k").discriminators.ms_stft.build(16000), crops(2, 4096)
    for discriminator, (size, hop) in zip(discriminators, [(1024, 256), (2048, 512), (512, 256)], strict=True):
        spectrum = librosa.stft(wave.numpy(), n_fft=size, hop_length=hop, center=False) / np.sqrt(3 * size / 8)
        np.testing.assert_allclose(
            discriminator.preprocess(wave).mT, np.stack([spectrum.real, spectrum.imag], 1), atol=1e-5
        )
        features = discriminator(wave).features
        assert [feature.shape[-1] for feature in features] == [size // part + 1 for part in (2, 4, 8, 16, 16)]
        assert [layer.dilation[0] for layer in discriminator.layers] == [1, 1, 2, 4, 1]
        torch.testing.assert_close(
            features[0], torch.nn.functional.leaky_relu(discriminator.layers[0](discriminator.preprocess(wave)), 0.2)
        )


@pytest.mark.parametrize("index", [20, 100, 185])
def test_at_16_khz_the_cqt_puts_a_tone_in_its_bin_and_has_a_gradient(index):
    octaves = load_recipe("hifigan_16k").discriminators.cqt.count_octaves(16000)
    assert LOWEST * 2**octaves > 8000
    wave = (2 * torch.pi * LOWEST * 2 ** (index / 24) * torch.arange(32000) / 16000).sin()[None].requires_grad_()
    power = torch.cat(ConstantQ(16000, 512, 24, octaves)(wave), -1).square().sum(1)[0]
    assert power[len(power) // 2].argmax() == index
    slope = (torch.autograd.grad(power.sum(), wave)[0] * wave).sum()
    assert slope.item() == pytest.approx(2 * power.sum().item(), rel=1e-3)  # power goes with the square of the level


def test_a_broken_torchaudio_costs_only_the_cqt_discriminator(tmp_path, monkeypatch):
    (tmp_path / "torchaudio.py").write_text("raise OSError('undefined symbol')", encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    for module in ("torchaudio", "torchaudio.transforms"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    config = tiny(*SPECTRAL)  # opening a checkpoint needs its config, but not its discriminators
    with pytest.raises(TenutoError, match=r"undefined symbol.*matches torch.*discriminators\.cqt=null"):
        config.build_step(CPU)
    assert not tiny(*SPECTRAL[:-1]).build_step(CPU)(crops(), 0, 1e-4)["skipped"]


def test_the_cqt_stores_nothing_in_a_checkpoint():
    assert not ConstantQ(24000, 512, 24, 9).state_dict()


@pytest.mark.parametrize("rate", [16000, 44100])
@pytest.mark.parametrize("recipe", ["bigvgan_base", "bigvgan_v2", "vocos", "apnet", "hifigan_16k"])
def test_narrowed_recipes_step_at_other_sample_rates(recipe, rate):
    families = [f"discriminators.{name}.width=0.03" for name in load_recipe(recipe).discriminators.enabled]
    config = load_recipe(recipe, [f"audio.sample_rate={rate}", "model.channels=64", *families])
    metrics = config.build_step(CPU)(crops(1, 2560), 0, 1e-4)
    assert metrics["loss/feature_matching"] > 0
    assert not metrics["skipped"]


@pytest.mark.parametrize("recipe", [name for name in BUILT_IN if name.endswith(("_44k", "_48k"))])
def test_the_full_band_recipes_take_a_step(recipe):
    narrow = [f"discriminators.{name}.width=0.03" for name in load_recipe(recipe).discriminators.enabled]
    config = load_recipe(recipe, ["model.channels=64", *narrow])
    assert config.audio.sample_rate == (44100 if "44k" in recipe else 48000)
    assert mel_bank(config.audio).sum(1).all()  # no band is narrower than an FFT bin
    assert not config.build_step(CPU)(crops(1, 4096), 0, 1e-4)["skipped"]


@pytest.mark.parametrize(
    ("recipe", "override", "reason"),
    [
        ("hifigan_16k", "discriminators.cqt.octaves=9", "only 8 from 32.7 Hz fit at 16,000 Hz"),
        ("hifigan_16k", "discriminators.cqt.resolutions=[[100,24]]", "multiple of 128"),
        ("hifigan_16k", "data.segment=1024", r"ms_stft\.resolutions .* data\.segment, 1024"),
        ("bigvgan_base", "data.segment=1024", r"mrd\.resolutions"),
        ("bigvgan_v2", "audio.hop=512", "multiply to 256"),
        ("vocos", "data.segment=1024", r"band_mrd\.windows"),
        ("vocos", "train.steps=2000000", "beyond optimizer.cosine_steps"),
    ],
)
def test_a_combination_that_cannot_work_is_refused_with_the_reason(recipe, override, reason):
    with pytest.raises(TenutoError, match=reason):
        load_recipe(recipe, [override])


@pytest.mark.parametrize(
    ("taps", "stride", "dilation", "groups", "length"),
    [
        (5, 1, 1, 1, 1),
        (7, 1, 5, 1, 2000),
        (11, 1, 3, 2, 90),
        (41, 2, 1, 4, 301),
        (41, 4, 1, 2, 7),
        (15, 3, 1, 1, 50),
        (101, 1, 1, 1, 70),
    ],
)
def test_the_block_convolution_equals_pytorchs(taps, stride, dilation, groups, length):
    torch.manual_seed(0)
    given = [torch.randn(shape, requires_grad=True) for shape in ((3, 8, length), (12, 8 // groups, taps), (12,))]
    ours = convolve(*given, stride, dilation, groups)
    theirs = torch.conv1d(*given, stride, dilation * (taps // 2), dilation, groups)
    gradient = torch.randn(theirs.shape)
    for mine, expected in zip(
        *([each, *torch.autograd.grad(each, given, gradient)] for each in (ours, theirs)), strict=True
    ):
        torch.testing.assert_close(mine, expected, rtol=0, atol=5e-6 * expected.abs().max().item())
