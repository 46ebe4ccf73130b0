"""The summary that `tenuto train` prints before the first step."""

import math
from collections import Counter

from torch import nn

from tenuto.config.schema import Config
from tenuto.data.batches.crops import CropLoader
from tenuto.data.batches.utterances import UtteranceLoader
from tenuto.data.clips.corpus import Corpus
from tenuto.data.clips.scanning import Split
from tenuto.gan.state import GAN
from tenuto.runtime.devices import describe_device
from tenuto.runtime.messages import duration, plural, row, shorten, warn
from tenuto.runtime.units import gib
from tenuto.training.dataset import TrainingData
from tenuto.training.run_folder import LEFT_OUT
from tenuto.training.stages import StageFollower

DISCRIMINATOR_NAMES = {
    "mpd": "multi-period",
    "msd": "multi-scale",
    "light_scale": "VITS's single-scale",
    "mrd": "multi-resolution",
    "band_mrd": "multi-band",
    "ms_stft": "multi-scale STFT",
    "cqt": "constant-Q",
    "log_stft": "log-magnitude STFT",
}


def summarise(
    config: Config,
    data: TrainingData,
    follower: StageFollower,
    workers: int,
    seconds: float,
    peak: float | None,
    budget: float,
) -> None:
    """`seconds` is the time limit. `peak` is the estimated memory in bytes, if there is an estimate."""
    audio, train, optimizer, loader = config.audio, config.train, config.optimizer, data.loader
    gan, stages = follower.gan, follower.stages
    half_life = optimizer.half_life(loader.steps_per_epoch)
    expected = f"{gib(peak)} expected" if peak else "not estimated"
    lines = {
        "training data": _describe_clips(data.split.training, config),
        "validation data": _describe_clips(data.split.validation, config),
        **({"takes": takes} if (takes := _describe_takes(data.split)) else {}),
        **(_describe_voice(loader, config) if isinstance(loader, UtteranceLoader) else {}),
        "audio": f"{audio.sample_rate:,} Hz, {audio.bands} mel bands, a frame every {audio.hop} samples",
        "generator": f"{config.model.kind}, {_size(gan.task.generator)}"
        + (f"; validation uses a moving average of its weights (decay {train.ema})" if train.ema else "")
        + (f"; frozen: {', '.join(train.freeze)}" if train.freeze else ""),
        "discriminators": _describe_discriminators(config, gan),
        "device": f"{describe_device(gan.device)}, {gan.precision}"
        + (f"; audio is read by {plural(workers, 'worker')}" if workers else ""),
        "batch": f"{plural(train.batch_size, 'clip')}, of which {config.data.segment:,} samples each are generated"
        + (f", split over {gan.ranks.world_size} processes" if gan.ranks.world_size > 1 else "")
        + f"; an epoch is {plural(loader.steps_per_epoch, 'step')}",
        "memory": f"{expected}, within a budget of {gib(budget)}; {gan.plan}",
        "learning rate": f"{optimizer.learning_rate:g}"
        + (f", halving every {half_life:,.0f} steps" if math.isfinite(half_life) else "")
        + (f", down to {optimizer.decay_floor * optimizer.learning_rate:g}" if optimizer.decay_floor else "")
        + (f", with cosine decay to zero at step {optimizer.cosine_steps:,}" if optimizer.cosine_steps else ""),
        "stops": f"at step {train.steps:,}" + (f", or in {duration(seconds)} from now" if seconds < math.inf else ""),
    }
    if isinstance(loader, CropLoader) and loader.balances_speakers:
        lines["training data"] += f"; {plural(len(set(loader.corpus.speakers())), 'speaker')} drawn equally often"
    if all(stage.config.learning_rate for stage in stages):
        lines["learning rate"] = "set by each stage, and falling to zero within it"
    if len(stages) > 1:
        lengths = [plural(stage.config.steps, "step") if stage.config.steps else "the rest" for stage in stages]
        lines["stages"] = ", ".join(f"{stage.name} ({length})" for stage, length in zip(stages, lengths, strict=True))
    if gan.device.type == "cuda" and len(loader.shapes) > 1:
        shapes = plural(len(loader.shapes), "batch shape")
        lines["first steps"] = f"cuDNN now tunes itself for each of {shapes}, so the first step of each is slow"
    for heading, text in lines.items():
        row(heading, text)
    if follower.stage_at(train.steps - 1).name == "warm-up":
        warn(
            "training ends before the discriminator warm-up does, so the pretrained generator weights will not change. "
            "Raise --steps, or lower train.discriminator_warmup_steps."
        )


def _describe_discriminators(config: Config, gan: GAN) -> str:
    names = [f"{DISCRIMINATOR_NAMES.get(key, 'plug-in')} ({key})" for key in config.discriminators.enabled]
    return f"{' + '.join(names)}, {_size(gan.discriminators)}" if names else "none"


def _describe_clips(corpus: Corpus, config: Config) -> str:
    sample_rate = config.audio.sample_rate
    parts = [plural(len(corpus), "clip"), duration(corpus.seconds)]
    parts += [
        f"{count:,} {'up' if other < sample_rate else 'down'}sampled from {other:,} Hz"
        for other, count in sorted(Counter(corpus.sample_rates).items())
        if other != sample_rate
    ]
    lengths = zip(corpus.samples, corpus.sample_rates, strict=True)
    if short := sum(samples * sample_rate < config.data.segment * other for samples, other in lengths):
        parts.append(f"{short:,} padded with silence to {config.data.segment:,} samples")
    return ", ".join(parts)


def _describe_takes(split: Split) -> str:
    cut, gains = 0.0, []
    for clip in split.training:
        if not clip.edit:
            return ""
        cut += (clip.samples - clip.kept_samples) / clip.sample_rate
        gains.append(20 * math.log10(clip.edit.gain))
    left_out = f"{plural(len(split.left_out), 'clip')}, which {LEFT_OUT} lists" if split.left_out else "none"
    return (
        f"{duration(cut)} of silence is cut; gains of {min(gains):+.0f} to {max(gains):+.0f} dB give one level; "
        f"left out for a wrong transcript: {left_out}"
    )


def _describe_voice(loader: UtteranceLoader, config: Config) -> dict[str, str]:
    symbols = "characters" if config.text.symbols == "characters" else "phonemes"
    lines = {"text": f"read as {symbols}, with {plural(len(loader.vocabulary.symbols), 'different symbol')}"}
    for kind in ("speaker", "language"):
        counts = Counter(getattr(clip, kind) for clip in loader.corpus)
        names = shorten([f"{name} ({plural(count, 'clip')})" for name, count in counts.most_common()], limit=8)
        balanced = "; each is drawn equally often" if config.data.balance in (kind, "both") else ""
        lines[f"{kind}s"] = "one, with no name" if "" in counts else names + balanced
    seconds = [shape.frames * config.audio.hop / config.audio.sample_rate for shape in loader.buckets.shapes]
    lines["padding"] = (
        f"clips are padded to one of {plural(len(seconds), 'length')} from {min(seconds):.1f} to {max(seconds):.1f} s; "
        f"{loader.buckets.padding:.0%} of all frames are padding"
    )
    return lines


def _size(model: nn.Module) -> str:
    return f"{sum(weight.numel() for weight in model.parameters()) / 1e6:.2f} M parameters"
