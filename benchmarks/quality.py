"""How far `vocoder_small` gets in ten minutes on a CPU, adversarial steps included."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from measure import data_parser, metrics, peak_mib, verdict


def main() -> bool:
    parser = data_parser(__doc__)
    parser.add_argument("--out", type=Path, help="keep the run in this new folder")
    args = parser.parse_args()
    with TemporaryDirectory() as scratch:
        run = args.out or Path(scratch)
        peak = peak_mib("train", "vocoder_small", "--data", args.data, "--out", run, "--time", "10m")
        errors, adversarial = metrics(run, "val/mel"), metrics(run, "loss/adversarial")
    for line in errors:
        print(f"step {line['step']:>5}  val/mel {line['val/mel']:.3f}")
    print(f"peak resident memory {peak:,.0f} MiB")
    print(f"first adversarial losses logged at step {adversarial[0]['step']}" if adversarial else "no adversarial step")
    return verdict("held-out log-mel L1", errors[-1]["val/mel"], 0.25) and bool(adversarial)


if __name__ == "__main__":
    sys.exit(not main())
