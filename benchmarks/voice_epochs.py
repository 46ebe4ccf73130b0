"""Peak resident memory of `vits_small` over 20 epochs of clips from 1 to 25 s, with 2 and 50 test sentences (Linux)."""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from corpora import sentences, write_clips
from epochs import is_level, peaks_by_epoch
from measure import data_parser, verdict


def main() -> bool:
    data = data_parser(__doc__).parse_args().data
    with TemporaryDirectory() as scratch:
        write_clips(data, Path(scratch), list(np.geomspace(1, 25, 40)))
        few, many = (
            peaks_by_epoch("vits_small", Path(scratch), 20, f"text.test_sentences={json.dumps(sentences(data, count))}")
            for count in (2, 50)
        )
    print(f"with 2 test sentences: {max(few):,.0f} MiB; with 50: {max(many):,.0f} MiB")
    return is_level(few, 5) & is_level(many, 5) & verdict("rise with 50, %", 100 * (max(many) / max(few) - 1), 5)


if __name__ == "__main__":
    sys.exit(not main())
