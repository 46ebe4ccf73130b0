"""Metrics of generated audio, most of them against its recording. The functions' names are keys of `eval --json`."""

import math
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.util import find_spec
from typing import Any, NamedTuple

import librosa
import numba
import numpy as np
import soxr
import torch
from filelock import FileLock
from numpy.typing import NDArray

from tenuto.data.audio import Wave
from tenuto.data.cache import cache_folder
from tenuto.dsp import STFT, AudioSpec, LogMel
from tenuto.mos import mos_predictor
from tenuto.runtime.messages import EXTRAS, TenutoError, warn

RESOLUTIONS = ((1024, 600, 120), (2048, 1200, 240), (512, 240, 50))  # n_fft, win_length, hop_length
CEPSTRA = 13
EMBEDDING_SIZE = 256
INSTALL_RESEMBLYZER = "pip install --no-deps Resemblyzer webrtcvad-wheels"
SPEECH_RATE = 16000  # for pitch, PESQ and speaker embeddings
REFERENCE_FREE = ("mos", "median_pitch")  # these need only the generated waveform, so the recordings get them too
UNALIGNED = (*REFERENCE_FREE, "speaker_similarity")  # these need no alignment in time, so text-to-speech gets them too


class MetricError(Exception):
    """The metric has no value for this clip."""


class Score(NamedTuple):
    value: float
    weight: float = 1  # in a mean over clips. An error rate weighs as much as its text has words or characters


def measuring_spec(sample_rate: int) -> AudioSpec:
    """The one mel convention in which all models are scored, whatever their own."""
    return AudioSpec(sample_rate, fmax=None)


@dataclass
class Pair:
    """A recording, then the generated waveform. Only the UNALIGNED metrics take two different lengths."""

    waves: Wave | list[Wave]
    sample_rate: int
    speaker: Wave | None = None  # an embedding that takes the place of the recording's

    @cached_property
    def mels(self) -> Wave:
        audio = measuring_spec(self.sample_rate)
        whole_hops = np.pad(self.waves, [(0, 0), (0, -len(self.waves[0]) % audio.hop)])
        mels: Wave = LogMel(audio)(torch.from_numpy(whole_hops)).numpy()
        return mels

    @cached_property
    def pitches(self) -> list[NDArray[np.float64]]:
        """Each waveform's pitch (F,) in Hz, and NaN where unvoiced, by pYIN (Mauch and Dixon, 2014)."""
        waves = self.at(SPEECH_RATE)
        return [librosa.pyin(wave, fmin=60, fmax=600, sr=SPEECH_RATE, frame_length=1024)[0] for wave in waves]

    def at(self, sample_rate: int) -> list[Wave]:
        if sample_rate == self.sample_rate:
            return list(self.waves)
        return [soxr.resample(wave, self.sample_rate, sample_rate) for wave in self.waves]


Metrics = dict[str, Callable[[Pair], float]]
Outcomes = dict[str, Score | str]  # each metric's score, or the reason why it has none


def measure(metrics: Metrics, blocks: Iterable[Pair]) -> Outcomes:
    """A clip's score is the mean over those of its blocks that have one."""
    values: dict[str, list[float]] = {name: [] for name in metrics}
    reasons = dict.fromkeys(metrics, "the clip gives no samples")
    for pair in blocks:
        for name, metric in metrics.items():
            try:
                values[name].append(metric(pair))
            except MetricError as error:
                reasons[name] = str(error)
    return {name: Score(float(np.mean(found))) if found else reasons[name] for name, found in values.items()}


def mel_l1(pair: Pair) -> float:
    return float(np.abs(pair.mels[0] - pair.mels[1]).mean())


def stft_error(pair: Pair) -> float:
    """The multi-resolution STFT distance of Parallel WaveGAN (Yamamoto et al., 2019; arXiv 1910.11480)."""
    total = 0.0
    for sizes in RESOLUTIONS:
        stft = STFT(AudioSpec(pair.sample_rate, *sizes, fmax=None, framing="centered"))
        real, fake = stft(torch.from_numpy(np.asarray(pair.waves))).abs().clamp(min=1e-4)
        total += float((real - fake).norm() / real.norm() + (real / fake).log().abs().mean())
    return total / len(RESOLUTIONS)


def mcd(pair: Pair) -> float:
    """Mel-cepstral distortion in dB (Kubichek, 1993), without coefficient 0, which is the level."""
    cepstra = librosa.feature.mfcc(S=20 / math.log(10) * (pair.mels[0] - pair.mels[1]), n_mfcc=1 + CEPSTRA)[1:]
    return float(np.linalg.norm(cepstra, axis=0).mean() / math.sqrt(AudioSpec.bands))


def pitch_error(pair: Pair) -> float:
    """The RMS pitch difference in cents, over the frames that are voiced in both."""
    cents = 1200 * np.log2(pair.pitches[1] / pair.pitches[0])
    if np.isnan(cents).all():
        raise MetricError("no frame is voiced in both")
    return math.sqrt(np.nanmean(cents**2))


def voicing_f1(pair: Pair) -> float:
    voiced = ~np.isnan(pair.pitches)
    if not voiced.any():
        raise MetricError("no frame is voiced in either")
    return float(2 * voiced.all(0).sum() / voiced.sum())


def median_pitch(pair: Pair) -> float:
    """In Hz, over the voiced frames of the generated waveform."""
    if np.isnan(pair.pitches[-1]).all():
        raise MetricError("no frame is voiced")
    return float(np.nanmedian(pair.pitches[-1]))


def mos(pair: Pair) -> float:
    if not pair.waves[-1].any():
        raise MetricError("the audio is silent")
    return mos_predictor()(pair.waves[-1], pair.sample_rate)


def speaker_similarity(pair: Pair) -> float:
    """The cosine between Resemblyzer's speaker embeddings (GE2E: Wan et al., 2017; arXiv 1710.10467)."""
    real = speaker_embedding(pair.waves[0], pair.sample_rate) if pair.speaker is None else pair.speaker
    return float(real @ speaker_embedding(pair.waves[-1], pair.sample_rate))


def speaker_embedding(wave: Wave, sample_rate: int) -> Wave:
    encoder, preprocess = speaker_encoder()
    if wave.any() and len(wave) > sample_rate / 4:
        speech = preprocess(wave if sample_rate == SPEECH_RATE else soxr.resample(wave, sample_rate, SPEECH_RATE))
        if len(speech):
            embedding: Wave = encoder.embed_utterance(speech)
            return embedding
    raise MetricError("the voice activity detector finds no speech")


@cache
def speaker_encoder() -> tuple[Any, Callable[[Wave], Wave]]:
    """The encoder, and its preprocessing, which raises a low level and shortens silences."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        import resemblyzer
    return resemblyzer.VoiceEncoder("cpu", verbose=False), resemblyzer.preprocess_wav


def stoi(pair: Pair) -> float:
    """Short-time objective intelligibility (Taal et al., 2011)."""
    import pystoi

    try:
        with warnings.catch_warnings(action="error", category=RuntimeWarning):  # pystoi would return 1e-5
            return float(pystoi.stoi(*pair.waves, pair.sample_rate))
    except (RuntimeWarning, ValueError):
        raise MetricError("there is less than 0.4 s of audio above silence") from None


def pesq(pair: Pair) -> float:
    """PESQ (ITU-T P.862). It is wide-band, or narrow-band if the sample rate is below 16 kHz."""
    import pesq as library

    sample_rate, band = (SPEECH_RATE, "wb") if pair.sample_rate >= SPEECH_RATE else (8000, "nb")
    if not all(wave.any() for wave in pair.waves):
        raise MetricError("the audio is silent")
    try:
        return float(library.pesq(sample_rate, *pair.at(sample_rate), band))
    except (library.PesqError, ValueError) as error:
        reason = error.args[0]
        raise MetricError(reason.decode() if isinstance(reason, bytes) else reason) from None


@cache
def claim_numba_cache() -> FileLock | None:
    """Keep librosa's compiled functions in a folder that no other process has. Sharing one can corrupt it."""
    for number in range(64):
        folder = cache_folder() / "numba" / str(number)
        lock = FileLock(folder / "lock", timeout=0)
        with suppress(OSError):  # the folder is taken, or cannot be written
            lock.acquire()
            numba.config.CACHE_DIR = str(folder)  # type: ignore[attr-defined]
            return lock  # it is held until this process ends
    return None


def available_metrics() -> Metrics:
    metrics = [mel_l1, stft_error, mcd, pitch_error, voicing_f1, median_pitch]
    if find_spec("pystoi") and find_spec("pesq"):
        metrics += [stoi, pesq]
    else:
        warn(f"STOI and PESQ are left out. They need the metrics extra: run `pip install {EXTRAS['metrics']}`.")
    return {metric.__name__: metric for metric in metrics} | learned_metrics()


def learned_metrics() -> Metrics:
    """Predicted MOS and speaker similarity, as far as their networks are installed."""
    claim_numba_cache()
    metrics: Metrics = {}
    try:
        mos_predictor()
        metrics["mos"] = mos
    except TenutoError as error:
        warn(f"MOS is left out. {error}")
    try:
        speaker_encoder()
        metrics["speaker_similarity"] = speaker_similarity
    except ImportError as error:
        warn(f"speaker similarity is left out: {error}. Run `{INSTALL_RESEMBLYZER}`.")
    return metrics
