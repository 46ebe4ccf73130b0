"""Importing other trainers' discriminators."""

from dataclasses import dataclass, field
from typing import Any

from tenuto.checkpoints.pretrained import State
from tenuto.checkpoints.upstream.names import DISCRIMINATORS, rename, shape

WIDTHS = {  # for each discriminator: the layer that shows its width, and that layer's channels at width 1
    "mpd": ("layers.4", 1024),
    "msd": ("layers.6", 1024),
    "light_scale": ("layers.5", 1024),
    "mrd": ("layers.4", 32),
    "band_mrd": ("layers.0.4", 32),
    "ms_stft": ("layers.4", 32),
    "cqt": ("layers.4", 32),
}


@dataclass
class ImportedDiscriminators:
    """The `discriminators` section of the config, and the tensors under tenuto's names."""

    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    state: State = field(default_factory=dict)

    def add(self, family: str, state: State | None, first: int = 0, last: int = 99, **settings: Any) -> None:
        """Import the sub-discriminators from `first` to `last`, if any. A setting that is None keeps its default."""
        taken = {}
        for name, tensor in rename(state or {}, DISCRIMINATORS).items():
            index, rest = name.split(".", 1)
            if first <= int(index) <= last:
                taken[f"{family}{int(index) - first}.{rest}"] = tensor
        if taken:
            layer, channels = WIDTHS[family]
            given = {key: value for key, value in settings.items() if value is not None}
            self.settings[family] = {"width": shape(taken, f"{family}0.{layer}")[0] / channels, **given}
            self.state |= taken

    def add_vits(self, state: State | None, periods: list[int] | None = None) -> None:
        self.add("light_scale", state, last=0)
        self.add("mpd", state, first=1, periods=periods)

    def add_cqt(self, state: State | None, hops: list[int], bins: list[int], octaves: list[int]) -> None:
        self.add("cqt", state, resolutions=list(zip(hops, bins, strict=True)), octaves=octaves[0])
