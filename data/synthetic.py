"""Speech-like babble from a source-filter model, for the demo, the tests and the benchmarks."""

from pathlib import Path

import numpy as np

from tenuto.data.audio import Wave, write_pieces

VOWELS = ((730, 1090, 2440), (530, 1840, 2480), (270, 2290, 3010), (570, 840, 2410), (300, 870, 2240))  # formants, Hz
FORMANT_WIDTHS = (90, 120, 170)


def babble(seed: int, seconds: float, sample_rate: int = 22050) -> Wave:
    """Synthesise syllables of a fricative and a vowel, with a drifting pitch and faint background noise."""
    random = np.random.default_rng(seed)
    time = np.arange(round(seconds * sample_rate)) / sample_rate
    onsets = np.cumsum([0, *random.uniform(0.16, 0.34, int(seconds / 0.16) + 1)])
    syllable, within = np.divmod(np.interp(time, onsets, np.arange(len(onsets))), 1)
    syllable = syllable.astype(int)

    pitch = random.uniform(110, 220) * np.interp(time, onsets, random.uniform(0.85, 1.2, len(onsets)))
    phase = 2 * np.pi * np.cumsum(pitch) / sample_rate
    targets = np.array(VOWELS)[random.integers(len(VOWELS), size=len(onsets))]
    formants = [np.interp(time, onsets + 0.1, track) for track in targets.T]
    voice = np.zeros_like(time)
    for harmonic in range(1, int(min(4500, sample_rate / 2) / pitch.max()) + 1):
        resonances = zip(formants, FORMANT_WIDTHS, strict=True)
        gain = sum(1 / (1 + ((harmonic * pitch - centre) / width) ** 2) for centre, width in resonances)
        voice += (gain + 0.1) / harmonic**0.7 * np.sin(harmonic * phase)

    loudness = random.choice([0, 0.6, 0.8, 1], len(onsets))[syllable]
    hissing = (random.random(len(onsets)) < 0.5)[syllable] & (within < 0.3)
    vowel = voice * np.sin(np.pi * np.clip((within - 0.2) / 0.8, 0, 1)) ** 1.5
    hiss = np.diff(random.standard_normal(len(time) + 1)) * hissing * np.sin(np.pi * within / 0.3) ** 2
    noise = 0.001 * random.standard_normal(len(time))
    return np.asarray(loudness * (0.25 * vowel + 0.03 * hiss) + noise, np.float32)


def write_corpus(folder: Path, clips: int, seconds: float, sample_rate: int = 22050) -> None:
    for index in range(clips):
        write_pieces(folder / f"babble_{index:03d}.wav", [babble(index, seconds, sample_rate)], sample_rate)
