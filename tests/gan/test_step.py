"""The step's savings change no gradient, and its guards hold."""

import copy

import pytest
import torch
from torch.nn.functional import l1_loss

from helpers import (
    CPU,
    GENERATORS,
    LOG_STFT,
    SPECTRAL,
    assert_identical,
    crops,
    distance,
    flat_gradient,
    gradients_of,
    tiny,
)
from tenuto.dsp import LogMel
from tenuto.losses import STFTLoss, multiscale_mel_loss
from tenuto.memory.usage import LiveTensors
from tenuto.speedups import cpu_conv
from tenuto.training.stages import StageFollower

RATE = 1e-3
FOUR = ["hifigan", "vocos with prior", "bigvgan", "apnet centered"]
PLANS = {
    "whole": [],
    "checkpointing": ["train.checkpointing=true"],
    "uneven micro-batches": ["train.micro_batch=3"],
    "both": ["train.micro_batch=1", "train.checkpointing=true"],
}


def weights_of(module):
    return torch.nn.utils.parameters_to_vector(module.parameters()).detach()


def textbook_gradients(config, real):
    """All discriminators' graphs at once, and one backward pass for each update."""
    gan = config.build_step(CPU)
    generator, discriminators, mel = gan.task.generator, [*gan.discriminators.values()], LogMel(config.audio)
    adamw = torch.optim.AdamW(gan.discriminators.parameters(), RATE, (0.8, 0.99))
    fake, own = generator.forward_with_losses(mel(real), real)
    fake, hinge = fake[:, : real.shape[1]], config.loss.objective == "hinge"
    weights = []
    for family in config.discriminators.enabled.values():
        count = len(family.build(8000))
        weights += [family.weight / (count if config.loss.reduction == "mean" else 1)] * count

    loss = 0
    for discriminator, weight in zip(discriminators, weights, strict=True):
        discriminator.update_spectral_norm()
        of_real, of_fake = discriminator(real).logits, discriminator(fake.detach()).logits
        loss += (
            weight * ((1 - of_real).relu() + (1 + of_fake).relu() if hinge else (1 - of_real) ** 2 + of_fake**2).mean()
        )
    loss.backward()
    discriminator_gradient = flat_gradient(gan.discriminators.parameters())
    adamw.step()

    mel = LogMel(config.audio.for_mel_loss(None))
    loss = sum(own.values()) + config.loss.mel * l1_loss(mel(fake), mel(real))
    loss += config.loss.multiscale_mel * multiscale_mel_loss(8000)(real, fake)
    loss += config.loss.stft * STFTLoss(config.audio, 3)(real, fake)
    for discriminator, weight in zip(discriminators, weights, strict=True):
        discriminator.update_spectral_norm()
        target, output = discriminator(real), discriminator(fake)
        fooling = ((1 - output.logits).relu() if hinge else (1 - output.logits) ** 2).mean()
        loss += weight * (fooling + 2 * sum(map(l1_loss, target.features, output.features)))
    loss.backward()
    return discriminator_gradient, flat_gradient(generator.parameters())


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("generator", GENERATORS)
def test_every_plan_gives_the_textbook_gradients(generator, plan):
    config = tiny(*GENERATORS[generator], *PLANS[plan])
    ours, expected = gradients_of(config.build_step(CPU), crops()), textbook_gradients(config, crops())
    assert max(distance(*pair) for pair in zip(ours, expected, strict=True)) < 1e-4


@pytest.mark.parametrize(("plan", "tolerance"), [("whole", 1e-4), ("both", 3e-3)])
def test_the_log_discriminator_gives_the_textbook_gradients(plan, tolerance):
    """Micro-batches round differently, and the logarithm magnifies that in the quietest bins."""
    config = tiny(*GENERATORS["source filter"], LOG_STFT, *PLANS[plan])
    ours, expected = gradients_of(config.build_step(CPU), crops()), textbook_gradients(config, crops())
    assert max(distance(*pair) for pair in zip(ours, expected, strict=True)) < tolerance


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("mix", [[], SPECTRAL, [*SPECTRAL, "loss.objective=hinge", "loss.reduction=mean"]])
def test_the_discriminators_gradient_reaches_the_generator_exactly(plan, mix):
    """Without the mel loss, whose far larger gradient could hide a fault."""
    config = tiny("loss.mel=0", *PLANS[plan], *mix)
    ours, expected = gradients_of(config.build_step(CPU), crops()), textbook_gradients(config, crops())
    # Through the spectral discriminators, rounding alone reaches 1e-4 on some thread counts.
    assert max(distance(*pair) for pair in zip(ours, expected, strict=True)) < (3e-4 if mix else 1e-4)


def test_a_micro_batch_repeats_its_random_draws():
    gan = tiny("train.micro_batch=2").build_step(CPU)
    draws = []
    gan.task.generator.register_forward_hook(lambda *_: draws.append(torch.rand(()).item()))
    gan(crops(), 0, RATE)
    gan(crops(), 1, RATE)
    assert draws[:2] == draws[2:4]
    assert len(set(draws)) == 4


def peak_bytes(rows, *overrides):
    with LiveTensors() as tensors:
        gan, batch = tiny(*overrides).build_step(CPU), crops(rows, 4096)
        for step in range(2):
            gan(batch, step, RATE)
    return tensors.peak - 3 * batch.nbytes  # the crops, their copies and the gradient of those


def test_micro_batches_make_the_peak_independent_of_the_batch():
    assert peak_bytes(8, "train.micro_batch=2") == pytest.approx(peak_bytes(4, "train.micro_batch=2"), rel=0.01)
    assert peak_bytes(8) > 2 * peak_bytes(8, "train.micro_batch=2")


@pytest.mark.parametrize("kind", ["hifigan", "vocos"])
def test_checkpointing_lowers_the_peak(kind):
    size = [f"model.kind={kind}", "model.channels=64"]
    assert peak_bytes(4, *size, "train.checkpointing=true") < 0.8 * peak_bytes(4, *size)


def test_one_discriminator_is_alive_at_a_time():
    def peak(periods):
        return peak_bytes(8, "discriminators.msd=null", f"discriminators.mpd.periods={periods}")

    assert peak([2] * 6) < 1.05 * peak([2, 2])


def test_no_gradient_or_graph_outlives_the_step():
    gan = tiny().build_step(CPU)
    metrics = gan(crops(), 0, RATE)
    assert all(weight.grad is None for weight in [*gan.task.parameters(), *gan.discriminators.parameters()])
    assert all(figure.ndim == 0 and not figure.requires_grad for figure in metrics.values())


@pytest.mark.parametrize("generator", FOUR)
@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_half_precision_follows_fp32(generator, precision, dtype, monkeypatch):
    # oneDNN's bf16 kernels leave part of a weight's gradient unwritten for an input of one column, as here.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    overrides = [*GENERATORS[generator], *SPECTRAL, "train.micro_batch=2", "train.checkpointing=true"]
    gan = tiny(*overrides, f"train.precision={precision}").build_step(CPU)
    used = set()
    first = next(layer for layer in gan.task.generator.modules() if isinstance(layer, torch.nn.Conv1d))
    for layer in (first, gan.discriminators.mpd0.layers[1], gan.discriminators.cqt0.layers[1]):
        layer.register_forward_hook(lambda _, __, output: used.add(output.dtype))
    if precision == "fp16":
        gan.scaler.load_state_dict(gan.scaler.state_dict() | {"scale": 16.0})
    ours, expected = gradients_of(gan, crops()), gradients_of(tiny(*overrides).build_step(CPU), crops())
    assert used == {dtype}
    for half, full in zip(ours, expected, strict=True):
        assert torch.cosine_similarity(half, full, 0) > 0.9
        assert half.norm().item() == pytest.approx(full.norm().item(), rel=0.2)  # so the loss scale was taken out again


def test_fp16_lowers_its_scale_until_the_step_fits():
    gan = tiny("train.precision=fp16").build_step(CPU)
    gan.scaler.load_state_dict(gan.scaler.state_dict() | {"scale": 2.0**24})
    start, step = weights_of(gan.task), 0
    while (metrics := gan(crops(), step, RATE))["skipped"]:
        assert metrics["loss_scale"] == 2.0 ** (24 - step) >= 1
        assert_identical(weights_of(gan.task), start)
        step += 1
    assert step > 0
    assert 0 < distance(weights_of(gan.task), start) < 1


@pytest.mark.parametrize("fused", [True, False])
def test_a_non_finite_step_changes_no_weight_or_moment(fused):
    gan = tiny("optimizer.clip_norm=1").build_step(CPU)
    for optimizer in (gan.generator_optimizer, gan.discriminator_optimizer):
        optimizer.fused = optimizer.adamw.param_groups[0]["fused"] = fused  # unfused, as on Apple's GPUs

    def state():
        moments = [gan.generator_optimizer.state_dict(), gan.discriminator_optimizer.state_dict()]
        return copy.deepcopy([weights_of(gan.task), weights_of(gan.discriminators), *moments])

    assert not gan(crops(), 0, RATE)["skipped"]
    before, poisoned = state(), crops()
    poisoned[2, 100] = torch.nan
    assert gan(poisoned, 1, RATE)["skipped"]
    assert_identical(state(), before)
    assert not gan(crops(), 2, RATE)["skipped"]
    assert 0 < distance(state()[0], before[0]) < 1


def test_clipping_bounds_the_generator_and_each_family_and_reports_the_norm_before_it():
    free = gradients_of(tiny().build_step(CPU), crops())
    gan = tiny("optimizer.clip_norm=0.5").build_step(CPU)
    discriminators, generator = gradients_of(gan, crops())
    clipped = [
        *discriminators.tensor_split(
            [sum(len(weights_of(discriminator)) for discriminator in [*gan.discriminators.values()][:2])]
        ),
        generator,
    ]
    assert [gradient.norm().item() for gradient in clipped] == pytest.approx([0.5] * 3, rel=1e-3)
    metrics = tiny("optimizer.clip_norm=0.5").build_step(CPU)(crops(), 0, RATE)
    assert metrics["grad_norm/discriminator"].item() == pytest.approx(free[0].norm().item(), rel=1e-4)


def test_opening_steps_leave_the_discriminators_alone():
    config = tiny("train.reconstruction_steps=2")
    gan = config.build_step(CPU)
    follower = StageFollower(gan, config.schedule, config.optimizer)
    start = weights_of(gan.discriminators)
    for step in range(3):
        metrics = gan(follower.before_step(crops(), step), step, RATE)
        assert ("loss/adversarial" in metrics) == (step == 2)
        assert torch.equal(weights_of(gan.discriminators), start) == (step < 2)


def test_the_moving_average():
    gan = tiny("train.ema=0.2").build_step(CPU)
    expected = weights_of(gan.task)
    for step, decay in enumerate([1 / 10, 2 / 11, 0.2, 0.2]):
        gan(crops(), step, RATE)
        expected = decay * expected + (1 - decay) * weights_of(gan.task)
    torch.testing.assert_close(weights_of(gan.eval_generator), expected)
    assert not torch.allclose(expected, weights_of(gan.task))


def test_the_rate_warms_up_and_decays_by_steps():
    config = tiny("optimizer.decay=0.5", "optimizer.decay_every=10", "optimizer.warmup_steps=3").optimizer
    assert [config.lr_at(step, epoch=99) for step in (0, 3, 9, 25)] == pytest.approx([5e-4, 2e-3, 2e-3, 5e-4])
    assert config.half_life(steps_per_epoch=7) == pytest.approx(10)


def test_the_cosine_schedule():
    config = tiny("optimizer.decay=1", "optimizer.cosine_steps=60").optimizer
    assert [config.lr_at(step, epoch=9) for step in (0, 20, 30, 60)] == pytest.approx([2e-3, 1.5e-3, 1e-3, 0])


def test_biases_and_gains_can_be_spared_weight_decay_from_any_step_on():
    def after_two_steps(*overrides):
        first, second = tiny().build_step(CPU), tiny(*overrides).build_step(CPU)
        first(crops(), 0, RATE)
        second.load_state_dict(first.state_dict())
        second(crops(), 1, RATE)
        return dict(second.task.generator.named_parameters())

    free = after_two_steps("optimizer.weight_decay=0", "loss.adversarial=0", "loss.feature_matching=0")
    options = "optimizer.weight_decay=5", "loss.adversarial=0", "loss.feature_matching=0"
    spared, decayed = after_two_steps(*options, "optimizer.weight_decay_on_biases=false"), after_two_steps(*options)
    for name, weight in spared.items():
        assert not torch.equal(free[name], decayed[name])
        assert_identical(weight, (free if name.endswith(("bias", "original0")) else decayed)[name])


def test_a_step_by_blocks_has_the_same_gradients_on_any_cpu(monkeypatch):
    config = tiny("model.channels=64", "model.block_kernels=[7,3]", "discriminators.msd={width: 0.25}")
    transforms, used, gradients = cpu_conv._transforms, [], []
    monkeypatch.setattr(cpu_conv, "_transforms", lambda taps: used.append(taps) or transforms(taps))
    for wanted in (False, True):
        monkeypatch.setattr(cpu_conv, "BLOCKS_PAY", wanted)
        gradients.append(gradients_of(config.build_step(CPU), crops(4, 2048)))
        assert (7 in used) == wanted
    assert max(map(distance, *gradients)) < 1e-3
