"""Longer clips and new sentences, put together from a corpus with transcripts."""

import random
import re
from pathlib import Path

import numpy as np

from tenuto.data.audio import read_whole, write_pieces
from tenuto.data.transcripts import Source, find_utterances

RATE = 16000


def write_mixed_lengths(data: Path, folder: Path, clips: int) -> None:
    """Clips of 1 to 25 s: stretches of the corpus end to end, each with its share of the text."""
    entries = list(find_utterances(Source(data), phonemes=False))
    audio = np.concatenate([read_whole(entry.path, RATE) for entry in entries])
    text, draw = " ".join(entry.text for entry in entries), random.Random(0)
    for index, seconds in enumerate(np.geomspace(1, 25, clips)):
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
