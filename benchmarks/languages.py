"""Train `vits_small` on the numerals 0 to 9 as espeak-ng says them in English and German, in two voices.

The text and the speakers are the same in both, so only the chosen language can tell "seven" from "sieben".
"""

import argparse
import subprocess
import sys
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import soundfile

import tenuto
from measure import judged, metrics, peak_mib, verdict
from tenuto.inference.voice import Voice

LANGUAGES, SPEAKERS, SPEEDS = ("en", "de"), ("m3", "f2"), range(130, 180, 8)


def write_corpus(folder: Path) -> None:
    """A list for each language. In the files' names the language stands where the judge expects a speaker."""
    for language in LANGUAGES:
        lines = ["audio|speaker|text"]
        for digit, speaker, speed in product(range(10), SPEAKERS, SPEEDS):
            name = f"{digit}_{language}_{speed}_{speaker}.wav"
            options = ["-v", f"{language}+{speaker}", "-s", str(speed), "-z", "-w", str(folder / name)]
            subprocess.run(["espeak-ng", *options, str(digit)], check=True)
            lines.append(f"{name}|{speaker}|{digit}")
        (folder / f"{language}.csv").write_text("\n".join(lines), encoding="utf-8")


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("judge", type=Path, help="a script that scores a folder of DIGIT_SPEAKER*.wav, as JSON")
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()
    with TemporaryDirectory() as real, TemporaryDirectory() as run, TemporaryDirectory() as said:
        write_corpus(Path(real))
        sources = [f"--data={real}/{language}.csv,language={language}" for language in LANGUAGES]
        peak_mib("train", "vits_small", *sources, "--out", run, "--steps", args.steps, "audio.sample_rate=8000")
        first, *_, last = metrics(Path(run), "val/mel")
        print(f"{last['step']:,} steps, val/mel from {first['val/mel']:.3f} to {last['val/mel']:.3f}")
        voice = tenuto.load(run, "cpu")
        assert isinstance(voice, Voice)
        for digit, language, speaker, seed in product(range(10), LANGUAGES, SPEAKERS, range(3)):
            wave = voice.say(str(digit), speaker=speaker, language=language, seed=seed)
            soundfile.write(f"{said}/{digit}_{language}_{speaker}_{seed}.wav", wave, voice.sample_rate, "FLOAT")
        scores = judged(args.judge, Path(said), Path(real))
    print(f"of {scores['files']} files, heard as the right digit: {scores['digit']}; language: {scores['speaker']}")
    return verdict("share with the wrong digit or language", 1 - min(scores["digit"], scores["speaker"]), 0.1)


if __name__ == "__main__":
    sys.exit(not main())
