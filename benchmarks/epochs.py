"""Peak resident memory epoch by epoch, each with adversarial steps, a validation and a save (Linux)."""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from measure import Watermark, data_parser, metrics, start, verdict
from tenuto.config.recipes import load_recipe
from tenuto.training.dataset import load_data


def peaks_by_epoch(recipe: str, data: Path, epochs: int, *overrides: str) -> list[float]:
    """In MiB."""
    overrides = ("train.batch_size=4", "train.reconstruction_steps=0", *overrides)
    peaks = [0.0] * (epochs + 2)  # before the first and after the last there is no training
    with TemporaryDirectory() as scratch:
        run = Path(scratch)
        steps = load_data(load_recipe(recipe, overrides), [data], None, run).loader.steps_per_epoch
        options = [f"train.{key}={steps}" for key in ("log_every", "validate_every", "save_every")]
        process = start("train", recipe, "--data", data, "--out", run, "--steps", epochs * steps, *options, *overrides)
        watermark = Watermark(process.pid)
        while process.poll() is None:
            epoch = len(metrics(run, "val/mel"))
            peaks[epoch] = max(peaks[epoch], watermark.take())
            time.sleep(0.1)
    if process.returncode:
        sys.exit("training failed")
    print("peak MiB by epoch:", *(f"{peak:.0f}" for peak in peaks[1:-1]))
    return peaks[1:-1]


def is_level(peaks: list[float], span: int) -> bool:
    early, late = max(peaks[2 : 2 + span]), max(peaks[-span:])
    print(f"epochs 3 to {2 + span}: {early:,.0f} MiB; the last {span}: {late:,.0f} MiB")
    return verdict("change, %", 100 * abs(late / early - 1), 3)


def main() -> bool:
    parser = data_parser(__doc__)
    parser.add_argument("--recipe", default="vocoder_small")
    args = parser.parse_args()
    return is_level(peaks_by_epoch(args.recipe, args.data, 50), 10)


if __name__ == "__main__":
    sys.exit(not main())
