"""Agreement with what the original implementations computed."""

import pytest
import torch

from helpers import CPU
from tenuto.dsp import AudioSpec, LogMel
from tenuto.losses import mel_loss
from tenuto.models.discriminators import LightScaleConfig, MultiPeriodConfig, MultiScaleConfig, ScaleCritic
from tenuto.models.vocos import VocosConfig
from tenuto.recipes import load_recipe
from upstream import CRITICS, HIFIGAN, VOCOS, assert_agrees, case, load_weights, normal, tone

VOCOS_AUDIO = AudioSpec(
    24000, bands=100, fmax=None, framing="centered", mel_scale="htk", power_epsilon=0, mel_floor=1e-7
)


def test_hifigan_mels():
    config, expected = load_recipe("hifigan_v1"), case("mel_hifigan")["expect"]
    assert_agrees(LogMel(config.audio)(tone(8300)), expected["mel"])
    assert_agrees(mel_loss(config.audio, config.loss.mel_fmax).mels[0](tone(8300)), expected["loss_mel"])


def test_vocos_mel():
    assert_agrees(LogMel(VOCOS_AUDIO)(tone(8300)), case("mel_vocos")["expect"]["mel"])


@pytest.mark.parametrize("name", ["hifigan_v1", "hifigan_v3"])
def test_hifigan(name):
    config = load_recipe(name)
    generator = load_weights(config.model.build(config.audio), name, HIFIGAN)
    assert_agrees(generator(normal("mel", (1, 80, 40), -3, 1.5))[:, None], case(name)["expect"]["audio"])


def test_vocos():
    generator = load_weights(VocosConfig().build(VOCOS_AUDIO), "vocos", VOCOS)
    assert_agrees(generator(normal("mel", (1, 100, 40), -3, 1.5)), case("vocos")["expect"]["audio"])


FAMILIES = {
    "mpd": [MultiPeriodConfig()],
    "msd": [MultiScaleConfig()],
    "vits_discriminator": [LightScaleConfig(), MultiPeriodConfig()],
}


@pytest.mark.parametrize("name", FAMILIES)
def test_critics(name):
    critics = torch.nn.ModuleList(critic for family in FAMILIES[name] for critic in family.build())
    critics, expected = load_weights(critics, name, CRITICS), case(name)["expect"]
    for index, critic in enumerate(critics):
        scores, features = critic(tone(8192))
        assert_agrees(scores, expected[f"score.{index}"])
        sizes = [feature.abs().mean().item() for feature in features]
        assert sizes == pytest.approx(expected[f"feature_mean_abs.{index}"], rel=1e-4)


@pytest.mark.parametrize("plan", [[], ["train.micro_batch=1", "train.checkpointing=true"]], ids=["whole", "lean"])
def test_three_whole_steps(plan, monkeypatch):
    monkeypatch.setattr(ScaleCritic, "refresh", lambda self: None)  # the case holds spectral norm's vectors fixed
    config = load_recipe("hifigan_v3", plan)
    gan = config.build_step(CPU)
    load_weights(gan.task.generator, "hifigan_v3", HIFIGAN)
    load_weights(torch.nn.ModuleList(gan.critics[:5]), "mpd", CRITICS)
    load_weights(torch.nn.ModuleList(gan.critics[5:]), "msd", CRITICS)
    for step, expected in enumerate(case("hifigan_steps")["expect"].values()):
        figures = gan(tone(8192), step, config.optimizer.rate(step, 0))
        keys = {name: f"grad_norm/{name[:-10]}" if name.endswith("_norm") else f"loss/{name}" for name in expected}
        assert {name: figures[key].item() for name, key in keys.items()} == pytest.approx(
            expected, rel=1e-3 if step else 1e-4
        )


@pytest.mark.parametrize(
    ("name", "source", "changes", "parameters"),
    [
        ("hifigan_v1", "hifigan_v1", {}, 13_936_130),
        ("hifigan_v2", "hifigan_v1", {"upsample_initial_channel": 128}, 928_514),
        ("hifigan_v3", "hifigan_v3", {}, 1_464_322),
    ],
)
def test_recipes_are_the_published_ones(name, source, changes, parameters):
    config = load_recipe(name)
    model, audio, _, loss, optimizer, data, train, _ = config.to_dict().values()
    ours = {
        "resblock": str(model["block_type"]),
        "batch_size": train["batch_size"],
        "learning_rate": optimizer["learning_rate"],
        "adam_b1": optimizer["betas"][0],
        "adam_b2": optimizer["betas"][1],
        "lr_decay": optimizer["decay"],
        "seed": train["seed"],
        "upsample_rates": model["strides"],
        "upsample_kernel_sizes": model["upsample_kernels"],
        "upsample_initial_channel": model["channels"],
        "resblock_kernel_sizes": model["block_kernels"],
        "resblock_dilation_sizes": model["block_dilations"],
        "segment_size": data["segment"],
        "num_mels": audio["bands"],
        "n_fft": audio["n_fft"],
        "hop_size": audio["hop"],
        "win_size": audio["window"],
        "sampling_rate": audio["sample_rate"],
        "fmin": audio["fmin"],
        "fmax": audio["fmax"],
        "fmax_for_loss": loss["mel_fmax"],
    }
    published = case(source)["config"] | changes
    del published["num_freq"]  # upstream never reads it
    assert ours == published
    assert config.optimizer.rate(step=5000, epoch=6) == pytest.approx(2e-4 * 0.999**6)
    assert sum(weight.numel() for weight in config.model.build(config.audio).parameters()) == parameters
