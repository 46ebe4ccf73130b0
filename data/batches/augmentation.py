"""Random changes of speed, equalisation and gain, which make a few speakers sound like many to a vocoder."""

from typing import NamedTuple

import numpy as np

from tenuto.data.audio import Wave

SPEEDS = (0.6, 1.7)  # the speed moves the pitch and the formants together
BANDS, BAND_STEP = 9, 3.0  # of the equaliser. Its gains are a random walk, with steps of this deviation in dB
GAINS = (-12.0, 12.0)  # dB
MAX_PEAK = 0.95


class Augmentation(NamedTuple):
    speed: float
    gains: tuple[float, ...]  # dB, of the equaliser's bands

    @staticmethod
    def draw(random: np.random.Generator) -> "Augmentation":
        walk = random.normal(0, BAND_STEP, BANDS).cumsum()
        gains = walk - walk[: BANDS // 2].mean() + random.uniform(*GAINS)  # the lower bands set the loudness
        return Augmentation(float(np.exp(random.uniform(*np.log(SPEEDS)))), tuple(gains.tolist()))

    def reading_rate(self, sample_rate: int) -> int:
        """Audio that is read at this rate has the new speed when it is played at `sample_rate`."""
        return round(sample_rate / self.speed)

    def equalise(self, wave: Wave) -> Wave:
        """The bands are narrower at low frequencies. A result that would clip is turned down."""
        spectrum = np.fft.rfft(wave)
        gains = np.interp(np.linspace(0, 1, len(spectrum)), np.linspace(0, 1, BANDS) ** 2, self.gains)
        changed = np.fft.irfft(spectrum * 10 ** (gains / 20), len(wave))
        limited: Wave = (changed / max(np.abs(changed).max() / MAX_PEAK, 1)).astype(np.float32)
        return limited
