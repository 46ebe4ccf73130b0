"""Every vocoder recipe takes adversarial steps on real speech at full size, and a narrowed copy of each learns."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from measure import data_parser, metrics, peak_mib, verdict
from tenuto.config.recipes import load_recipe
from tenuto.data.audio import read_whole, write_pieces
from tenuto.data.corpus import recordings, scan

CHANNELS = {  # of the narrowed copy
    "hifigan_v1": 64,
    "hifigan_v2": 32,
    "hifigan_v3": 64,
    "hifigan_16k": 64,
    "bigvgan_base": 64,
    "bigvgan_large": 128,
    "bigvgan_v2": 128,
    "vocos": 64,
    "apnet": 32,
}


def full_size(recipe: str, data: Path, validation: Path) -> bool:
    """The published networks and segment, with one clip a batch."""
    with TemporaryDirectory() as run:
        options = ["--validation", validation, "--out", run, "--batch-size", 1, "--steps", 2, "train.log_every=1"]
        peak_mib("train", recipe, "--data", data, *options)
        lines = metrics(Path(run), "loss/adversarial")
    print(f"{recipe} at full size: {len(lines)} adversarial steps, the last in {lines[-1]['time/step']:.1f} s")
    return len(lines) == 2 and not any(line["skipped"] for line in lines)


def narrowed(recipe: str, data: Path, steps: int) -> bool:
    config = load_recipe(recipe)
    options = [f"discriminators.{name}.width=0.06" for name in config.discriminators.enabled]
    options += [f"model.channels={CHANNELS[recipe]}", f"data.segment={4096 // config.audio.hop * config.audio.hop}"]
    with TemporaryDirectory() as run:
        peak_mib("train", recipe, "--data", data, "--out", run, "--batch-size", 2, "--steps", steps, *options)
        first, *_, last = (line["val/mel"] for line in metrics(Path(run), "val/mel"))
    print(f"{recipe} narrowed: val/mel from {first:.2f} to {last:.2f} in {steps} steps")
    return verdict("  share left", last / first, 0.9)


def main() -> bool:
    parser = data_parser(__doc__)
    parser.add_argument("recipes", nargs="*", default=list(CHANNELS))
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    with TemporaryDirectory() as scratch:
        short = Path(scratch, "short.wav")
        write_pieces(short, [read_whole(scan([recordings(args.data)])[0].path, 22050)[:11025]], 22050)
        met = [full_size(name, args.data, short) & narrowed(name, args.data, args.steps) for name in args.recipes]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
