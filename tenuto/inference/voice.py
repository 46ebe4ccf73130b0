"""The one path from text to sound, and from one speaker's sound to another's: for validation, `say` and streaming."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import astuple
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tenuto.chunking import WINDOW, apply_in_chunks, keeping_length
from tenuto.config.schema import Config
from tenuto.data.audio import Wave
from tenuto.data.sentences import PreparedText, SynthesisConfig, choose, prepare
from tenuto.data.text import Vocabulary
from tenuto.dsp import STFT, AudioSpec
from tenuto.inference.vocoder import Array, checked, join
from tenuto.models.vits.layers import length_mask
from tenuto.models.vits.model import VITS
from tenuto.runtime.messages import TenutoError

TOKEN_SIZES = (64, 128, 256, 512)  # the only lengths that the text encoder sees
MAX_TOKEN_SECONDS = 5.0  # at speed 1. An untrained or diverged voice can ask for hours


def longest_token(audio: AudioSpec) -> float:
    """In frames."""
    return MAX_TOKEN_SECONDS * audio.sample_rate / audio.hop


class Segment(NamedTuple):
    """One line of a script."""

    frames: Tensor  # (L,), per token
    sound: Iterator[Wave]  # with the pause before it; use it up before asking for the next take


class Synthesizer:
    """Runs the networks, in bounded memory and few shapes. They must be in evaluation mode."""

    def __init__(self, model: VITS, audio: AudioSpec, vocabulary: Vocabulary, window: int = WINDOW) -> None:
        self.model, self.audio, self.vocabulary, self.window = model, audio, vocabulary, window
        self.device = next(model.parameters()).device
        self.stft = STFT(audio).to(self.device)

    def speak(self, script: PreparedText, delivery: SynthesisConfig) -> Iterator[Segment]:
        random = torch.Generator().manual_seed(delivery.seed)  # on the host, so that every device draws the same
        for index, line in enumerate(script.lines):
            frames, latents = self.latents(self.vocabulary.ids(line.symbols), script, delivery, random)
            pause = round(delivery.pause * self.audio.sample_rate) if index and line.opens_sentence else 0
            silence = [np.zeros(pause, np.float32)] if pause else []
            yield Segment(frames, chain(silence, self.decode(latents, script.speaker)))

    def latents(
        self, ids: list[int], script: PreparedText, delivery: SynthesisConfig, random: torch.Generator
    ) -> tuple[Tensor, Iterator[Tensor]]:
        """Each token's frames (L,), and the latent frames in pieces (C, F)."""
        prior, frames = self._read(ids, script, delivery, random)
        return frames, self._flow(self.model.flow.inverse, _draw(prior, frames, delivery.noise, random), script.speaker)

    @torch.no_grad()
    def _read(
        self, ids: list[int], script: PreparedText, delivery: SynthesisConfig, random: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Each token's mean and log-scale (2, C, L), and its frames (L,)."""
        length, device = len(ids), self.device
        spare = next(size for size in TOKEN_SIZES if size >= length) - length
        noise = pad(delivery.duration_noise * torch.randn(1, 2, length, generator=random), (0, spare))
        mask = length_mask(torch.tensor([length], device=device), length + spare)
        embeddings = self.model.embed(*torch.tensor([[script.speaker], [script.language]], device=device))
        text, frames = self.model.predict(
            torch.tensor([ids + [0] * spare], device=device), mask, embeddings, noise.to(device)
        )
        frames = frames[0, 0, :length].nan_to_num(1).clamp(max=longest_token(self.audio))
        frames = (frames / delivery.speed).ceil().clamp(min=1)
        return torch.cat([text.mean, text.log_scale]), frames.long().cpu()

    def convert(self, waves: Iterable[Tensor], source: int, target: int) -> Iterator[Wave]:
        """With equal speakers this is a copy, which passes only the posterior encoder and the decoder."""
        model, speaker = self.model, self._embed(source)

        def encode(spectrogram: Tensor, mask: Tensor) -> Tensor:
            mean: Tensor = model.posterior(spectrogram, mask, speaker)[0]
            return mean

        def converted(pieces: Iterable[Tensor]) -> Iterator[Wave]:
            latents = _masked(encode, self.analyse(pieces), model.posterior.context)
            if source != target:
                latents = self._flow(model.flow.inverse, self._flow(model.flow, latents, source), target)
            return self.decode(latents, target)

        return keeping_length(converted, waves)

    def analyse(self, waves: Iterable[Tensor]) -> Iterator[Tensor]:
        def magnitude(wave: Tensor) -> Tensor:
            return self.stft.magnitude(wave[None].to(self.device))[0]

        return apply_in_chunks(magnitude, waves, self.audio.overlap, takes=self.audio.hop)

    @torch.no_grad()
    def _embed(self, speaker: int) -> Tensor | None:
        return self.model.embed(*torch.tensor([[speaker], [0]], device=self.device)).speaker

    def _flow(self, direction: Callable[..., Tensor], pieces: Iterable[Tensor], speaker: int) -> Iterator[Tensor]:
        return _masked(partial(direction, speaker=self._embed(speaker)), pieces, self.model.flow.context)

    def decode(self, latents: Iterable[Tensor], speaker: int) -> Iterator[Wave]:
        embedding = self._embed(speaker)

        def decode(latent: Tensor) -> Tensor:
            return self.model.decode(latent[None], embedding)[0]

        for chunk in apply_in_chunks(
            decode, latents, self.model.decoder.context, gives=self.audio.hop, window=self.window
        ):
            yield chunk.cpu().numpy()


def _draw(prior: Tensor, frames: Tensor, noise: float, random: torch.Generator) -> Iterator[Tensor]:
    """Pieces (C, F), each frame drawn from the prior of its token."""
    for tokens in torch.repeat_interleave(frames).split(WINDOW):
        mean, log_scale = prior[..., tokens.to(prior.device)]
        yield mean + noise * torch.randn(mean.shape, generator=random).to(prior.device) * log_scale.exp()


def _masked(network: Callable[[Tensor, Tensor], Tensor], pieces: Iterable[Tensor], context: int) -> Iterator[Tensor]:
    """`in_windows` for a network that takes a mask, and so can pad a short clip to the shape of the others."""

    def padded(x: Tensor) -> Tensor:
        length = x.shape[-1]
        spare = -length % (WINDOW // 2)
        return network(pad(x, (0, spare))[None], pad(x.new_ones(1, 1, length), (0, spare)))[0, :, :length]

    return apply_in_chunks(padded, pieces, context)


class Voice:
    """Speaks text, and converts recordings between its speakers. Gives float32 audio, never rescaled."""

    def __init__(self, model: VITS, config: Config, vocabulary: Vocabulary, converts: bool) -> None:
        self.network, self.audio, self.text, self._delivery = model, config.audio, config.text, config.delivery
        self.converts = converts  # a voice from an ONNX file has no posterior encoder, and so cannot
        self.speakers = [name for name in vocabulary.speakers if name]
        self.languages = [name for name in vocabulary.languages if name]
        self._vocabulary, self._synthesizer = vocabulary, Synthesizer(model, config.audio, vocabulary)

    @property
    def sample_rate(self) -> int:
        return self.audio.sample_rate

    def say(
        self,
        text: str,
        *,
        speaker: str | None = None,
        language: str | None = None,
        speed: float | None = None,
        noise: float | None = None,
        duration_noise: float | None = None,
        pause: float | None = None,
        seed: int | None = None,
    ) -> Wave:
        """An option that is left out is the voice's own."""
        return join(self._speak(text, speaker, language, [speed, noise, duration_noise, pause, seed]))

    def stream(
        self,
        text: str,
        *,
        speaker: str | None = None,
        language: str | None = None,
        speed: float | None = None,
        noise: float | None = None,
        duration_noise: float | None = None,
        pause: float | None = None,
        seed: int | None = None,
    ) -> Iterator[Wave]:
        """The samples of `say`, in chunks as they are made."""
        return self._speak(text, speaker, language, [speed, noise, duration_noise, pause, seed])

    def _speak(self, text: str, speaker: str | None, language: str | None, options: list[Any]) -> Iterator[Wave]:
        pairs = zip(options, astuple(self._delivery), strict=True)
        delivery = SynthesisConfig(*(own if given is None else given for given, own in pairs))
        script = prepare(text, speaker, language, self._vocabulary, self.text)
        return (chunk for take in self._synthesizer.speak(script, delivery) for chunk in take.sound)

    def convert(self, audio: Array, source: str | None = None, target: str | None = None) -> Wave:
        """Mono audio (T,) by the speaker `source`, as `target` would say it. With no target, a copy."""
        return join(self.convert_stream([audio], source, target))

    def convert_stream(
        self, pieces: Iterable[Array], source: str | None = None, target: str | None = None
    ) -> Iterator[Wave]:
        """The samples of `convert` in chunks, from consecutive pieces of any size."""
        if not self.converts:
            raise TenutoError("This voice only speaks: its file lacks the posterior encoder. Fine-tuning rebuilds it.")
        names = self._vocabulary.speakers
        before = choose("source speaker", source, names)
        after = before if target is None else choose("speaker", target, names)
        return self._synthesizer.convert((checked(piece, (1,), self.audio) for piece in pieces), before, after)
