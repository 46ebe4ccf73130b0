"""Resident memory of one loaded voice over 300 sentences, and on 400 words without punctuation (Linux)."""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import tenuto
from corpora import sentences
from measure import Watermark, data_parser, peak_mib, verdict

SPEED = 0.7  # gives a barely trained voice about the pace of speech


def growth(run: Path, texts: list[str]) -> bool:
    from tenuto.inference.voice import Voice  # only now: a child's recorded peak starts from its parent's size

    voice, peaks, samples = tenuto.load(run, "cpu"), [], 0
    assert isinstance(voice, Voice)
    watermark = Watermark(os.getpid())
    for text in texts:
        samples += len(voice.say(text, speed=SPEED))
        peaks.append(watermark.take())
    print(f"{len(texts)} sentences, {samples / voice.sample_rate / 60:.0f} minutes of sound")
    print(f"the first 30: {max(peaks[:30]):,.0f} MiB; the rest: {max(peaks[30:]):,.0f} MiB")
    return verdict("growth, %", 100 * (max(peaks[30:]) / max(peaks[:30]) - 1), 5)


def main() -> bool:
    parser = data_parser(__doc__)
    parser.add_argument("--recipe", default="vits_medium")
    args = parser.parse_args()
    with TemporaryDirectory() as scratch:
        run, output = Path(scratch, "run"), Path(scratch, "out.wav")
        peak_mib("train", args.recipe, "--data", args.data, "--out", run, "--steps", 1, "--batch-size", 2)
        texts = " ".join(sentences(args.data, 20, 8, 22)), sentences(args.data, 1, 400, 400)[0].rstrip(".")
        ordinary, endless = (peak_mib("say", run, text, "-o", output, "--speed", SPEED) for text in texts)
        print(f"20 sentences: {ordinary:,.0f} MiB; 400 words without punctuation: {endless:,.0f} MiB")
        return verdict("ratio", endless / ordinary, 1.2) & growth(run, sentences(args.data, 300))


if __name__ == "__main__":
    sys.exit(not main())
