"""The measurements of clips' speech (data/takes.py), cached by their samples."""

import json

from tenuto.data.cache import Cache
from tenuto.data.clips.corpus import Clip
from tenuto.data.takes import Take, measure

VERSION = 1  # part of the cache key: increase it whenever `measure` would give different results
SECONDS = 30  # that show a clip's noise, bandwidth and pitch


def take_of(clip: Clip, cache: Cache, seconds: float = SECONDS) -> Take:
    """Measure at most that many seconds from the start of the clip, as it was recorded."""
    seconds = min(seconds, clip.seconds + 1)
    key = f"{VERSION} {clip.digest} {clip.sample_rate} {seconds}"
    if (cached := cache.get(key)) is None:
        wave = clip._replace(edit=None).read_start(clip.sample_rate, seconds)
        cache.put(key, cached := json.dumps(measure(wave, clip.sample_rate)))
    return Take(*json.loads(cached))


def edited(clip: Clip, cache: Cache) -> Clip:
    """The clip without the silence around its speech, without long pauses, and at the usual level."""
    return clip._replace(edit=take_of(clip, cache, clip.seconds + 1).edit)
