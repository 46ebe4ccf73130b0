"""RNDVoC against its authors' numbers, and its sliding GRN against the published layer."""

import pytest
import torch
from einops import rearrange
from torch import nn

from helpers import CPU, crops, flat_gradient
from tenuto.checkpoints.upstream.names import rename
from tenuto.config.recipes import load_recipe
from tenuto.dsp import LogMel
from tenuto.models.rndvoc import ResponseNorm
from tenuto.runtime.messages import TenutoError
from upstream import assert_agrees, case, tone, weights

LAYOUTS = {  # by the end of the authors' name. The other tensors differ only in axes of size one
    "encoder.1.weight": "c two bins f -> c two f bins",
    "encoder.2.gain_matrix encoder.2.bias_matrix decoder.0.gain_matrix decoder.0.bias_matrix": "1 c n 1 -> n c",
    "decoder.3.weight": "c outputs bins 1 -> c (bins outputs)",
    "full.bias": "c n -> n c",
    "alpha": "1 1 c n -> n c",
}
NAMES = [
    (r"^alpha", "skip_gain"),
    (r"_matrix$", ""),
    (r"null_enc\.reg(\d)_encoder", lambda match: f"encoders.{int(match[1]) - 1}"),
    (r"null_dec\.reg(\d)_(\w+)_decoder", lambda match: f"{match[2]}_decoders.{int(match[1]) - 1}"),
    (r"^mag_", "magnitude_"),
    (r"(encoders\.\d)\.([12])", lambda match: f"{match[1]}.{['conv', 'norm'][int(match[2]) - 1]}"),
    (r"(decoders\.\d)\.([013])\.", lambda match: match[1] + {"0": ".norm.", "1": ".expand.", "3": "."}[match[2]]),
    (r"null_module_list", "blocks"),
    (r"bandnet", "0"),
    (r"(fconv\d)\.([012])", lambda match: f"{match[1]}.{['norm', 'conv', 'activation'][int(match[2])]}"),
    (r"(fconv\d\.norm)\.gain", r"\1.weight"),
    (r"fconv1", "first"),
    (r"fconv2", "last"),
    (r"squeeze\.0", "squeeze"),
    (r"full\.", "mix_"),
    (r"timenet\.Ttband_timenet_list\.(\d)\.(\d)", lambda match: f"{int(match[1]) + 1}.{NARROW_BAND[int(match[2])]}"),
    (r"gamma", "gain"),
    (r"beta", "bias"),
]
NARROW_BAND = ["depthwise", "norm", "expand", "gelu", "response_norm", "project"]


def load_authors_weights(generator):
    state = weights("rndvoc")
    for endings, pattern in LAYOUTS.items():
        state |= {key: rearrange(state[key], pattern) for key in state if key.endswith(tuple(endings.split()))}
    state, ours = rename(state, NAMES), dict(generator.named_parameters())
    assert state.keys() == ours.keys()
    for name, weight in ours.items():
        assert state[name].squeeze().shape == weight.squeeze().shape
        weight.data.copy_(state[name].reshape_as(weight))


def test_output_losses_and_gradient_are_the_authors():
    config = load_recipe("rndvoc", ["model.grn_radius=16"])  # the input has 17 frames, so this is the published GRN
    task, real, expected = config.build_task(), tone(4096), case("rndvoc")["expect"]
    load_authors_weights(task.generator)
    mel, output = LogMel(config.audio)(real), task(real, None, torch.ones(()), with_losses=True)
    assert_agrees(mel, expected["mel"])
    assert_agrees(output.fake, expected["audio"])
    assert_agrees(task.generator.predict(mel)[0], expected["magnitude"])
    assert {name: loss.item() for name, loss in output.losses.items()} == pytest.approx(expected["losses"], rel=1e-4)
    sum(output.losses.values()).backward()
    assert flat_gradient(task.parameters()).double().norm().item() == pytest.approx(expected["grad_norm"], rel=1e-3)


@pytest.mark.parametrize(
    ("name", "parameters", "in_the_paper"), [("rndvoc", 3_572_361, 3.14), ("rndvoc_lite", 939_657, 0.71)]
)
def test_the_sizes_are_the_authors(name, parameters, in_the_paper):
    config = load_recipe(name)
    generator = config.model.build(config.audio)
    assert sum(weight.numel() for weight in generator.parameters()) == parameters
    # The paper's figure leaves out the layers that are not PyTorch's own in the authors' code.
    counted = [module for module in generator.modules() if isinstance(module, nn.Conv2d | nn.Linear | nn.PReLU)]
    counted += [*generator.magnitude_decoders, *generator.phase_decoders]
    size = sum(weight.numel() for module in counted for weight in module.parameters(recurse=False))
    assert round(size / 1e6, 2) == in_the_paper


def test_the_recipe_has_the_authors_settings():
    config, published = load_recipe("rndvoc"), case("rndvoc")["config"]
    optimizer, loss, settings = config.optimizer, config.loss, config.to_dict()["discriminators"]
    ours = {
        "batch_size": config.train.batch_size,
        "learning_rate": optimizer.learning_rate,
        "adam_b1": optimizer.betas[0],
        "adam_b2": optimizer.betas[1],
        "lr_decay": optimizer.decay,
        "segment_size": config.data.segment,
        "mpd_reshapes": settings["mpd"]["periods"],
        "mrd_resolutions": settings["mrd"]["resolutions"],
    }
    assert ours == {key: published[key] for key in ours}
    theirs = published["loss_configs"]
    assert (loss.adversarial, loss.feature_matching) == (theirs["GeneratorLoss"], theirs["FeatureMatchingLoss"])


@pytest.mark.parametrize("radius", [0, 3])
@torch.no_grad()
def test_each_frame_gets_the_published_grn_of_its_own_window(radius):
    layer, x = ResponseNorm(8, radius), torch.randn(2, 12, 3, 8, generator=torch.Generator().manual_seed(0))
    layer.gain.normal_()
    layer.bias.normal_()
    for frame in range(12):
        norm = x[:, max(frame - radius, 0) : frame + radius + 1].norm(dim=1)
        expected = layer.gain * x[:, frame] * norm / norm.mean(-1, keepdim=True) + layer.bias + x[:, frame]
        torch.testing.assert_close(layer(x)[:, frame], expected)


@pytest.mark.parametrize(
    "audio",
    [
        ["audio.sample_rate=16000", "audio.framing=same", "train.precision=bf16"],
        [
            "audio={sample_rate: 44100, n_fft: 2048, window: 2048, hop: 512, bands: 128, fmax: null}",
            "model.subbands=[[12,24],[8,48],[4,88]]",
        ],
    ],
)
def test_it_steps_on_silence_and_speech_with_other_audio_settings(audio):
    small = ["model.channels=16", "model.blocks=1", "discriminators.mrd=null", "discriminators.mpd.width=0.02"]
    metrics = load_recipe("rndvoc", [*audio, *small]).build_step(CPU)(
        crops(2, 2560) * torch.tensor([[0], [1]]), 0, 1e-4
    )
    assert metrics["loss/phase"] > 0
    assert not metrics["skipped"]


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("audio.n_fft=2048", "cover 512 bins, but must cover half of audio.n_fft, 1024"),
        ("model.channels=100", "multiple of 8"),
        ("audio.mel_gain=2", "unscaled mel"),
    ],
)
def test_what_cannot_work_is_refused(override, reason):
    with pytest.raises(TenutoError, match=reason):
        load_recipe("rndvoc", [override])
