"""The discriminators. Each consists of sub-discriminators, such as one per period, which the step runs in turn."""

from dataclasses import dataclass

from tenuto.models.discriminators.base import Discriminator, DiscriminatorConfig
from tenuto.models.discriminators.spectral import (
    BandConfig,
    ConstantQConfig,
    LogSTFTConfig,
    MultiResolutionConfig,
    MultiSTFTConfig,
)
from tenuto.models.discriminators.waveform import LightScaleConfig, MultiPeriodConfig, MultiScaleConfig


@dataclass(frozen=True)
class DiscriminatorsConfig:
    """A recipe may use any of these together. One that is null is left out."""

    mpd: MultiPeriodConfig | None = None
    msd: MultiScaleConfig | None = None
    light_scale: LightScaleConfig | None = None
    mrd: MultiResolutionConfig | None = None
    band_mrd: BandConfig | None = None
    ms_stft: MultiSTFTConfig | None = None
    cqt: ConstantQConfig | None = None
    log_stft: LogSTFTConfig | None = None

    @property
    def enabled(self) -> dict[str, DiscriminatorConfig]:
        return {name: config for name, config in vars(self).items() if config}

    def check(self, sample_rate: int, segment: int) -> None:
        for name, config in self.enabled.items():
            try:
                config.check(sample_rate, segment)
            except ValueError as error:
                raise ValueError(f"discriminators.{name}.{error}") from None

    def build(self, sample_rate: int, averaged: bool = False) -> dict[str, list[Discriminator]]:
        """With `averaged`, a discriminator's losses are the mean over its sub-discriminators, and otherwise the sum."""
        built = {name: config.build(sample_rate) for name, config in self.enabled.items()}
        for name, discriminators in built.items():
            for discriminator in discriminators:
                discriminator.loss_weight = self.enabled[name].weight / (len(discriminators) if averaged else 1)
        return built
