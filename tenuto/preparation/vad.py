"""Cut a recording into clips at its pauses, with Silero VAD (github.com/snakers4/silero-vad)."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from tenuto.data.audio import Wave, in_blocks, read_pieces
from tenuto.data.cache import Cache
from tenuto.runtime.messages import extra
from tenuto.runtime.progress_bar import counted

SAMPLE_RATE, FRAME_SAMPLES = 16000, 512
BLOCK_FRAMES = 1875  # one minute
WARM_UP_FRAMES = 64  # of the previous block, to give the recurrent network its state
MIN_CLIP, MAX_CLIP = 1, 15  # seconds
MAX_JOINED_PAUSE = 1  # seconds; a clip that is too short joins its neighbour across such a pause
SILERO_OPTIONS = {
    "min_silence_duration_ms": 500,  # a pause this long ends a clip
    "min_speech_duration_ms": 120,  # a shorter sound is a click
    "speech_pad_ms": 200,  # for breaths and weak consonants that the detector misses
    "max_speech_duration_s": MAX_CLIP - 0.1,  # longer speech is cut at its longest pause
}


class Cut(NamedTuple):
    start: float  # seconds
    end: float
    in_speech: bool  # whether the clip has an edge where there is no pause


class SpeechDetector:
    def __init__(self) -> None:
        extra("onnxruntime", "prepare")
        threads = torch.get_num_threads()
        self._library = extra("silero_vad", "prepare")
        torch.set_num_threads(threads)  # importing the library sets it to 1
        self._model = self._library.load_silero_vad(onnx=True)

    def cuts(self, path: Path, cache: Cache) -> list[Cut]:
        minutes = counted(self._detect(path, cache), f"Finding speech in {path.name}, minutes")
        return self.cut(np.divide(np.frombuffer(b"".join(minutes), np.uint8), 255, dtype=np.float32))

    def cut(self, probabilities: Wave) -> list[Cut]:
        """Turn the probability of speech in each frame into clips that do not overlap."""
        found = self._library.get_speech_timestamps_from_probs(probabilities, **SILERO_OPTIONS)
        spans = [(span["start"] / SAMPLE_RATE, span["end"] / SAMPLE_RATE) for span in found]
        frame = FRAME_SAMPLES / SAMPLE_RATE
        spans = _without_short_spans(spans, len(probabilities) * frame)
        speech = np.concatenate([[False], probabilities[1:] > 0.5, [False]])  # the recording's ends do not count
        return [Cut(start, end, any(speech[round(edge / frame)] for edge in (start, end))) for start, end in spans]

    def _detect(self, path: Path, cache: Cache) -> Iterator[bytes]:
        """Yield each minute's probabilities of speech, as one byte a frame."""
        previous = np.zeros((0, FRAME_SAMPLES), np.float32)
        for block in in_blocks(read_pieces(path, SAMPLE_RATE), BLOCK_FRAMES * FRAME_SAMPLES):
            frames = block[: len(block) // FRAME_SAMPLES * FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES)
            inputs = np.concatenate([previous, frames])
            key = f"{self._library.__version__} {hashlib.sha256(inputs.tobytes()).hexdigest()}"
            if (cached := cache.get(key)) is None:
                self._model.reset_states()
                outputs = bytes(round(255 * self._model(row, SAMPLE_RATE).item()) for row in torch.from_numpy(inputs))
                cache.put(key, cached := outputs[len(previous) :].hex())
            yield bytes.fromhex(cached)
            previous = frames[-WARM_UP_FRAMES:]


def _without_short_spans(spans: list[tuple[float, float]], seconds: float) -> list[tuple[float, float]]:
    """Join each span that is too short to a near neighbour, or else extend it into the silence around it."""
    joined: list[tuple[float, float]] = []
    for start, end in spans:
        first, last = joined[-1] if joined else (-np.inf, -np.inf)
        if min(end - start, last - first) < MIN_CLIP and start - last <= MAX_JOINED_PAUSE and end - first <= MAX_CLIP:
            joined[-1] = first, end
        else:
            joined.append((start, end))
    for index, (start, end) in enumerate(joined):
        if (missing := MIN_CLIP + 0.01 - (end - start)) > 0.01:  # the list's times are rounded
            earliest = joined[index - 1][1] if index else 0.0
            latest = joined[index + 1][0] if index + 1 < len(joined) else seconds
            start = max(earliest, min(start - missing / 2, latest - MIN_CLIP - 0.01))
            joined[index] = start, min(latest, start + MIN_CLIP + 0.01)
    return joined
