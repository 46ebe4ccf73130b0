"""Comparing the recordings with the base's own speech before fine-tuning: what will change, and what will not work."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tenuto.data.audio import AudioError
from tenuto.dsp import STFT, AudioSpec
from tenuto.pitch import PITCH_RANGE, track_pitch
from tenuto.runtime.messages import row, warn
from tenuto.staging.own_speech import OwnSpeech

CLIPS, SECONDS = 16, 10  # how much is measured
SPEECH_DB = 25  # a frame counts as speech if it is within this many dB of the loud frames
BAND_DB = 55  # the bandwidth ends at the highest frequency that is within this many dB of the strongest
MAX_SEMITONES, MIN_SNR_DB, MIN_BANDWIDTH = 6, 25, 0.7  # beyond these there is a warning


class Measures(NamedTuple):
    pitch: float  # the median in Hz, or NaN if no frame is voiced
    level: float  # of the speech without its pauses, in dB below full scale
    snr: float  # the speech's level over that of the quietest frames, in dB
    bandwidth: float  # Hz


def measure(waves: Iterable[Tensor], audio: AudioSpec) -> Measures:
    stft, pitches, powers = STFT(replace(audio, power_epsilon=0)), [], []
    for wave in waves:
        wave = pad(wave, (0, -len(wave) % audio.hop))[None]
        pitch, confidence = track_pitch(wave, stft, *PITCH_RANGE)
        pitches.append(pitch[confidence > 0.5])
        powers.append(stft.magnitude(wave)[0].square() * 2 / (audio.n_fft * stft.window.square().sum()))
    power = torch.cat(powers, 1)
    frames = power.sum(0).clamp(min=1e-12)  # each one's mean square
    speech = power[:, frames >= frames.quantile(0.95) * 10 ** (-SPEECH_DB / 10)].mean(1)
    level, noise = (10 * math.log10(each + 1e-12) for each in (speech.sum().item(), frames.quantile(0.05).item()))
    highest = (speech >= speech.max() * 10 ** (-BAND_DB / 10)).nonzero().max().item()
    return Measures(torch.cat(pitches).median().item(), level, level - noise, highest * audio.sample_rate / audio.n_fft)


def advise(own_speech: OwnSpeech) -> float:
    """Print the comparison and any warnings. Return the factor that makes the base as loud as the recordings."""
    audio, recordings, spoken = own_speech.audio, [], []
    length = SECONDS * audio.sample_rate
    for index in range(min(CLIPS, own_speech.size)):
        clip = own_speech.clip(index)
        try:
            recordings.append(torch.from_numpy(clip.read_start(audio.sample_rate, SECONDS)))
        except AudioError as error:
            warn(f"left out of the comparison with the base: {error}.")
        spoken.append(own_speech[index].wave[:length])
    if not recordings:
        return 1.0
    new, base = measure(recordings, audio), measure(spoken, audio)
    row("pitch", f"{new.pitch:.0f} Hz, and the base's is {base.pitch:.0f} Hz; the voice will move towards yours")
    row("noise", f"{new.snr:.0f} dB below the speech, and the base's is {base.snr:.0f}; noise is not removed")
    row("bandwidth", f"{new.bandwidth:,.0f} Hz, and the base's is {base.bandwidth:,.0f}; the voice will get no wider")
    for problem in problems(new, base):
        warn(problem)
    return float(10 ** ((new.level - base.level) / 20))


def problems(new: Measures, base: Measures) -> list[str]:
    semitones, found = 12 * math.log2(new.pitch / base.pitch), []
    if abs(semitones) > MAX_SEMITONES:
        found.append(
            f"this base is a poor choice for this speaker, who is {abs(semitones):.0f} semitones "
            f"{'higher' if semitones > 0 else 'lower'}. Its decoder may not reach that pitch. Take a base that speaks "
            f"at about {new.pitch:.0f} Hz."
        )
    if base.bandwidth < MIN_BANDWIDTH * new.bandwidth:
        found.append(
            f"this base is a poor choice for these recordings: it has nothing above {base.bandwidth:,.0f} Hz, so the "
            "voice will sound duller than they do. Take a base with a wider band."
        )
    if new.bandwidth < MIN_BANDWIDTH * base.bandwidth:
        found.append(
            f"the recordings have little above {new.bandwidth:,.0f} Hz, so the voice will sound as dull as they do. "
            "Use the original files if these were compressed."
        )
    if new.snr < MIN_SNR_DB:
        found.append(
            f"the noise is only {new.snr:.0f} dB below the speech, and the voice will learn some of it. Record in a "
            "quieter room or nearer to the microphone."
        )
    return found
