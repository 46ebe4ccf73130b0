"""Spectrograms and alignments as RGB arrays, for TensorBoard, samples/ and the report of `tenuto eval`."""

from itertools import pairwise

import numpy as np
from matplotlib import colormaps
from numpy.typing import NDArray

DYNAMIC_RANGE = 12.0  # in natural-log units: 104 dB
Picture = NDArray[np.uint8]  # (height, width, 3)


def spectrogram_picture(log_mel: NDArray[np.float32], brightest: float) -> Picture:
    """One pixel for each value of the log-mel (bands, F). Give pictures that will be compared the same `brightest`."""
    return _coloured(1 + (log_mel - brightest) / DYNAMIC_RANGE)


def alignment_picture(durations: list[int], height: int = 240, width: int = 480) -> Picture:
    """Time runs to the right and tokens upwards. Each token is a bar as long as its duration."""
    columns = np.cumsum([0, *durations]) * width // sum(durations)
    rows = np.arange(len(durations) + 1) * height // len(durations)
    levels = np.zeros((height, width))
    for (left, right), (low, high) in zip(pairwise(columns), pairwise(rows), strict=True):
        levels[low : max(high, low + 1), left : max(right, left + 1)] = 1
    return _coloured(levels)


def _coloured(levels: NDArray[np.floating]) -> Picture:
    """Levels run from 0 to 1. Their first row goes at the bottom."""
    return np.ascontiguousarray(colormaps["magma"](levels[::-1], bytes=True)[..., :3])
