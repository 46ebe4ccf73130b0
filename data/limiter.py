"""A look-ahead peak limiter, which keeps a model's output within full scale without the distortion of clipping."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

RAMP_SECONDS = 0.01  # the gain falls for this long before a peak, and rises for this long after it


class Limiter:
    def __init__(self, sample_rate: int) -> None:
        self.radius = max(round(RAMP_SECONDS * sample_rate / 2), 1)
        self.peak = 0.0  # of the input so far

    def __call__(self, pieces: Iterable[NDArray[np.float32]]) -> Iterator[NDArray[np.float32]]:
        """Yield the same number of samples. Those that are not near a peak beyond full scale stay as they are."""
        context = np.zeros(2 * self.radius, np.float32)
        held = context
        for piece in pieces:
            held = np.concatenate([held, piece])
            if len(held) > 2 * len(context):
                yield self._limit(held)
                held = held[-2 * len(context) :]
        yield self._limit(np.concatenate([held, context]))

    def whole(self, wave: NDArray[np.float32]) -> NDArray[np.float32]:
        return np.concatenate(list(self([wave])))

    def _limit(self, wave: NDArray[np.float32]) -> NDArray[np.float32]:
        """`wave` has two radii of context at each end, which the result lacks."""
        inner = slice(2 * self.radius, -2 * self.radius)
        peak = float(np.abs(wave).max())
        self.peak = max(self.peak, peak)
        if not 1 < peak < np.inf:
            return wave[inner]
        from scipy.ndimage import minimum_filter1d, uniform_filter1d  # loader workers import this module

        # Every term of the mean at a peak is at most the gain that the peak needs.
        size = 2 * self.radius + 1
        gain = uniform_filter1d(minimum_filter1d(1 / np.abs(wave).clip(min=1), size), size)
        limited: NDArray[np.float32] = (wave * gain)[inner].clip(-1, 1)
        return limited
