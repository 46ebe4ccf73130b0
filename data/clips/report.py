"""The report of `tenuto check`. It selects clips with the same code as training."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from itertools import chain
from typing import Any

import numpy as np

from tenuto.data.clips.corpus import Clip, Skipped, scan_clips
from tenuto.data.clips.filtering import ClipFilter
from tenuto.data.clips.inspection import AudioStats
from tenuto.data.clips.sources import Source, find_clips
from tenuto.data.text.doubts import check_languages, describe_misreadings, misreadings

SPEED_RATIO = 2.5  # a clip is suspect if its symbols per second differ from the median by this factor
SPEED_SLACK = 10  # a tolerance in symbols, so that a clip of one or two words is never suspect
QUIET_DB = -45
CLIPPED_FRACTION = 1e-3
Item = dict[str, Any]
Clips = list[tuple[Clip, Item]]


def build_report(
    sources: Sequence[Source], voice: ClipFilter | None, listen: Callable[[Clips], list[tuple[Clip, str]]] | None = None
) -> dict[str, list[Item]]:
    """Describe the clips of a voice, or else of a vocoder. `listen` finds those that do not match their text."""
    entries = chain.from_iterable(map(voice.entries if voice else find_clips, sources))
    skipped: list[Skipped] = []
    with voice.transcribing() if voice else nullcontext() as accept:
        clips = [(clip, _item(clip, stats)) for clip, stats in scan_clips(entries, accept, skipped, set(), [])]
    doubts = listen(clips) if listen else []
    doubts += _doubts(clips, reads_characters=voice is not None and voice.config.symbols == "characters")
    if voice and voice.config.symbols != "phonemes":
        check_languages((clip for clip, _ in clips), None)
    for clip, _ in clips if voice and voice.config.symbols == "espeak" else ():
        if found := misreadings(clip.text, clip.language):
            doubts.append((clip, describe_misreadings(found)))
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
            for clip, reason in doubts
        ],
    }


def _item(clip: Clip, stats: AudioStats) -> Item:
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
        "peak": round(stats.peak, 4),
        "clipped": stats.clipped / clip.samples,
        "digest": stats.digest,
    }


def _doubts(clips: Clips, reads_characters: bool) -> Iterator[tuple[Clip, str]]:
    """Find clips that look wrong but will still be trained on."""
    speed = float(np.median([len(item["symbols"]) / clip.seconds for clip, item in clips if item["symbols"]] or [0]))
    first_with: dict[int, Clip] = {}
    for clip, item in clips:
        if first_with.setdefault(clip.digest, clip) is not clip:
            yield clip, f"the same audio as {first_with[clip.digest].label}"
        numbers = ", ".join(re.findall(r"\d+(?:[.,:]\d+)*", clip.text))
        if numbers and reads_characters:
            yield clip, f"its transcript has digits ({numbers}); write them as words, or use text.symbols=espeak"
        if item["clipped"] > CLIPPED_FRACTION:
            yield clip, f"clipped: {item['clipped']:.1%} of its samples are at full scale"
        if item["loudness_db"] < QUIET_DB:
            yield clip, f"very quiet: {item['loudness_db']:.0f} dB"
        symbols = len(item["symbols"] or "")
        usual = speed * clip.seconds
        if not usual / SPEED_RATIO - SPEED_SLACK <= symbols <= usual * SPEED_RATIO + SPEED_SLACK:
            detail = f"{symbols:,} symbols in {clip.seconds:.1f} s, where {usual:,.0f} are usual"
            yield clip, f"its transcript looks too {'long' if symbols > usual else 'short'}: {detail}"
