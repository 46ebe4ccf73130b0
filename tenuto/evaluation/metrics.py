"""How far a copy is from its recording. Both are at one rate, and nothing here depends on the model that made it."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec

import librosa
import numpy as np
import soxr
import torch
from numpy.typing import NDArray

from tenuto.data.audio import Wave
from tenuto.dsp import STFT, AudioSpec, LogMel
from tenuto.runtime.messages import warn

RESOLUTIONS = ((1024, 600, 120), (2048, 1200, 240), (512, 240, 50))  # n_fft, window, hop: Parallel WaveGAN's
CEPSTRA = 13
SPEECH_RATE = 16000  # for pitch and PESQ


class MetricError(Exception):
    """The metric has no value for this clip."""


def measuring_spec(sample_rate: int) -> AudioSpec:
    return AudioSpec(sample_rate, fmax=None)


@dataclass
class Pair:
    waves: Wave  # (2, T): the recording, then the copy
    rate: int

    @cached_property
    def mels(self) -> Wave:
        audio = measuring_spec(self.rate)
        whole_hops = np.pad(self.waves, [(0, 0), (0, -self.waves.shape[1] % audio.hop)])
        mels: Wave = LogMel(audio)(torch.from_numpy(whole_hops)).numpy()
        return mels

    @cached_property
    def pitches(self) -> NDArray[np.float64]:
        """(2, F) in Hz, and NaN where unvoiced."""
        return librosa.pyin(np.stack(self.at(SPEECH_RATE)), fmin=60, fmax=600, sr=SPEECH_RATE, frame_length=1024)[0]

    def at(self, rate: int) -> list[Wave]:
        return [wave if rate == self.rate else soxr.resample(wave, self.rate, rate) for wave in self.waves]


def mel_l1(pair: Pair) -> float:
    return float(np.abs(pair.mels[0] - pair.mels[1]).mean())


def stft_error(pair: Pair) -> float:
    """Spectral convergence plus the L1 of log-magnitudes, averaged over three resolutions."""
    total = 0.0
    for sizes in RESOLUTIONS:
        stft = STFT(AudioSpec(pair.rate, *sizes, fmax=None, framing="centered"))
        real, fake = stft(torch.from_numpy(pair.waves)).abs().clamp(min=1e-4)
        total += float((real - fake).norm() / real.norm() + (real / fake).log().abs().mean())
    return total / len(RESOLUTIONS)


def mcd(pair: Pair) -> float:
    """In dB. The level, coefficient 0, is left out."""
    cepstra = librosa.feature.mfcc(S=20 / math.log(10) * (pair.mels[0] - pair.mels[1]), n_mfcc=1 + CEPSTRA)[1:]
    return float(np.linalg.norm(cepstra, axis=0).mean() / math.sqrt(AudioSpec.bands))


def pitch_error(pair: Pair) -> float:
    """The root mean square in cents, over the frames that are voiced in both."""
    cents = 1200 * np.log2(pair.pitches[1] / pair.pitches[0])
    if np.isnan(cents).all():
        raise MetricError("no frame is voiced in both")
    return math.sqrt(np.nanmean(cents**2))


def voicing_f1(pair: Pair) -> float:
    voiced = ~np.isnan(pair.pitches)
    if not voiced.any():
        raise MetricError("no frame is voiced in either")
    return float(2 * voiced.all(0).sum() / voiced.sum())


def stoi(pair: Pair) -> float:
    import pystoi

    try:
        with warnings.catch_warnings(action="error", category=RuntimeWarning):  # it would warn, and return 1e-5
            return float(pystoi.stoi(*pair.waves, pair.rate))
    except (RuntimeWarning, ValueError):
        raise MetricError("there is less than 0.4 s of sound") from None


def pesq(pair: Pair) -> float:
    """Wide-band, unless the rate is too low for it."""
    import pesq as library

    rate, band = (SPEECH_RATE, "wb") if pair.rate >= SPEECH_RATE else (8000, "nb")
    if not pair.waves.any(1).all():
        raise MetricError("the sound is silent")
    try:
        return float(library.pesq(rate, *pair.at(rate), band))
    except (library.PesqError, ValueError) as error:
        reason = error.args[0]
        raise MetricError(reason.decode() if isinstance(reason, bytes) else reason) from None


def available_metrics() -> dict[str, Callable[[Pair], float]]:
    metrics: list[Callable[[Pair], float]] = [mel_l1, stft_error, mcd, pitch_error, voicing_f1]
    if find_spec("pystoi") and find_spec("pesq"):
        metrics += [stoi, pesq]
    else:
        warn("STOI and PESQ are left out. They need the metrics extra: run `pip install pystoi pesq`.")
    return {metric.__name__: metric for metric in metrics}
