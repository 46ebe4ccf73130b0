"""Discriminators. Each is a family of critics, and the step runs one critic at a time."""

from dataclasses import dataclass

from tenuto.models.discriminators.base import Discriminator, DiscriminatorConfig
from tenuto.models.discriminators.spectral import BandConfig, ConstantQConfig, MultiResolutionConfig, MultiSTFTConfig
from tenuto.models.discriminators.waveform import LightScaleConfig, MultiPeriodConfig, MultiScaleConfig


@dataclass(frozen=True)
class DiscriminatorsConfig:
    """Any mix of families. One that is null is left out."""

    mpd: MultiPeriodConfig | None = None
    msd: MultiScaleConfig | None = None
    light_scale: LightScaleConfig | None = None
    mrd: MultiResolutionConfig | None = None
    band_mrd: BandConfig | None = None
    ms_stft: MultiSTFTConfig | None = None
    cqt: ConstantQConfig | None = None

    @property
    def families(self) -> dict[str, DiscriminatorConfig]:
        return {name: family for name, family in vars(self).items() if family}

    def check(self, sample_rate: int, segment: int) -> None:
        for name, family in self.families.items():
            try:
                family.check(sample_rate, segment)
            except ValueError as error:
                raise ValueError(f"discriminators.{name}.{error}") from None

    def build(self, sample_rate: int, averaged: bool) -> dict[str, list[Discriminator]]:
        built = {name: family.build(sample_rate) for name, family in self.families.items()}
        for name, discriminators in built.items():
            for discriminator in discriminators:
                discriminator.loss_weight = self.families[name].weight / (len(discriminators) if averaged else 1)
        return built
