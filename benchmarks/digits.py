"""Train `vits_small` on spoken digits, have it say the ten words in every voice, and hand them to a judge."""

import sys
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import soundfile

import tenuto
from measure import data_parser, judged, metrics, peak_mib, verdict
from tenuto.inference.voice import Voice

WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
SEEDS = 3


def score(run: Path, data: Path, judge: Path) -> bool:
    voice = tenuto.load(run, "cpu")
    assert isinstance(voice, Voice)
    with TemporaryDirectory() as said, TemporaryDirectory() as converted:
        for (digit, word), speaker, seed in product(enumerate(WORDS), voice.speakers, range(SEEDS)):
            wave = voice.say(word, speaker=speaker, seed=seed)
            soundfile.write(f"{said}/{digit}_{speaker}_{seed}.wav", wave, voice.sample_rate, "FLOAT")
        for digit, source, target in product(range(10), voice.speakers, voice.speakers):
            if source != target:
                wave = voice.convert(soundfile.read(data / f"wavs/{digit}_{source}_0.wav")[0], source, target)
                soundfile.write(f"{converted}/{digit}_{target}_{source}.wav", wave, voice.sample_rate, "FLOAT")
        print("converted to each other speaker:", judged(judge, Path(converted), data / "wavs"))
        scores = judged(judge, Path(said), data / "wavs")
    print("spoken:", scores)
    limits = {"digit": 0.05, "speaker": 0.1}
    met = [verdict(f"share with the wrong {kind}", round(1 - scores[kind], 3), limits[kind]) for kind in limits]
    return all(met)


def main() -> bool:
    parser = data_parser(__doc__)
    parser.add_argument("judge", type=Path, help="a script that scores a folder of DIGIT_SPEAKER*.wav, as JSON")
    parser.add_argument("overrides", nargs="*", help="such as model.durations=stochastic")
    parser.add_argument("--time", default="20m")
    parser.add_argument("--steps", type=int, help="in place of --time")
    parser.add_argument("--out", type=Path, help="keep the run in this new folder")
    args = parser.parse_args()
    with TemporaryDirectory() as scratch:
        run = args.out or Path(scratch)
        options = [
            f"--steps={args.steps}" if args.steps else f"--time={args.time}",
            "audio.sample_rate=8000",
            *args.overrides,
        ]
        peak = peak_mib("train", "vits_small", "--data", args.data, "--out", run, *options)
        last = metrics(run, "val/mel")[-1]
        print(f"{last['step']:,} steps, val/mel {last['val/mel']:.3f}, peak resident memory {peak:,.0f} MiB")
        return score(run, args.data, args.judge)


if __name__ == "__main__":
    sys.exit(not main())
