"""Peak resident memory over 50 epochs, each with adversarial steps, a validation and a save (Linux)."""

import re
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from measure import data_parser, metrics, start, verdict
from tenuto.data.corpus import load_split

EPOCHS = 50


def take_peak(pid: int) -> float:
    """The kernel's high-water mark in MiB since the last call, which no brief spike can slip past."""
    status = Path(f"/proc/{pid}/status").read_text(encoding="utf-8")
    Path(f"/proc/{pid}/clear_refs").write_text("5", encoding="utf-8")
    found = re.search(r"VmHWM:\s*(\d+)", status)
    return int(found[1]) / 1024 if found else 0


def main() -> bool:
    parser = data_parser(__doc__)
    parser.add_argument("--recipe", default="vocoder_small")
    parser.add_argument("--batch-size", type=int, default=4)
    args = parser.parse_args()
    peaks = [0.0] * (EPOCHS + 2)  # by epoch; before the first and after the last there is no training
    with TemporaryDirectory() as scratch:
        run = Path(scratch)
        training = load_split([args.data], None, DataConfig.held_out, [], run).training
        steps = Sampler(training, args.batch_size, seed=0).steps_per_epoch
        options = [f"train.{key}={steps}" for key in ("log_every", "validate_every", "save_every")]
        options += [f"train.steps={EPOCHS * steps}", f"train.batch_size={args.batch_size}"]
        process = start(
            "train", args.recipe, "--data", args.data, "--out", run, *options, "train.reconstruction_steps=0"
        )
        while process.poll() is None:
            epoch = len(metrics(run, "val/mel"))
            peaks[epoch] = max(peaks[epoch], take_peak(process.pid))
            time.sleep(0.1)
    if process.returncode:
        sys.exit("training failed")
    early, late = max(peaks[3:13]), max(peaks[EPOCHS - 9 :])
    print("peak MiB by epoch:", *(f"{peak:.0f}" for peak in peaks[1:-1]))
    print(f"epochs 3 to 12: {early:,.0f} MiB; the last ten: {late:,.0f} MiB")
    return verdict("change, %", 100 * abs(late / early - 1), 3)


if __name__ == "__main__":
    sys.exit(not main())
