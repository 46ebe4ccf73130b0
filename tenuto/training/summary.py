"""What the user is told before the first step."""

import math
from collections import Counter

from torch import nn

from tenuto.config.schema import Config
from tenuto.data.corpus import Corpus
from tenuto.data.utterances import UtteranceLoader
from tenuto.gan.runner import StepRunner
from tenuto.runtime.devices import describe_device
from tenuto.runtime.messages import duration, plural, row, shorten, warn
from tenuto.runtime.units import gib
from tenuto.training.dataset import TrainingData


def summarise(
    config: Config,
    training_data: TrainingData,
    gan: StepRunner,
    workers: int,
    limit: float,
    expected: float | None,
    budget: float,
) -> None:
    split, loader, steps_per_epoch = training_data.split, training_data.loader, training_data.loader.steps_per_epoch
    audio, train, optimizer = config.audio, config.train, config.optimizer
    families = " + ".join(config.discriminators.enabled)
    joining = f", from step {train.reconstruction_steps + 1:,}" if train.reconstruction_steps else ""
    if gan.warm_up:
        joining += f"; up to step {gan.warm_up.stop:,} they warm up, and only new parts of the generator learn"
    half_life = optimizer.half_life(steps_per_epoch)
    rows = {
        "data": _describe(split.training, config),
        "validation": _describe(split.validation, config),
        **(_describe_voice(loader, config) if isinstance(loader, UtteranceLoader) else {}),
        "audio": f"{audio.sample_rate:,} Hz, {audio.bands} mel bands, hop {audio.hop}",
        "generator": f"{config.model.kind}, {_size(gan.task.generator)}"
        + (f", moving average {train.ema}" if train.ema else "")
        + (f"; frozen: {', '.join(train.freeze)}" if train.freeze else ""),
        "critics": f"{families}, {_size(gan.discriminators)}{joining}" if families else "none",
        "device": f"{describe_device(gan.device)}, {gan.precision}, {plural(workers, 'loader worker')}",
        "batch": f"{plural(train.batch_size, 'clip')}, {config.data.segment:,} samples of each"
        + (f", shared by {gan.ranks.world_size} ranks" if gan.ranks.world_size > 1 else "")
        + f"; {plural(steps_per_epoch, 'step')} an epoch",
        "memory": f"{gib(expected) if expected else 'an unknown part'} of {gib(budget)}: {gan.plan}",
        "rate": f"{optimizer.learning_rate:g}"
        + (f", halving every {half_life:,.0f} steps" if math.isfinite(half_life) else "")
        + (f", along a cosine to zero at step {optimizer.cosine_steps:,}" if optimizer.cosine_steps else ""),
        "until": f"step {train.steps:,}" + (f", or for {duration(limit)}" if math.isfinite(limit) else ""),
    }
    for name, text in rows.items():
        row(name, text)
    if gan.warm_up and train.steps <= gan.warm_up.stop:
        warn(
            "the run ends while its critics warm up, so the base learns nothing. "
            "Lower train.discriminator_warmup_steps."
        )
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


def _describe_voice(loader: UtteranceLoader, config: Config) -> dict[str, str]:
    rows = {"text": f"{config.text.symbols}, {plural(len(loader.vocabulary.symbols), 'symbol')}"}
    for kind in ("speaker", "language"):
        counts = Counter(getattr(clip, kind) for clip in loader.corpus)
        names = shorten([f"{name} ({plural(count, 'clip')})" for name, count in counts.most_common()], limit=8)
        balanced = "; balanced" if config.data.balance in (kind, "both") else ""
        rows[f"{kind}s"] = "one, with no name" if "" in counts else names + balanced
    frames = [shape.frames * config.audio.hop / config.audio.sample_rate for shape in loader.buckets.shapes]
    rows["buckets"] = (
        f"{len(frames)}, of {min(frames):.1f} to {max(frames):.1f} s; {loader.buckets.padding:.0%} padding"
    )
    return rows


def _size(model: nn.Module) -> str:
    return f"{sum(weight.numel() for weight in model.parameters()) / 1e6:.2f} M parameters"
