"""Peak resident memory with long audio beside short: in validation, and in `tenuto vocode` (Linux)."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from corpora import speech
from measure import data_parser, peak_mib, verdict
from tenuto.data.audio import probe, write_pieces

RATE = 22050


def main() -> bool:
    parser = data_parser(__doc__)
    parser.add_argument("--recipe", default="vocoder_small")
    args = parser.parse_args()
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        clips = {seconds: folder / f"{seconds}.wav" for seconds in (5, 60, 600, 3600)}
        for seconds, path in clips.items():
            write_pieces(path, speech(args.data, seconds, RATE), RATE)

        options = ["--batch-size", 4, "--steps", 12, "train.validate_every=6", "train.reconstruction_steps=0"]
        short, long = (
            peak_mib("train", args.recipe, "--data", args.data, "--validation", clips[seconds], "--out", run, *options)
            for seconds, run in ((5, folder / "short"), (600, folder / "long"))
        )
        print(f"training with a validation clip of 5 s: {short:,.0f} MiB; of 10 minutes: {long:,.0f} MiB")
        validation_met = verdict("rise, %", 100 * (long / short - 1), 5)

        minute, hour = (peak_mib("vocode", folder / "short", clips[s], "-o", folder / "out.wav") for s in (60, 3600))
        print(f"vocoding a minute: {minute:,.0f} MiB; an hour: {hour:,.0f} MiB")
        if probe(folder / "out.wav") != probe(clips[3600]):
            sys.exit("the hour came out with another length")
    return verdict("ratio", hour / minute, 1.1) and validation_met


if __name__ == "__main__":
    sys.exit(not main())
