"""Measure a take: where its speech lies, how loud that is, and its noise, bandwidth and pitch."""

import math
from typing import NamedTuple

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tenuto.data.audio import FADE, Edit, Wave

RATE, HOP, WINDOW = 16000, 160, 640  # of the analysis: a frame of 40 ms every 10 ms
BANDS = (60, 400, 1000, 2000, 4000, 8000)  # their edges in Hz. A weak fricative shows in only one or two
PITCHES = (45, 1000)  # Hz
PERIODIC = 0.5  # the normalised autocorrelation of a voiced frame
DIGITAL_SILENCE = 1e-10  # a frame's power, about that of 16-bit rounding
ABOVE_NOISE = 8  # dB by which a sound exceeds the noise in some band
STRONG_RANGE, VOWEL_RANGE, SIBILANT_RANGE, WEAK_RANGE = (
    20,
    25,
    38,
    45,
)  # dB below the loud vowels, down to which each kind of sound counts
CLIFF, MIN_BANDWIDTH = 20, 3000  # dB within a tenth of the frequency, and the lowest frequency at which that is sought
LEVEL, MAX_PEAK = -23.0, 0.98  # that a voice trains on. The level is that of EBU R 128, and about that of LJ Speech
# These are in frames.
NOISE_FRAMES = 15  # the noise is the quietest stretch of this length
MIN_VOWEL, MIN_SYLLABLE = 6, 12  # a click can ring, but not for this long
MAX_CLOSURE, MAX_LAST_CLOSURE = 12, 24  # the silence within a plosive, which is longest at the end of a sentence
MAX_ONSET, MAX_CODA = 22, 50  # of weak consonants
MARGIN = round(FADE * RATE / HOP)  # of silence that is kept at each end
MIN_CUT = 10  # less silence than this is not cut off, since it may be a weak consonant
MAX_PAUSE = 50
Frames = NDArray[np.bool_]


class Take(NamedTuple):
    parts: list[tuple[int, int]]  # the first and the last sample, plus one, of each stretch that is kept
    level: float  # of the speech without its pauses, in dB below full scale
    peak: float  # within the parts
    snr: float  # the speech's level over the noise's, in dB
    bandwidth: float  # in Hz
    pitch: float | None  # the median in Hz, if any frame is voiced

    @property
    def edit(self) -> Edit:
        """Keep only the parts, and bring them to LEVEL as far as their peak allows."""
        return Edit(self.parts, round(min(10 ** ((LEVEL - self.level) / 20), MAX_PEAK / self.peak), 4))


def measure(wave: Wave, sample_rate: int) -> Take:
    frames = sliding_window_view(np.pad(soxr.resample(wave, sample_rate, RATE), WINDOW // 2), WINDOW)[::HOP]
    window = np.hanning(WINDOW).astype(np.float32)
    power = np.abs(np.fft.rfft(frames * window, 2 * WINDOW)) ** 2 / (WINDOW * np.square(window).sum())
    edges = [edge * 2 * WINDOW // RATE for edge in BANDS]
    power[:, : edges[0]] = 0
    bands = np.add.reduceat(power, edges[:-1], axis=1)
    total = bands.sum(1)

    noise = _noise(bands)
    if total.min() <= DIGITAL_SILENCE and noise.sum() > total.max() / _ratio(STRONG_RANGE):
        noise = np.full_like(noise, DIGITAL_SILENCE)  # a noise gate has left nothing but the speech
    is_sound = (bands > _ratio(ABOVE_NOISE) * noise).any(1)
    pitch, is_periodic = _pitch(power, window)
    is_voiced = _long_runs(is_sound & is_periodic, MIN_VOWEL)
    loud = np.quantile(total[is_voiced] if is_voiced.any() else total, 0.9)
    is_voiced &= total > loud / _ratio(VOWEL_RANGE)
    is_sibilant = (bands[:, -1] > total / 2) & (total > loud / _ratio(SIBILANT_RANGE))
    is_strong = is_sound & (is_sibilant | (total > loud / _ratio(STRONG_RANGE)))
    # A creaky or whispered syllable is not periodic, but it is longer than a click.
    is_speech = _adjoining(is_voiced | _long_runs(is_strong & ~is_sibilant, MIN_SYLLABLE), is_voiced | is_strong)
    is_weak = is_sound & (total > loud / _ratio(WEAK_RANGE))
    if is_speech.any():  # a recorder's automatic gain makes the noise louder before and after the speech than within it
        first, last = np.flatnonzero(is_speech)[[0, -1]]
        for edge in (slice(first), slice(last, None)):
            if len(bands[edge]) > MAX_CODA:
                is_weak[edge] &= (bands[edge] > _ratio(ABOVE_NOISE) * _noise(bands[edge])).any(1)
    follows_speech = np.convolve(is_speech, np.ones(MAX_CODA))[: len(frames)] > 0
    is_speech = _adjoining(is_speech, is_speech | (follows_speech & (is_weak | is_strong)), MAX_LAST_CLOSURE)
    for start, _ in _runs(is_speech, 0):
        is_speech[_onset(start, is_weak, total) : start] = True
    if not is_speech.any():  # it has no silence to tell the speech from
        is_speech, is_voiced = np.ones(len(frames), bool), is_periodic

    parts = [
        (start * HOP * sample_rate // RATE, min(end * HOP * sample_rate // RATE, len(wave)))
        for start, end in _kept(is_speech)
    ]
    level = total[is_speech & (total >= loud / _ratio(VOWEL_RANGE))].mean()
    peak = max(float(np.abs(wave[start:end]).max(initial=1e-9)) for start, end in parts)
    median = float(np.median(pitch[is_voiced])) if is_voiced.any() else None
    return Take(
        parts, _decibels(level), peak, _decibels(level) - _decibels(noise.sum()), _bandwidth(wave, sample_rate), median
    )


def _noise(bands: Wave) -> Wave:
    """Each band's power in its quietest stretch. The digital silence that a recorder may add does not count."""
    heard = bands[bands.sum(1) > DIGITAL_SILENCE]
    if len(heard) < NOISE_FRAMES:
        return np.zeros(bands.shape[1], np.float32)
    noise: Wave = sliding_window_view(heard, NOISE_FRAMES, axis=0).mean(2).min(0)
    return noise


def _bandwidth(wave: Wave, sample_rate: int) -> float:
    """Where the long-term spectrum falls off a cliff, as it does after resampling or compression. Else Nyquist."""
    frames = np.pad(wave, (0, -len(wave) % 512)).reshape(-1, 512)
    power = np.abs(np.fft.rfft(frames * np.blackman(512))) ** 2 + 1e-20
    # The mean has a cliff above a loud fricative too, but the median frame does not.
    strongest_above, typical = (
        np.maximum.accumulate(each[::-1])[::-1] for each in (power.mean(0), np.median(power, 0))
    )
    bins = np.arange(round(MIN_BANDWIDTH * 512 / sample_rate), 230)
    beyond = bins + bins // 10 + 3
    is_steep = strongest_above[bins] > _ratio(CLIFF) * strongest_above[beyond]
    cliffs = bins[is_steep & (typical[bins] > _ratio(CLIFF / 2) * typical[beyond])]
    if not len(cliffs):
        return sample_rate / 2
    last = cliffs[-1] + cliffs[-1] // 10 + 3
    return int(np.flatnonzero(strongest_above > _ratio(CLIFF) * strongest_above[last])[-1]) * sample_rate / 512


def _pitch(power: Wave, window: Wave) -> tuple[Wave, Frames]:
    """Each frame's pitch, and whether it is periodic, from the autocorrelation (Boersma, 1993)."""
    lags = np.arange(RATE // PITCHES[1], RATE // PITCHES[0])
    correlation = np.fft.irfft(power[:, : 3000 * 2 * WINDOW // RATE] ** 0.67, 2 * WINDOW)
    correlation /= correlation[:, :1] + 1e-20
    taper = np.fft.irfft(np.abs(np.fft.rfft(window, 2 * WINDOW)) ** 1.34)
    # Only a peak after the first negative value is a period. Noise of low frequencies is correlated at short lags too.
    peaks = (correlation * (np.minimum.accumulate(correlation, 1) < 0))[:, lags]
    best = lags[peaks.argmax(1)]
    return RATE / best, peaks.max(1) > PERIODIC * taper[best] / taper[0]


def _onset(start: int, is_weak: Frames, power: Wave) -> int:
    """Where the weak consonants before the frame `start` begin.

    A sound that is too long for consonants is a breath. The speech then begins at the quietest frame after it.
    """
    earliest = max(start - MAX_ONSET, 0)
    first = earliest + _runs(np.append(is_weak[earliest:start], True), MAX_CLOSURE)[-1][0]
    return earliest + int(power[earliest:start].argmin()) if 0 < first == earliest else first


def _adjoining(seeds: Frames, candidates: Frames, max_gap: int = MAX_CLOSURE) -> Frames:
    """The runs of candidates that hold a seed. A gap as short as a plosive's closure does not end a run."""
    found = np.zeros_like(seeds)
    for start, end in _runs(candidates, max_gap):
        found[start:end] = seeds[start:end].any()
    return found


def _long_runs(frames: Frames, length: int) -> Frames:
    found = np.zeros_like(frames)
    for start, end in _runs(frames, 0):
        found[start:end] = end - start >= length
    return found


def _runs(frames: Frames, max_gap: int) -> list[tuple[int, int]]:
    """The start and the end of each run of true frames. Runs with at most `max_gap` frames between them are joined."""
    indices = np.flatnonzero(frames)
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > max_gap + 1) + 1)
    return [(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]


def _kept(is_speech: Frames) -> list[tuple[int, int]]:
    """The speech, with a margin at each end, and without the middle of any long pause."""
    runs = _runs(is_speech, MAX_PAUSE + MIN_CUT)
    starts = [start - MAX_PAUSE // 2 for start, _ in runs]
    ends = [end + MAX_PAUSE // 2 for _, end in runs]
    first, last = runs[0][0] - MARGIN, runs[-1][1] + MARGIN
    starts[0] = first if first >= MIN_CUT else 0
    ends[-1] = last if len(is_speech) - last >= MIN_CUT else len(is_speech)
    return list(zip(starts, ends, strict=True))


def _ratio(decibels: float) -> float:
    return float(10 ** (decibels / 10))


def _decibels(power: float) -> float:
    return 10 * math.log10(power + 1e-20)
