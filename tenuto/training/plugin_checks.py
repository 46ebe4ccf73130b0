"""Trying a plug-in's generator before the first step: its output's shape, and the receptive field that it declares."""

import math

import torch
from torch import Tensor

from tenuto.config import plugins
from tenuto.config.schema import Config
from tenuto.dsp import AudioSpec
from tenuto.models.base import Generator
from tenuto.models.voice import VoiceConfig
from tenuto.runtime import limits
from tenuto.runtime.messages import TenutoError, warn

MARGIN = 32  # frames beyond the declared context in which a larger receptive field is looked for
TOLERANCE = 1e-4  # of the output's peak


@torch.no_grad()
def check_plugin_generator(config: Config) -> None:
    model, audio = config.model, config.audio
    if isinstance(model, VoiceConfig):
        audio = model.decoder_audio(audio)
        model = model.decoder
    if ("model", model.kind) not in plugins.available():
        return
    with torch.random.fork_rng([]):
        generator = model.build(audio)
        name = type(generator).__name__
        if not isinstance(generator, Generator) or getattr(generator, "context", -1) not in range(limits.CONTEXT + 1):
            raise TenutoError(
                f"{name} must derive from tenuto.models.base.Generator and set self.context, its one-sided receptive "
                f"field in frames, from 0 to {limits.CONTEXT:,}."
            )
        reach = _receptive_field(generator.eval(), audio)
    problem = f"{name} sets context = {generator.context}, but a frame changes its output"
    if reach >= generator.context + MARGIN:  # as with attention or a norm over time, where no context is enough
        warn(f"{problem} {reach} frames away or more. So its output in chunks will differ from that on a whole clip.")
    elif reach > generator.context:
        raise TenutoError(f"{problem} {reach} frames away. Chunks would be wrong at their edges, so raise its context.")


def _receptive_field(generator: Generator, audio: AudioSpec) -> int:
    """Change the middle frame of a random mel, and see how many frames away the output changes."""
    torch.manual_seed(0)
    for weight in generator.parameters():
        if not weight.any():  # a layer that starts at zero would hide those before it
            weight.normal_(std=0.02)
    middle = generator.context + MARGIN
    mel = torch.randn(1, audio.bands, 2 * middle + 1) - 5
    before = _generate(generator, mel, audio.hop)
    mel[..., middle] += 3
    changed = ((_generate(generator, mel, audio.hop) - before).abs() > TOLERANCE * before.abs().max()).nonzero()
    return max((abs(math.floor(sample / audio.hop) - middle) for sample in changed.flatten().tolist()), default=0)


def _generate(generator: Generator, mel: Tensor, hop: int) -> Tensor:
    torch.manual_seed(0)  # in case it draws noise
    wave, frames = generator(mel), mel.shape[2]
    if not isinstance(wave, Tensor) or wave.shape not in ((1, frames * hop), (1, (frames - 1) * hop)):
        found = tuple(wave.shape) if isinstance(wave, Tensor) else f"a {type(wave).__name__}"
        raise TenutoError(
            f"{type(generator).__name__} returns {found} for a mel of {tuple(mel.shape)}. Its forward must return "
            f"(batch, frames x audio.hop), here {(1, frames * hop)}."
        )
    return wave[0]
