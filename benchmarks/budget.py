"""Real runs under --memory: the planner's prediction beside the kernel's record of the peak (Linux).

Each run validates, rehearses, steps and saves. On a card, the measure is the most that it logs as reserved.
"""

import re
import sys
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from measure import data_parser, metrics, peak_mib, verdict
from tenuto.runtime.units import MIB, size

RESERVED = "memory/device_reserved_mib"
RUNS = (  # recipe, budget and options
    ("hifigan_v1", "3.5GiB", "--batch-size=32", "--steps=1"),
    ("vocos", "2.2GiB", "--batch-size=4", "--steps=2"),
    ("vits_medium", "2.5GiB", "--batch-size=4", "--steps=2"),
    ("vits_small", "1.5GiB", "--steps=12"),
    ("vocoder_small", "8GiB", "--steps=12"),
)


def main() -> bool:
    parser = data_parser(__doc__)
    parser.add_argument("--recipes", nargs="*", default=[run[0] for run in RUNS])
    parser.add_argument("--device", default="cpu")
    args, met = parser.parse_args(), []
    for recipe, budget, *options in (run for run in RUNS if run[0] in args.recipes):
        with TemporaryDirectory() as run, TemporaryFile("w+", encoding="utf-8") as log:
            options += ["--memory", budget, "train.reconstruction_steps=0"]
            peak = peak_mib("train", recipe, "--data", args.data, "--out", run, *options, log=log, device=args.device)
            if args.device != "cpu":
                peak = max(line[RESERVED] for line in metrics(Path(run), RESERVED))
            log.seek(0)
            ((gib, plan),) = re.findall(r"memory +([\d.]+) GiB of .*?: (.*)", log.read())
        print(f"{recipe} in {budget}, {plan}: predicted {1024 * float(gib):,.0f} MiB, measured {peak:,.0f}")
        met.append(verdict("  error, %", 100 * abs(1024 * float(gib) / peak - 1), 10))
        met.append(verdict("  share of the budget", peak * MIB / (size(budget) or 1), 1))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
