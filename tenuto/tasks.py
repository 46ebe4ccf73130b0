"""A task turns a batch into what the GAN step needs, so that the step knows no model."""

from typing import NamedTuple

from torch import Tensor, nn

from tenuto.dsp import AudioSpec, LogMel
from tenuto.losses import LossConfig, mel_loss, multiscale_mel_loss
from tenuto.models.base import Generator


class Generated(NamedTuple):
    real: Tensor  # (B, T)
    fake: Tensor  # (B, T)
    losses: dict[str, Tensor]  # weighted, and these rows' share of the whole batch's loss


class VocoderTask(nn.Module):
    """Rebuild each crop from its own mel."""

    def __init__(self, generator: Generator, audio: AudioSpec, loss: LossConfig) -> None:
        super().__init__()
        self.generator = generator
        self.mel = LogMel(audio)
        self.weights = {"mel": loss.mel, "multiscale_mel": loss.multiscale_mel}
        self.distances = nn.ModuleDict({"mel": mel_loss(audio, loss.mel_fmax)})
        if loss.multiscale_mel:
            self.distances["multiscale_mel"] = multiscale_mel_loss(audio.sample_rate)

    def forward(self, batch: Tensor, rows: slice) -> Generated:
        """Generate `rows` of a batch of crops (B, T)."""
        real = batch[rows]
        fake = self.generator(self.mel(real))[:, : real.shape[1]]  # upsampling centred frames gives a hop too many
        share = len(real) / len(batch)
        losses = {name: share * self.weights[name] * distance(real, fake) for name, distance in self.distances.items()}
        return Generated(real, fake, losses)
