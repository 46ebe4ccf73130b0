"""Fitting a model that tracks pitch to its speakers, before a new run starts."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from tenuto.config.schema import Config
from tenuto.data.audio import AudioError
from tenuto.data.cache import Cache
from tenuto.data.clips.corpus import Corpus
from tenuto.data.clips.measuring import take_of
from tenuto.models.source_filter import SourceFilterConfig
from tenuto.models.voice import VoiceConfig
from tenuto.pitch import PITCH_RANGE
from tenuto.runtime.messages import TenutoError, row

SPEAKERS, CLIPS, SPEAKER_CLIPS = 64, 64, 4  # that are measured: at most, in all, and at least of each speaker
BELOW, ABOVE = 0.65, 1.8  # how far speech goes from its median pitch
PERIODS = 3  # of the median pitch that a window must hold. The tracker needs two of the lowest
USUAL_WINDOW = 0.042  # seconds. A window of this length serves every speaker


def fitted_to_speakers(config: Config, corpus: Corpus, has_base: bool) -> Config:
    """Refuse a window that is too short for the speakers' pitch, and widen model.pitch_range to cover it.

    A range that the user has set stays as it is. So does a base's, since its weights depend on it.
    """
    model, audio = config.model, config.audio
    generator = model.decoder if isinstance(model, VoiceConfig) else model
    if not isinstance(generator, SourceFilterConfig) and getattr(model, "latent", None) != "mel":
        return config
    if not (ranges := list(_speakers_pitches(corpus))):
        return config
    low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
    needed = math.ceil(min(PERIODS / low, USUAL_WINDOW) * audio.sample_rate)
    if audio.window < needed:
        cure = "Train without --from, and set" if has_base else "Set"
        raise TenutoError(
            f"audio.window is {audio.window:,} samples, which at {audio.sample_rate:,} Hz is too short to show a pitch "
            f"of {low:.0f} Hz. {cure} audio.window and audio.n_fft to {2 ** math.ceil(math.log2(needed)):,}."
        )
    if has_base or not isinstance(generator, SourceFilterConfig) or generator.pitch_range != PITCH_RANGE:
        return config
    lowest = max(min(PITCH_RANGE[0], round(BELOW * low)), math.ceil(2 * audio.sample_rate / audio.n_fft))
    highest = min(max(PITCH_RANGE[1], round(ABOVE * high)), audio.sample_rate // 4)
    row("pitch", f"the clips' medians are {low:.0f} to {high:.0f} Hz; it is tracked from {lowest:g} to {highest:g} Hz")
    generator = replace(generator, pitch_range=(float(lowest), float(highest)))
    return replace(config, model=replace(model, decoder=generator) if isinstance(model, VoiceConfig) else generator)


def _speakers_pitches(corpus: Corpus) -> Iterator[tuple[float, float]]:
    """For each speaker, the 10th and the 90th percentile of their clips' median pitches."""
    by_speaker = defaultdict(list)
    for index, speaker in enumerate(corpus.speakers()):
        by_speaker[speaker].append(index)
    count = max(CLIPS // len(by_speaker), SPEAKER_CLIPS)
    with Cache("takes") as cache:
        for indices in list(by_speaker.values())[:: math.ceil(len(by_speaker) / SPEAKERS)]:
            pitches = []
            for index in indices[:: math.ceil(len(indices) / count)]:
                with suppress(AudioError):  # the loader reports it
                    pitches.append(take_of(corpus[index], cache).pitch)
            if voiced := [pitch for pitch in pitches if pitch]:
                yield float(np.quantile(voiced, 0.1)), float(np.quantile(voiced, 0.9))
