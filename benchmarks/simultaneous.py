"""Does a simultaneous update, which shares the critics' forward pass, reach the usual step's quality sooner?

Both train `vocoder_small` adversarially for the same CPU time, from each of a few seeds.
"""

import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from measure import data_parser
from tenuto.config.recipes import load_recipe
from tenuto.data.audio import read_whole
from tenuto.evaluation.metrics import Pair, available_metrics
from tenuto.gan.plan import Plan
from tenuto.gan.runner import StepRunner
from tenuto.inference.vocoder import Vocoder
from tenuto.losses import feature_matching_loss
from tenuto.models.base import Generator, cached_weight_norm
from tenuto.runtime.devices import send
from tenuto.training.dataset import load_data

SCORES = ("mel_l1", "stft_error", "pesq")


def simultaneous_step(gan: StepRunner, batch: Any, step: int, rate: float) -> None:
    """Seven passes through the critics for nine: the generator meets them as they were before their update."""
    (part,) = gan.task.split(batch, Plan(), gan.task.count(batch))
    real, fake, _, losses = part(True)
    wave, waveform_grad, miss = fake.detach().requires_grad_(), torch.zeros_like(fake), gan.loss.miss
    for discriminator in [*gan.discriminators.values()]:
        with cached_weight_norm(discriminator):
            target, output = discriminator(real), discriminator(wave)
            matching = feature_matching_loss([each.detach() for each in target.features], output.features)
            fooling = gan.loss.adversarial * miss(output.logits, True) + gan.loss.feature_matching * matching
            waveform_grad += torch.autograd.grad(discriminator.loss_weight * fooling, wave, retain_graph=True)[0]
            (discriminator.loss_weight * (miss(target.logits, True) + miss(output.logits, False))).backward()
    (sum(losses.values()) + (fake * waveform_grad).sum()).backward()
    for optimizer in filter(None, (gan.discriminator_optimizer, gan.generator_optimizer)):
        optimizer.update(rate, torch.tensor(True))


def trial(data: Path, seed: int, seconds: float, simultaneous: bool) -> str:
    config = load_recipe("vocoder_small", [f"train.seed={seed}", "train.reconstruction_steps=0", "train.ema=null"])
    training_data, gan, step = load_data(config, [data], None, None), config.build_step(torch.device("cpu")), 0
    batches, end = training_data.loader.batches(0, 0, 0), time.process_time() + seconds
    while time.process_time() < end:
        given = send(next(batches).arrays, gan.device), step, config.optimizer.lr_at(step, 0)
        simultaneous_step(gan, *given) if simultaneous else gan(*given)
        step += 1
    assert isinstance(gan.eval_generator, Generator)
    rate, vocoder, metrics = config.audio.sample_rate, Vocoder(gan.eval_generator, config.audio), available_metrics()
    waves = [read_whole(clip.path, rate) for clip in training_data.split.validation]
    pairs = [Pair(np.stack([wave, vocoder.vocode(wave)]), rate) for wave in waves]
    return f"{step} steps, " + ", ".join(f"{name} {np.mean(list(map(metrics[name], pairs))):.3f}" for name in SCORES)


if __name__ == "__main__":
    parser = data_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=75)
    args = parser.parse_args()
    for seed in (1, 2):
        for name in ("alternating", "simultaneous"):
            print(f"seed {seed}, {name}: {trial(args.data, seed, args.seconds, name == 'simultaneous')}", flush=True)
