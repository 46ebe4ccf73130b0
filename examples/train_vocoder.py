"""Train HiFi-GAN on WAV files with tenuto's core alone: `python examples/train_vocoder.py FOLDER OUT.pt STEPS`.

It gives the weights of `tenuto train hifigan_v1`. That command adds a memory plan, resuming, logs and checks.
"""

import sys
from pathlib import Path
from statistics import fmean

import torch

from tenuto.chunking import apply_in_chunks
from tenuto.data.audio import probe
from tenuto.data.batches.crops import CropLoader
from tenuto.data.clips.corpus import Clip, Corpus, choose_held_out
from tenuto.dsp import AudioSpec, LogMel
from tenuto.gan.optimizer import OptimizerConfig
from tenuto.gan.state import GAN, Phase, StepConfig
from tenuto.gan.step import train_step
from tenuto.gan.tasks import VocoderTask
from tenuto.losses import LossConfig
from tenuto.models.base import Generator
from tenuto.models.discriminators.waveform import MultiPeriodConfig, MultiScaleConfig
from tenuto.models.hifigan import HiFiGANConfig
from tenuto.runtime.devices import pick_device
from tenuto.speedups.cpu_conv import use_cpu_convolutions

# The defaults of these sections are HiFi-GAN V1's.
AUDIO, MODEL, LOSS, OPTIMIZER, STEP = AudioSpec(), HiFiGANConfig(), LossConfig(), OptimizerConfig(), StepConfig()
DISCRIMINATORS = {"mpd": MultiPeriodConfig(), "msd": MultiScaleConfig()}
BATCH_SIZE, SEGMENT, VALIDATE_EVERY = 16, 8192, 1000


def train(folder: Path, out: Path, steps: int, device: torch.device) -> None:
    clips = Corpus(Clip(path, path.name, *probe(path)) for path in sorted(folder.glob("*.wav")))
    held_out = choose_held_out(clips, fraction=0.05)
    training = clips.select(name not in held_out for name in clips.names())
    validation = clips.select(name in held_out for name in clips.names())
    loader = CropLoader(training, BATCH_SIZE, STEP.seed, AUDIO.sample_rate, SEGMENT)

    torch.manual_seed(STEP.seed)
    generator = MODEL.build(AUDIO)
    task = VocoderTask(generator, AUDIO, LOSS)
    discriminators = {name: config.build(AUDIO.sample_rate) for name, config in DISCRIMINATORS.items()}
    gan = GAN(task, discriminators, STEP, LOSS, OPTIMIZER, device)
    use_cpu_convolutions(gan.networks)  # optional

    for step, batch in zip(range(steps), loader.batches(), strict=False):
        real = torch.from_numpy(batch.arrays).to(device)
        gan.set_lr(OPTIMIZER.lr_at(step, epoch=step // loader.steps_per_epoch))
        metrics = train_step(gan, gan.prepare(real, step), Phase(), {})

        if (step + 1) % VALIDATE_EVERY == 0 or step + 1 == steps:
            error = validate(generator, task.mel, validation, device)
            print(f"step {step + 1}  mel loss {metrics['loss/mel']:.2f}  validation mel error {error:.3f}")
            torch.save(gan.state_dict(), out)


def validate(generator: Generator, log_mel: LogMel, clips: Corpus, device: torch.device) -> float:
    """The mel error of copy synthesis. Clips go through in chunks, so their length does not affect memory."""

    def frame_errors(real: torch.Tensor) -> torch.Tensor:
        mel = log_mel(real[None].to(device))
        error: torch.Tensor = (log_mel(generator(mel)) - mel).abs().mean((0, 1))
        return error

    errors = []
    context = generator.context + 2 * AUDIO.overlap  # each of the two STFTs looks a little further
    for clip in clips:
        pieces = map(torch.from_numpy, clip.read_pieces(AUDIO.sample_rate))
        chunks = apply_in_chunks(frame_errors, pieces, context, takes=AUDIO.hop)
        errors.append(torch.cat(list(chunks)).mean().item())
    return fmean(errors)


if __name__ == "__main__":
    train(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), pick_device(None))
