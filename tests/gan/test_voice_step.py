"""A voice's step: no plan and no padding changes its gradients, and its memory is bounded."""

import copy

import pytest
import torch
from torch.nn.functional import pad

from helpers import (
    CPU,
    GENERATORS,
    HOP,
    TINY_QUICK,
    VOCABULARY,
    assert_identical,
    build_voice,
    crops,
    distance,
    gradients_of,
    speech,
    tiny,
)
from tenuto.config.recipes import load_recipe
from tenuto.data.batches.utterances import TTSBatch
from tenuto.memory.usage import LiveTensors


def rows_of(whole, rows, frames, tokens):
    part = TTSBatch(*(field[rows] for field in whole))
    return part._replace(audio=pad(part.audio, (0, 9999))[:, : frames * HOP], ids=pad(part.ids, (0, 99))[:, :tokens])


@pytest.fixture
def fixed_draws(monkeypatch):
    """Noise that depends on the channel and the position alone, and no dropout."""

    def noise(like):
        return (torch.arange(like.shape[1])[:, None] + 1.7 * torch.arange(like.shape[2])).sin().expand_as(like)

    monkeypatch.setattr(torch, "randn_like", noise)
    monkeypatch.setattr(torch.nn.Dropout, "forward", lambda _, x: x)


@pytest.mark.parametrize("durations", ["stochastic", "deterministic"])
@pytest.mark.parametrize(
    "plan", ["train.micro_batch=2", "train.micro_batch_frames=70", "train.checkpointing=true", "groups"]
)
def test_no_plan_or_padding_changes_the_gradients(fixed_draws, durations, plan):
    kind, whole = f"model.durations={durations}", speech()
    expected = build_voice(kind)
    if plan == "groups":
        gan, batch = build_voice(kind), [rows_of(whole, slice(0, 1), 90, 40), rows_of(whole, slice(1, 4), 47, 25)]
    else:
        gan, batch = build_voice(kind, plan), [whole]
    ours, expected = gradients_of(gan, batch), gradients_of(expected, [whole])
    assert distance(ours[0], expected[0]) < 1e-4
    sizes = [sum(weight.numel() for weight in part.parameters()) for part in gan.task.generator.children()]
    for mine, theirs in zip(ours[1].split(sizes), expected[1].split(sizes), strict=True):  # each part by itself
        assert distance(mine, theirs) < 1e-3


@pytest.mark.parametrize("plan", ["train.micro_batch=2", "train.checkpointing=true", "train.precision=bf16", "groups"])
def test_no_plan_or_padding_changes_the_gradients_with_a_mel_latent(fixed_draws, plan):
    whole = speech()
    whole = whole._replace(audio=pad(whole.audio, (0, 4 * HOP)))  # this recipe's window is longer
    groups = [rows_of(whole, slice(0, 1), 90, 40), rows_of(whole, slice(1, 4), 51, 25)]
    losses = [
        build_voice(*options, recipe=TINY_QUICK)(batch, 0, 1e-3)
        for options, batch in (([], [whole]), ([], groups) if plan == "groups" else ([plan], [whole]))
    ]
    names = [f"loss/{name}" for name in ("alignment", "prior_pitch", "prior_mel", "duration", "mel", "pitch")]
    tolerance = 0.1 if "bf16" in plan else 2e-3
    for name in names if "bf16" in plan else [*names, "grad_norm/generator"]:
        assert losses[1][name].item() == pytest.approx(losses[0][name].item(), rel=tolerance), name


@pytest.mark.parametrize("name", ["vocos with prior", "bigvgan", "apnet centered", "source filter", "rndvoc centered"])
def test_any_generator_is_a_decoder_that_learns_and_is_told_the_speaker(name):
    keys = [key.replace("model.", "model.decoder.") for key in GENERATORS[name] if key.startswith("model.")]
    gan = build_voice(*keys)
    model = gan.task.generator
    before = copy.deepcopy(model.state_dict())
    metrics = gan([speech()], 0, 1e-3)
    assert not metrics["skipped"]
    assert ("loss/phase" in metrics) == (name.split()[0] in ("apnet", "rndvoc"))
    changed = {key.split(".")[0] for key, weight in model.state_dict().items() if not torch.equal(weight, before[key])}
    assert changed >= {"decoder", "decoder_speaker", "posterior", "flow"}
    assert model.decode(torch.randn(1, 4, 20), model.speakers.weight[:1, :, None]).shape == (1, 20 * HOP)


def test_checkpointing_and_the_second_pass_repeat_real_draws():
    gan, sounds = build_voice("train.micro_batch=2"), []
    gan.task.generator.decoder.register_forward_hook(lambda _, __, wave: sounds.append(wave.detach()))
    plain = gradients_of(gan, [speech()])
    torch.testing.assert_close(sounds[:2], sounds[2:])
    recomputing = build_voice("train.micro_batch=2", "train.checkpointing=true")
    assert distance(gradients_of(recomputing, [speech()])[1], plain[1]) < 1e-5


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_half_precision_follows_fp32_and_spares_the_splines(fixed_draws, precision, dtype):
    gan, used = build_voice(f"train.precision={precision}"), {}
    model = gan.task.generator
    layers = {"attention": model.text_encoder.layers[0].attention, "spline": model.durations.flow.couplings[0]}
    for name, layer in layers.items():
        layer.register_forward_hook(lambda _, __, output, name=name: used.update({name: output.dtype}))
    if precision == "fp16":
        gan.scaler.load_state_dict(gan.scaler.state_dict() | {"scale": 4.0})
    for half, full in zip(gradients_of(gan, [speech()]), gradients_of(build_voice(), [speech()]), strict=True):
        assert torch.cosine_similarity(half, full, 0) > 0.9
    assert used == {"attention": dtype, "spline": torch.float32}


@pytest.mark.parametrize(
    ("recipe", "rate"), [("vits", 16000), ("vits_medium", 44100), ("vits_quick", 8000), ("vits_quick", 48000)]
)
def test_narrowed_recipes_step_at_other_sample_rates(recipe, rate):
    narrow = [f"discriminators.{name}.width=0.05" for name in load_recipe(recipe).discriminators.enabled]
    config = load_recipe(recipe, [f"audio.sample_rate={rate}", *narrow, "model.channels=16"])
    batch = speech((50,), (9,), config.audio.hop, config.data.segment // config.audio.hop)
    metrics = config.build_step(CPU, VOCABULARY)([batch], 10**5, 1e-4)
    assert metrics["loss/adversarial"] > 0
    assert not metrics["skipped"]


def test_long_clips_take_no_more_memory_than_the_limit_allows():
    def peak(frames, limit):
        batch = [speech([frames] * 4, [9] * 4)]
        with LiveTensors() as tensors:
            build_voice(f"train.micro_batch_frames={limit}")(batch, 0, 1e-3)
        return tensors.peak - batch[0].audio.nbytes

    limited = peak(400, 410)
    assert limited < 1.05 * peak(100, 410)
    assert peak(400, "null") > 2 * limited


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("voice", [True, False])
def test_a_dry_run_changes_nothing(precision, voice):
    options = [f"train.precision={precision}", "train.ema=0.9"]
    gan, batch = (build_voice(*options), [speech()]) if voice else (tiny(*options).build_step(CPU), crops())
    if precision == "fp16":
        gan.scaler.load_state_dict(gan.scaler.state_dict() | {"scale": 1.0})
    assert not gan(batch, 0, 1e-3)["skipped"]
    before = copy.deepcopy(gan.state_dict())
    gan.dry_run(batch)
    assert_identical(gan.state_dict(), before)
