"""What the user is told before the first step."""

import math
from collections import Counter

from torch import nn

from tenuto.config import Config
from tenuto.data.corpus import Corpus, Split
from tenuto.devices import describe_device
from tenuto.messages import duration, note, plural, warn
from tenuto.step import GANStep


def summarise(config: Config, split: Split, gan: GANStep, steps_per_epoch: int, workers: int, limit: float) -> None:
    audio, train, optimizer = config.audio, config.train, config.optimizer
    families = " + ".join(name for name, family in vars(config.discriminators).items() if family)
    joining = f", from step {train.reconstruction_steps + 1:,}" if train.reconstruction_steps else ""
    half_life = optimizer.half_life(steps_per_epoch)
    rows = {
        "data": _describe(split.training, config),
        "validation": _describe(split.validation, config),
        "audio": f"{audio.sample_rate:,} Hz, {audio.bands} mel bands, hop {audio.hop}",
        "generator": f"{config.model.kind}, {_size(gan.task.generator)}"
        + (f", moving average {train.ema}" if train.ema else ""),
        "critics": f"{families}, {_size(gan.discriminators)}{joining}" if families else "none",
        "device": f"{describe_device(gan.device)}, {gan.precision}, {plural(workers, 'loader worker')}",
        "batch": f"{plural(train.batch_size, 'crop')} of {config.data.segment:,} samples"
        + (f", {min(train.micro_batch, train.batch_size)} at a time" if train.micro_batch else "")
        + (", with gradient checkpointing" if train.checkpointing else "")
        + f"; {plural(steps_per_epoch, 'step')} an epoch",
        "rate": f"{optimizer.learning_rate:g}"
        + (f", halving every {half_life:,.0f} steps" if math.isfinite(half_life) else ""),
        "until": f"step {train.steps:,}" + (f", or for {duration(limit)}" if math.isfinite(limit) else ""),
    }
    for name, text in rows.items():
        note(f"{name:<11} {text}")
    if not optimizer.decay_every and half_life * 50 < train.steps and not math.isfinite(limit):
        warn(
            f"the rate decays once an epoch, and epochs this short take it near zero by step {10 * half_life:,.0f}. "
            "For the pace that it has on LJSpeech, set optimizer.decay_every=810."
        )


def _describe(corpus: Corpus, config: Config) -> str:
    rate = config.audio.sample_rate
    parts = [plural(len(corpus), "clip"), duration(corpus.seconds)]
    parts += [
        f"{count:,} {'up' if other < rate else 'down'}sampled from {other:,} Hz"
        for other, count in sorted(Counter(corpus.sample_rates).items())
        if other != rate
    ]
    lengths = zip(corpus.samples, corpus.sample_rates, strict=True)
    if short := sum(samples * rate < config.data.segment * other for samples, other in lengths):
        parts.append(f"{short:,} shorter than a crop")
    return ", ".join(parts)


def _size(model: nn.Module) -> str:
    return f"{sum(weight.numel() for weight in model.parameters()) / 1e6:.2f} M parameters"
