"""Decode each recording once to measure it. Headers and file sizes are often wrong, so they are not trusted."""

import hashlib
import json
import os
import re
import stat
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tenuto.data.audio import AudioError, decode_pieces, open_audio
from tenuto.data.cache import Cache
from tenuto.data.lists import Entry
from tenuto.runtime import limits

VERSION = 1  # part of the cache key: increase it whenever `inspect` would give different results
SILENCE = 1e-4  # a recording that peaks below this holds at most dither
FULL_SCALE = 0.999
UNKNOWN_SIZE = 0x7FFF0000  # a WAV that was written to a pipe states at least this size
FILES_PER_TASK, THREADS = 16, 8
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


def inspect(path: Path) -> AudioStats:
    samples, peak, energy, clipped, digest = 0, 0.0, 0.0, 0, hashlib.sha1(usedforsecurity=False)
    try:
        with open_audio(path) as file:
            for wave in decode_pieces(file, path):
                if (samples := samples + len(wave)) > limits.HOURS * 3600 * file.samplerate:
                    return AudioStats(f"it lasts over {limits.HOURS} hours; split it")
                level = np.abs(wave)
                peak, energy = max(peak, float(level.max())), energy + float(np.square(wave).sum())
                if peak >= FULL_SCALE:
                    clipped += int(((level[1:] >= FULL_SCALE) & (level[:-1] >= FULL_SCALE)).sum())
                digest.update(wave.data)
            stated = re.search(r"^\s*data\s*: (\d+) \(should be (\d+)\)", file.extra_info, re.MULTILINE)
            min_fraction = 0.9 * _states_its_length(path) if file.format == "MP3" else 1
            if samples < min_fraction * file.frames or (stated and int(stated[2]) + 2 < int(stated[1]) < UNKNOWN_SIZE):
                return AudioStats("it is truncated: it ends before its header says it does")
            if peak < SILENCE:
                return AudioStats("it is silent" if samples else "it holds no samples")
            rms = (energy / samples) ** 0.5
            return AudioStats("", samples, file.samplerate, file.channels, peak, rms, clipped, digest.hexdigest()[:16])
    except AudioError as error:
        return AudioStats(error.reason)


def _states_its_length(mp3: Path) -> bool:
    with mp3.open("rb") as file:
        return re.search(rb"\0\0(Xing|Info)\0\0\0", file.read(2**16)) is not None


def inspect_all(entries: Iterable[Entry]) -> Iterator[tuple[Entry, AudioStats]]:
    """Inspect the entries in a thread pool and yield them in order. The results for unchanged files are cached."""
    threads, waiting = min(THREADS, os.cpu_count() or 1), iter(entries)
    submitted: deque[tuple[list[tuple[Entry, str, AudioStats | None]], Future[list[AudioStats]]]] = deque()
    with Cache("recordings") as cache, ThreadPoolExecutor(threads) as pool:
        while (chunk := [_look_up(entry, cache) for entry in islice(waiting, FILES_PER_TASK)]) or submitted:
            if chunk:
                new = [entry.path for entry, _, cached in chunk if not cached]
                submitted.append((chunk, pool.submit(list, map(inspect, new))))
            if not chunk or len(submitted) > 2 * threads:
                oldest, future = submitted.popleft()
                all_stats = iter(future.result())
                for entry, key, cached in oldest:
                    stats = cached or next(all_stats)
                    if key and not cached and not stats.problem:  # a read error may be temporary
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
            cached = cache.get(key)
            settled = time.time() > status.st_mtime + SETTLED_SECONDS
            return entry, key * settled, AudioStats(*json.loads(cached)) if cached else None
    return entry, "", AudioStats("there is no such file")
