"""Decoding each recording once, to learn what it really holds. Headers and byte sizes are not trusted."""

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

from tenuto.data.audio import AudioError, opened, pieces_of
from tenuto.data.cache import Cache
from tenuto.data.lists import Entry
from tenuto.runtime import limits

VERSION = 1  # of the findings: raise it when they would change
SILENCE = 1e-4  # a peak below it is dither at most
FULL_SCALE = 0.999
UNKNOWN_SIZE = 0x7FFF0000  # or more: what a WAV states that was written to a pipe
CHUNK, THREADS = 16, 8
SETTLED_SECONDS = 2  # a younger file could still change within one tick of a coarse clock


class AudioStats(NamedTuple):
    problem: str = ""
    samples: int = 0
    sample_rate: int = 0
    channels: int = 0
    peak: float = 0
    rms: float = 0
    clipped: int = 0  # samples at full scale beside another such
    digest: str = ""  # of the sound


def inspect(path: Path) -> AudioStats:
    samples, peak, energy, clipped, digest = 0, 0.0, 0.0, 0, hashlib.sha1(usedforsecurity=False)
    try:
        with opened(path) as file:
            for wave in pieces_of(file, path):
                if (samples := samples + len(wave)) > limits.HOURS * 3600 * file.samplerate:
                    return AudioStats(f"it lasts over {limits.HOURS} hours; split it")
                level = np.abs(wave)
                peak, energy = max(peak, float(level.max())), energy + float(np.square(wave).sum())
                if peak >= FULL_SCALE:
                    clipped += int(((level[1:] >= FULL_SCALE) & (level[:-1] >= FULL_SCALE)).sum())
                digest.update(wave.data)
            stated = re.search(r"^\s*data\s*: (\d+) \(should be (\d+)\)", file.extra_info, re.MULTILINE)
            share = 0.9 * _states_its_length(path) if file.format == "MP3" else 1
            if samples < share * file.frames or (stated and int(stated[2]) + 2 < int(stated[1]) < UNKNOWN_SIZE):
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


def inspected(entries: Iterable[Entry]) -> Iterator[tuple[Entry, AudioStats]]:
    """In order, by several threads. What an unchanged file held last time is remembered."""
    threads, waiting = min(THREADS, os.cpu_count() or 1), iter(entries)
    ahead: deque[tuple[list[tuple[Entry, str, AudioStats | None]], Future[list[AudioStats]]]] = deque()
    with Cache("recordings") as cache, ThreadPoolExecutor(threads) as pool:
        while (chunk := [_recall(entry, cache) for entry in islice(waiting, CHUNK)]) or ahead:
            if chunk:
                new = [entry.path for entry, _, known in chunk if not known]
                ahead.append((chunk, pool.submit(list, map(inspect, new))))
            if not chunk or len(ahead) > 2 * threads:
                oldest, future = ahead.popleft()
                all_stats = iter(future.result())
                for entry, key, known in oldest:
                    stats = known or next(all_stats)
                    if key and not known and not stats.problem:  # a problem may have been the disk's
                        cache.put(key, json.dumps(stats))
                    yield entry, stats


def _recall(entry: Entry, cache: Cache) -> tuple[Entry, str, AudioStats | None]:
    """The entry, its key if it may be remembered, and its finding if that needs no decoding."""
    if entry.problem:
        return entry, "", AudioStats(entry.problem)
    with suppress(OSError, ValueError):
        status = entry.path.stat()
        if stat.S_ISREG(status.st_mode):
            key = f"{VERSION} {entry.path.absolute()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
            known = cache.get(key)
            settled = time.time() > status.st_mtime + SETTLED_SECONDS
            return entry, key * settled, AudioStats(*json.loads(known)) if known else None
    return entry, "", AudioStats("there is no such file")
