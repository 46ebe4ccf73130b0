"""Text to speech and voice conversion. Validation, `tenuto say` and the Python API all use this code."""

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
from tenuto.data.text.sentences import PreparedText, SynthesisConfig, choose, prepare
from tenuto.data.text.vocabulary import Vocabulary
from tenuto.dsp import STFT, AudioSpec
from tenuto.inference.vocoder import Array, checked, join
from tenuto.models.vits.durations import DeterministicDurations
from tenuto.models.vits.layers import length_mask
from tenuto.models.vits.model import VITS
from tenuto.models.voice import VoiceModel
from tenuto.runtime.devices import tf32
from tenuto.runtime.messages import TenutoError, warn

TOKEN_SIZES = (64, 128, 256, 512)  # ids are padded to one of these lengths, to keep tensor shapes few
MAX_TOKEN_SECONDS = 5.0  # at speed 1; an untrained or diverged voice can predict hours


def max_token_frames(audio: AudioSpec) -> float:
    return MAX_TOKEN_SECONDS * audio.sample_rate / audio.hop


class Segment(NamedTuple):
    """The speech for one line of a `PreparedText`."""

    frames: Tensor  # (L,): each token's duration
    waveform: Iterator[Wave]  # it begins with any pause. Consume it before the next segment


class Synthesizer:
    """Runs a voice's model in bounded memory and with few tensor shapes. The model must be in evaluation mode."""

    def __init__(self, model: VoiceModel, audio: AudioSpec, vocabulary: Vocabulary, window: int = WINDOW) -> None:
        self.model, self.audio, self.vocabulary, self.window = model, audio, vocabulary, window
        self.device = next(model.parameters()).device
        self.stft = STFT(audio).to(self.device)

    def speak(self, prepared: PreparedText, settings: SynthesisConfig) -> Iterator[Segment]:
        random = torch.Generator().manual_seed(settings.seed)  # on the CPU, so all devices get the same noise
        for index, line in enumerate(prepared.lines):
            ids = self.vocabulary.ids(line.symbols)
            frames, latents = self.latents(ids, prepared.speaker, prepared.language, settings, random)
            pause = round(settings.pause * self.audio.sample_rate) if index and line.opens_sentence else 0
            silence = [np.zeros(pause, np.float32)] if pause else []
            yield Segment(frames, chain(silence, self.decode(latents, prepared.speaker)))

    @torch.no_grad()
    @tf32(False)
    def latents(
        self, ids: list[int], speaker: int, language: int, settings: SynthesisConfig, random: torch.Generator
    ) -> tuple[Tensor, Iterator[Tensor]]:
        """Return each token's duration in frames (L,), and the latent sequence in chunks (C, F)."""
        length, device = len(ids), self.device
        padding = next(size for size in TOKEN_SIZES if size >= length) - length
        noise = pad(settings.duration_noise * torch.randn(1, 2, length, generator=random), (0, padding))
        mask = length_mask(torch.tensor([length], device=device), length + padding)
        embeddings = self.model.embed(*torch.tensor([[speaker], [language]], device=device))
        tokens = torch.tensor([ids + [0] * padding], device=device)
        vectors, frames = self.model.predict(tokens, mask, embeddings, noise.to(device))
        frames = frames[0, 0, :length].nan_to_num(1).clamp(max=max_token_frames(self.audio))
        frames = (frames / settings.speed).ceil().clamp(min=1).long().cpu()
        channels = [vectors.shape[1], self.model.noise_channels]

        def to_frames(both: Tensor, mask: Tensor) -> Tensor:
            vectors, noise = both.split(channels, 1)
            return self.model.to_frames(vectors, noise, mask, embeddings.speaker)

        pieces = _repeated_with_noise(vectors[0], frames, channels[1], settings.noise, random)
        return frames, _apply_masked(to_frames, pieces, self.model.frame_context)

    def convert(self, waves: Iterable[Tensor], source: int, target: int) -> Iterator[Wave]:
        """Voice conversion. With `source` equal to `target` it is copy synthesis, and the flow is skipped."""
        model, speaker = self.model, self._embed(source)

        def converted(pieces: Iterable[Tensor]) -> Iterator[Wave]:
            latents = _apply_masked(partial(model.encode, speaker=speaker), self.analyse(pieces), model.encoder_context)
            if source != target:
                assert isinstance(model, VITS)
                latents = _apply_masked(partial(model.flow, speaker=speaker), latents, model.flow.context)
                inverse = partial(model.flow.inverse, speaker=self._embed(target))
                latents = _apply_masked(inverse, latents, model.flow.context)
            return self.decode(latents, target)

        return keeping_length(converted, waves)

    def analyse(self, waves: Iterable[Tensor]) -> Iterator[Tensor]:
        def magnitude(wave: Tensor) -> Tensor:
            return self.stft.magnitude(wave[None].to(self.device))[0]

        return apply_in_chunks(magnitude, waves, self.audio.overlap, takes=self.audio.hop)

    @torch.no_grad()
    def _embed(self, speaker: int) -> Tensor | None:
        return self.model.embed(*torch.tensor([[speaker], [0]], device=self.device)).speaker

    def decode(self, latents: Iterable[Tensor], speaker: int) -> Iterator[Wave]:
        embedding, context = self._embed(speaker), self.model.context

        def decode(latent: Tensor) -> Tensor:
            return self.model.decode(latent[None], embedding)[0]

        for chunk in apply_in_chunks(decode, latents, context, gives=self.audio.hop, window=self.window):
            yield chunk.cpu().numpy()


def _repeated_with_noise(
    vectors: Tensor, frames: Tensor, channels: int, scale: float, random: torch.Generator
) -> Iterator[Tensor]:
    """Repeat each token's vector (C, L) for its frames, and append channels of noise. Yields chunks of frames."""
    for tokens in torch.repeat_interleave(frames).split(WINDOW):
        noise = scale * torch.randn(channels, len(tokens), generator=random)
        yield torch.cat([vectors[:, tokens.to(vectors.device)], noise.to(vectors.device)])


def _apply_masked(
    network: Callable[[Tensor, Tensor], Tensor], pieces: Iterable[Tensor], context: int
) -> Iterator[Tensor]:
    """`apply_in_chunks` for a network that takes a mask. The mask lets a short clip be padded to a common shape."""

    def padded(x: Tensor) -> Tensor:
        length = x.shape[-1]
        padding = -length % (WINDOW // 2)
        return network(pad(x, (0, padding))[None], pad(x.new_ones(1, 1, length), (0, padding)))[0, :, :length]

    return apply_in_chunks(padded, pieces, context)


class Voice:
    """Speaks text, and converts recordings between its speakers. The output is float32 and is never normalised."""

    def __init__(self, model: VoiceModel, config: Config, vocabulary: Vocabulary, has_posterior: bool) -> None:
        self.network, self.audio, self.text, self._defaults = model, config.audio, config.text, config.delivery
        self.converts = isinstance(model, VITS) and has_posterior  # between speakers. An ONNX file has no posterior
        self.resynthesises = self.converts or not isinstance(model, VITS)  # whether it can do copy synthesis
        self.speakers = [name for name in vocabulary.speakers if name]
        self.languages = [name for name in (*vocabulary.languages, *vocabulary.base_languages) if name]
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
        """Speak the text. `noise` is VITS's noise_scale, `duration_noise` its noise_scale_w, `speed` 1 / length_scale.

        An option that is left out takes the voice's default.
        """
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
        pairs = zip(options, astuple(self._defaults), strict=True)
        settings = SynthesisConfig(*(own if given is None else given for given, own in pairs))
        is_fixed = isinstance(self.network.durations, DeterministicDurations)
        if is_fixed and settings.duration_noise not in (0, self._defaults.duration_noise):
            warn("the duration noise is ignored, since this voice was trained with model.durations=deterministic.")
        prepared = prepare(text, speaker, language, self._vocabulary, self.text)
        return (chunk for segment in self._synthesizer.speak(prepared, settings) for chunk in segment.waveform)

    def symbols(self, text: str, speaker: str | None = None, language: str | None = None) -> list[str]:
        """The phonemes or characters that the networks are given for the text, one string for each pass."""
        return [line.symbols for line in prepare(text, speaker, language, self._vocabulary, self.text).lines]

    def convert(self, audio: Array, source: str | None = None, target: str | None = None) -> Wave:
        """Convert mono audio (T,) from the speaker `source` to `target`. With no target, this is copy synthesis."""
        return join(self.convert_stream([audio], source, target))

    def convert_stream(
        self, pieces: Iterable[Array], source: str | None = None, target: str | None = None
    ) -> Iterator[Wave]:
        """The samples of `convert` in chunks, from consecutive pieces of any size."""
        if not self.resynthesises:
            raise TenutoError("This voice only speaks: its file lacks the posterior encoder. Fine-tuning trains one.")
        names = self._vocabulary.speakers
        source_id = choose("source speaker", source, names)
        target_id = source_id if target is None else choose("speaker", target, names)
        if source_id != target_id and not self.converts:
            raise TenutoError("This voice cannot convert between speakers: with model.latent=mel it has no flow.")
        return self._synthesizer.convert((checked(piece, (1,), self.audio) for piece in pieces), source_id, target_id)
