"""What the two text-to-speech models share: VITS (vits/model.py), and the one that predicts a mel (mel_voice.py).

Both speak in three steps, which inference/voice.py runs. `predict` gives each token a vector and a duration. Each
vector is repeated for its duration, and `to_frames` turns those into the decoder's input. `decode` gives the waveform.
"""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from tenuto.dsp import AudioSpec
from tenuto.models.base import Generator
from tenuto.models.generators import GeneratorConfig
from tenuto.models.hifigan import HiFiGAN, HiFiGANConfig
from tenuto.models.output_filter import OutputFilter
from tenuto.models.vits.durations import DeterministicDurations, StochasticDurations
from tenuto.models.vits.text_encoder import EncoderLayer


def _hifigan_by_default(decoder: Any) -> Any:
    return {"kind": "hifigan", **decoder} if isinstance(decoder, dict) else decoder


BY_KIND = Field(discriminator="kind"), BeforeValidator(_hifigan_by_default)
LEARNT_LATENT_KEYS = ("latent_channels", "posterior_layers", "log_spectrogram", "couplings", "coupling_layers")


@dataclass(frozen=True)
class VoiceConfig:
    """The `model` section of a voice's recipe. The defaults are the published sizes."""

    kind: Literal["vits"] = "vits"
    channels: PositiveInt = 192
    hidden_channels: PositiveInt = 768
    latent_channels: PositiveInt = 192
    text_layers: PositiveInt = 6
    text_kernel: PositiveInt = 3
    heads: PositiveInt = 2
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    posterior_layers: PositiveInt = 16
    log_spectrogram: bool = False
    couplings: PositiveInt = 4
    coupling_layers: PositiveInt = 4
    durations: Literal["stochastic", "deterministic"] = "stochastic"
    duration_channels: PositiveInt | None = None
    duration_epsilon: PositiveFloat = 1e-5
    speaker_channels: PositiveInt = 256
    language_channels: NonNegativeInt = 4
    always_embed: tuple[Literal["speaker", "language"], ...] = ()
    decoder: Annotated[GeneratorConfig, *BY_KIND] = field(default_factory=HiFiGANConfig)
    output_filter: bool = False  # not in the paper, and neither are the next two
    latent: Literal["learnt", "mel"] = "learnt"  # mel_voice.py has the second
    prior_blocks: PositiveInt = 5

    def decoder_audio(self, audio: AudioSpec) -> AudioSpec:
        """The decoder takes the latent's channels for the bands of a mel."""
        return audio if self.latent == "mel" else replace(audio, bands=self.latent_channels)

    def check(self, audio: AudioSpec) -> None:
        try:
            if hasattr(self.decoder, "check"):
                self.decoder.check(self.decoder_audio(audio))
        except ValueError as error:
            raise ValueError(str(error).replace("model.", "model.decoder.")) from None
        for key in LEARNT_LATENT_KEYS if self.latent == "mel" else ("prior_blocks",):
            if getattr(self, key) != getattr(VoiceConfig, key):
                raise ValueError(f"model.{key} would be ignored with model.latent={self.latent}. Leave it out")
        if getattr(self.decoder, "refinements", 0):
            raise ValueError("model.decoder.refinements is for vocoders, and a voice would ignore it. Leave it out")
        if audio.framing != "same":
            raise ValueError("VITS needs audio.framing=same")
        if self.channels % self.heads or self.language_channels % self.heads:
            raise ValueError("model.heads must divide model.channels and model.language_channels")
        if self.latent_channels % 2 or not self.text_kernel % 2:
            raise ValueError("model.latent_channels must be even, and model.text_kernel odd")
        if self.durations == "stochastic" and self.duration_epsilon != VoiceConfig.duration_epsilon:
            raise ValueError("model.duration_epsilon is for the deterministic predictor. Leave it out")


ModelConfig = GeneratorConfig | VoiceConfig


class Embeddings(NamedTuple):
    """Global conditioning, (B, C, 1) each. It is usually None when the voice has only one speaker or language."""

    speaker: Tensor | None
    language: Tensor | None


class VoiceModel(nn.Module):
    TRAINING_ONLY = ("posterior.", "durations.frames.", "durations.posterior_flow.", "durations.flow.couplings.0.")
    """Prefixes of the weights that synthesis does not use, and that an ONNX file therefore lacks."""

    noise_channels: int  # that `to_frames` takes
    frame_context: int  # the one-sided receptive field of `to_frames`
    encoder_context: int  # and of `encode`

    def __init__(self, config: VoiceConfig, audio: AudioSpec, speakers: int, languages: int) -> None:
        super().__init__()
        speaker_channels = config.speaker_channels if speakers > 1 or "speaker" in config.always_embed else 0
        language_channels = config.language_channels if languages > 1 or "language" in config.always_embed else 0
        self.speaker_channels, self.width = speaker_channels, config.channels + language_channels
        self.speakers = nn.Embedding(speakers, speaker_channels) if speaker_channels else None
        self.languages = nn.Embedding(languages, language_channels) if language_channels else None
        if self.languages:
            nn.init.xavier_uniform_(self.languages.weight)

        self.durations: StochasticDurations | DeterministicDurations
        if config.durations == "stochastic":
            hidden = config.duration_channels or config.channels
            self.durations = StochasticDurations(self.width, hidden, speaker_channels, language_channels)
        else:
            hidden, epsilon = config.duration_channels or config.channels * 4 // 3, config.duration_epsilon
            self.durations = DeterministicDurations(self.width, hidden, speaker_channels, language_channels, epsilon)

        decoder_audio = config.decoder_audio(audio)
        self.decoder: Generator
        if isinstance(config.decoder, HiFiGANConfig):
            self.decoder = HiFiGAN(config.decoder, decoder_audio.bands, plain_ends=True)
        else:
            self.decoder = config.decoder.build(decoder_audio)
        self.decoder_speaker: nn.Module | None = None  # projects the speaker's embedding, if the decoder takes it
        self.output_filter = (
            OutputFilter(audio, decoder_audio.bands, speaker_channels) if config.output_filter else None
        )
        self.context = self.decoder.context + (self.output_filter.context if self.output_filter else 0)  # of `decode`

    def text_layers(self, config: VoiceConfig) -> list[EncoderLayer]:
        sizes = self.width, config.hidden_channels, config.heads, config.text_kernel, config.dropout
        return [EncoderLayer(*sizes) for _ in range(config.text_layers)]

    def embed(self, speakers: Tensor, languages: Tensor) -> Embeddings:
        """Look up the speaker and language ids (B,)."""
        pairs = (self.speakers, speakers), (self.languages, languages)
        return Embeddings(*(table(ids)[..., None] if table else None for table, ids in pairs))

    def predict(self, ids: Tensor, mask: Tensor, embeddings: Embeddings, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's vector (B, C, L), and its duration in frames (B, 1, L) before rounding. `noise` is (B, 2, L)."""
        state, vectors = self.read_text(ids, mask, embeddings.language)
        condition = self.durations.read(state, mask, *embeddings)
        return vectors, self.durations.log_durations(condition, mask, noise).exp() * mask

    def read_text(self, ids: Tensor, mask: Tensor, language: Tensor | None) -> tuple[Tensor, Tensor]:
        """The text encoder's state, which the duration predictor reads, and the tokens' vectors."""
        raise NotImplementedError

    def to_frames(self, vectors: Tensor, noise: Tensor, mask: Tensor, speaker: Tensor | None) -> Tensor:
        """Each frame's token vector (B, C, F), and noise at the scale that is wanted -> the decoder's input."""
        raise NotImplementedError

    def encode(self, spectrogram: Tensor, mask: Tensor, speaker: Tensor | None) -> Tensor:
        """A recording's linear spectrogram -> the decoder's input, for copy synthesis."""
        raise NotImplementedError

    def decode(self, frames: Tensor, speaker: Tensor | None) -> Tensor:
        """(B, C, F) -> waveform (B, T)."""
        return self.decode_with_losses(frames, speaker, None)[0]

    def decode_with_losses(
        self, frames: Tensor, speaker: Tensor | None, real: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Given the `real` waveform, also return the decoder's own losses, such as APNet's."""
        told = self.decoder_speaker(speaker) if self.decoder_speaker else None
        if isinstance(self.decoder, HiFiGAN):
            wave, losses = self.decoder(frames, told), dict[str, Tensor]()
        else:
            given = frames if told is None else frames + told
            wave, losses = (self.decoder(given), {}) if real is None else self.decoder.forward_with_losses(given, real)
        if self.output_filter:
            wave = self.output_filter(wave, frames, speaker)
        return wave, losses
