"""A published Piper voice, spoken by tenuto and by piper-tts on onnxruntime: speed, and the time to first audio."""

import time
from collections.abc import Callable, Iterable, Sized
from statistics import median

from piper import PiperVoice

import tenuto
from finetune import JOHN, RATE, SENTENCES
from tenuto.checkpoints.reader import read_model
from tenuto.inference.voice import Voice


def measure(name: str, speak: Callable[[str], Iterable[Sized]]) -> float:
    """Each sentence is spoken alone, after a pass over all of them."""
    list(speak(" ".join(SENTENCES)))
    waits, samples, began = [], 0, time.perf_counter()
    for sentence in SENTENCES:
        start, chunks = time.perf_counter(), iter(speak(sentence))
        samples += len(next(chunks))
        waits.append(time.perf_counter() - start)
        samples += sum(map(len, chunks))
    speed = samples / RATE / (time.perf_counter() - began)
    print(f"{name}: {speed:.1f} times real time, first audio after {1000 * median(waits):.0f} ms")
    return speed


if __name__ == "__main__":
    graph, settings = read_model(JOHN).files
    ours, theirs = tenuto.load(JOHN, "cpu"), PiperVoice.load(graph, settings)
    assert isinstance(ours, Voice)
    own = measure("tenuto", ours.stream)
    peer = measure("onnxruntime", lambda text: (chunk.audio_float_array for chunk in theirs.synthesize(text)))
    print(f"ratio: {own / peer:.2f}")
