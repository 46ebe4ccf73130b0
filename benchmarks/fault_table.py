"""Inflict the faults of tests/faults.py many times over, and count how often the run met each as it should (Linux)."""

import random
import sys
import traceback
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from tenuto.data.synthetic import write_corpus

KILLS, OTHERS = 50, 3


def main() -> bool:
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    draw, failures = random.Random(), 0
    with TemporaryDirectory() as scratch:
        write_corpus(corpus := Path(scratch, "clips"), clips=11, seconds=0.5, sample_rate=8000)
        for fault in import_module("faults").FAULTS:
            tries = passed = KILLS if fault.__name__ == "killed" else OTHERS
            for number in range(tries):
                try:
                    fault(corpus, Path(scratch, f"{fault.__name__}{number}"), draw)
                except AssertionError:
                    traceback.print_exc()
                    passed -= 1
            failures += tries - passed
            print(f"| {fault.__name__.replace('_', ' ')} | {passed} of {tries} | {fault.__doc__} |", flush=True)
    return not failures


if __name__ == "__main__":
    sys.exit(not main())
