"""Longer clips and new sentences, put together from a corpus with transcripts."""

import random
import re
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

import numpy as np

from tenuto.data.audio import Wave, read_pieces, read_whole, write_pieces
from tenuto.data.corpus import recordings, scan
from tenuto.data.transcripts import Source, find_utterances

RATE = 16000


def speech(data: Path, seconds: int, rate: int) -> Iterator[Wave]:
    """The corpus end to end, over and over."""
    wanted = seconds * rate
    for clip in cycle(scan([recordings(data)])):
        for piece in read_pieces(clip.path, rate):
            yield piece[:wanted]
            wanted -= len(piece)
            if wanted <= 0:
                return


def write_clips(data: Path, folder: Path, lengths: list[float]) -> None:
    """Clips of those seconds: stretches of the corpus end to end, each with its share of the text."""
    entries = list(find_utterances(Source(data), phonemes=False))
    audio = np.concatenate([read_whole(entry.path, RATE) for entry in entries])
    text, draw = " ".join(entry.text for entry in entries), random.Random(0)
    for index, seconds in enumerate(lengths):
        share = seconds * RATE / len(audio)
        start = draw.uniform(0, 1 - share)
        write_pieces(folder / f"{index}.wav", [audio[int(start * len(audio)) :][: int(seconds * RATE)]], RATE)
        said = text[int(start * len(text)) :][: int(share * len(text))]
        (folder / f"{index}.txt").write_text(said, encoding="utf-8")


def sentences(data: Path, count: int, shortest: int = 1, longest: int = 30) -> list[str]:
    """Sentences of that many random words from the transcripts."""
    transcripts = " ".join(entry.text for entry in find_utterances(Source(data), phonemes=False))
    words, draw = re.findall("[a-z]+", transcripts.lower()), random.Random(0)
    return [" ".join(draw.choices(words, k=draw.randint(shortest, longest))) + "." for _ in range(count)]
