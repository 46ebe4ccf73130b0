"""The report of `tenuto check`. It selects clips with the same code as training."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from itertools import chain
from typing import Any

from tenuto.data.cache import Cache
from tenuto.data.clips.corpus import Clip, Corpus
from tenuto.data.clips.filtering import ClipFilter, note_missing_questions, respelt_speaker
from tenuto.data.clips.inspection import AudioStats
from tenuto.data.clips.measuring import take_of
from tenuto.data.clips.scanning import Screen, Skipped, scan_clips
from tenuto.data.clips.sources import Source, find_clips
from tenuto.data.takes import Take
from tenuto.data.text.warnings import check_languages
from tenuto.runtime.messages import TenutoError, warn
from tenuto.runtime.progress_bar import counted

QUIET_DB = -45
MIN_BAND = 0.75  # of the frequencies that both the file and the model can hold
CLIPPED_FRACTION = 1e-3
Item = dict[str, Any]
Clips = list[tuple[Clip, Item]]


def build_report(
    sources: Sequence[Source],
    voice: ClipFilter | None,
    sample_rate: float = math.inf,
    screen: Screen | None = None,
    listen: Callable[[Clips], list[tuple[Clip, str]]] | None = None,
) -> dict[str, list[Item]]:
    """Describe the clips of a voice, or else of a vocoder, for a model of this sample rate.

    `screen` finds the clips that training leaves out for their text, and `listen` has Whisper check the others.
    """
    entries = chain.from_iterable(map(voice.entries if voice else find_clips, sources))
    skipped: list[Skipped] = []
    with voice.transcribing() if voice else nullcontext() as accept:
        scanned = list(scan_clips(entries, accept, skipped, set(), []))
    try:
        reasons = dict(screen(Corpus(clip for clip, _ in scanned))) if screen and scanned else {}
    except TenutoError as error:
        if not listen:
            raise
        warn(str(error))  # Whisper's transcripts will show the cause
        reasons = {}
    for index, reason in reasons.items():
        clip = scanned[index][0]
        skipped.append(Skipped(str(clip.path), None, None, f"at {clip.start:.2f} s, {reason}" if clip.span else reason))
    clips = []
    with Cache("takes") as cache:
        for index, (clip, stats) in enumerate(counted(scanned, "Measuring")):
            if index not in reasons:
                clips.append((clip, _item(clip, stats, take_of(clip, cache))))
    warnings = listen(clips) if listen else []
    warnings += _warnings(clips, sample_rate, reads_characters=voice is not None and not voice.normalises)
    if voice and voice.config.symbols != "phonemes":
        check_languages((clip for clip, _ in clips), None)
    if voice and (problem := respelt_speaker(clip.speaker for clip, _ in clips)):
        warn(problem)
    if voice and clips:
        note_missing_questions(chain.from_iterable(clip.symbols for clip, _ in clips))
    reading = "with transcripts, for a voice" if voice else "as recordings alone, for a vocoder"
    return {
        "sources": [
            {"path": str(each.path), "layout": f"a {'folder' if each.path.is_dir() else 'file'}, read {reading}"}
            for each in sources
        ],
        "items": [item for _, item in clips],
        "skipped": [each._asdict() for each in skipped],
        "doubts": [
            {"path": str(clip.path), "start": clip.start if clip.span else None, "reason": reason}
            for clip, reason in warnings
        ],
    }


def _item(clip: Clip, stats: AudioStats, take: Take) -> Item:
    return {
        "path": str(clip.path),
        "start": clip.start,
        "seconds": clip.seconds,
        "text": clip.text or None,
        "speaker": clip.speaker or None,
        "language": clip.language or None,
        "symbols": clip.symbols.replace("\n", "") or None,
        "sample_rate": clip.sample_rate,
        "channels": stats.channels,
        "loudness_db": round(20 * math.log10(stats.rms), 2),
        "kept_seconds": clip.kept_samples / clip.sample_rate,
        "snr_db": round(take.snr, 1),
        "bandwidth_hz": round(take.bandwidth),
        "pitch_hz": take.pitch and round(take.pitch),
        "peak": round(stats.peak, 4),
        "clipped": stats.clipped / clip.samples,
        "digest": stats.digest,
    }


def _warnings(clips: Clips, sample_rate: float, reads_characters: bool) -> Iterator[tuple[Clip, str]]:
    """Find clips that look wrong but will still be trained on."""
    first_with: dict[int, Clip] = {}
    for clip, item in clips:
        if first_with.setdefault(clip.digest, clip) is not clip:
            yield clip, f"the same audio as {first_with[clip.digest].label}"
        numbers = ", ".join(re.findall(r"\d+(?:[.,:]\d+)*", clip.text))
        if numbers and reads_characters:
            yield clip, f"its transcript has digits ({numbers}); write them as words, or use text.symbols=espeak"
        if item["clipped"] > CLIPPED_FRACTION:
            yield clip, f"clipped: {item['clipped']:.1%} of its samples are at full scale"
        if item["loudness_db"] < QUIET_DB and not clip.edit:
            yield clip, f"very quiet: {item['loudness_db']:.0f} dB"
        if item["bandwidth_hz"] < MIN_BAND * min(sample_rate, clip.sample_rate) / 2:
            yield clip, f"it has nothing above {item['bandwidth_hz']:,} Hz, so it was upsampled or compressed"
