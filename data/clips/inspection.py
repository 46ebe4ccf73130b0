"""Decode each recording once to measure it. Headers and file sizes are often wrong, so they are not trusted."""

import hashlib
import json
import math
import os
import stat
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tenuto.data.audio import AudioError, Span, decode_pieces, open_audio, why_no_file
from tenuto.data.cache import Cache
from tenuto.data.clips.entries import Entry, Times

VERSION = 3  # part of the cache key: increase it whenever `inspect` would give different results
SILENCE = 1e-4  # a recording that peaks below this holds at most dither
FULL_SCALE = 0.999
MAX_OVERSHOOT = 0.5  # a span that ends at most this many seconds after its recording is shortened, as in Kaldi
THREADS = 8
BATCH = 256  # the entries that the threads are given at a time
SETTLED_SECONDS = 2  # a newer file is not cached: it could change again without getting a new timestamp


class AudioStats(NamedTuple):
    problem: str = ""
    samples: int = 0
    sample_rate: int = 0
    channels: int = 0
    peak: float = 0
    rms: float = 0
    clipped: int = 0  # the number of full-scale samples that follow another one
    digest: str = ""  # a hash of the decoded samples
    offset: int | None = None  # the first sample, if the clip is a span


def inspect(path: Path, times: Times | None = None) -> AudioStats:
    """Measure a recording, or the part of it between two times. `path` must be a regular file."""
    samples = clipped = 0
    peak = energy = 0.0
    digest = hashlib.sha1(usedforsecurity=False)
    try:
        with open_audio(path, known_file=True) as file:
            span = _span(path, times, file.frames, file.samplerate) if times else None
            for wave in decode_pieces(file, path, span):
                samples += len(wave)
                level = np.abs(wave)
                peak = max(peak, float(level.max()))
                energy += float(np.square(wave).sum())
                if peak >= FULL_SCALE:
                    clipped += int(((level[1:] >= FULL_SCALE) & (level[:-1] >= FULL_SCALE)).sum())
                digest.update(wave.data)
            if peak < SILENCE:
                return AudioStats("it is silent" if samples else "it holds no samples")
            levels = peak, (energy / samples) ** 0.5, clipped
            offset = span.start if span else None
            return AudioStats("", samples, file.samplerate, file.channels, *levels, digest.hexdigest()[:16], offset)
    except AudioError as error:
        return AudioStats(error.reason)


def _span(path: Path, times: Times, samples: int, sample_rate: int) -> Span:
    start, end, channel = times
    seconds = samples / sample_rate
    if start >= seconds or seconds + MAX_OVERSHOOT < end < math.inf:
        remedy = "times must be in seconds, and a file that is already cut needs none"
        raise AudioError(path, f"the span lies beyond the recording's {seconds:,.2f} s; {remedy}")
    return Span(round(start * sample_rate), round(min(end, seconds) * sample_rate), channel)


def inspect_all(entries: Iterable[Entry]) -> Iterator[tuple[Entry, AudioStats]]:
    """Inspect the entries in a thread pool and yield them in order. The results for unchanged files are cached."""
    waiting = iter(entries)
    with Cache("recordings") as cache, ThreadPoolExecutor(min(THREADS, os.cpu_count() or 1)) as pool:
        while batch := [_look_up(entry, cache) for entry in islice(waiting, BATCH)]:
            paths = [entry.path for entry, _, known in batch if not known]
            times = [entry.times for entry, _, known in batch if not known]
            results = pool.map(inspect, paths, times)
            for entry, key, known in batch:
                stats = known or next(results)
                if key and not known and not stats.problem:  # a read error may be temporary
                    cache.put(key, json.dumps(stats))
                yield entry, stats


def _look_up(entry: Entry, cache: Cache) -> tuple[Entry, str, AudioStats | None]:
    """Return the entry, its cache key (empty if it must not be cached), and its stats if they are already known."""
    if entry.problem:
        return entry, "", AudioStats(entry.problem)
    with suppress(OSError, ValueError):
        status = entry.path.stat()
        if stat.S_ISREG(status.st_mode):
            key = f"{VERSION} {entry.path.absolute()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
            key += f" {entry.times}" if entry.times else ""
            cached = cache.get(key)
            settled = time.time() > status.st_mtime + SETTLED_SECONDS
            return entry, key if settled else "", AudioStats(*json.loads(cached)) if cached else None
    return entry, "", AudioStats(why_no_file(entry.path))
