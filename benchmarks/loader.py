"""Crops of 8,192 samples that one worker delivers in a second, from files that are in the system's cache."""

import sys
import time
from contextlib import closing
from itertools import islice

from measure import data_parser, verdict
from tenuto.data.corpus import recordings, scan
from tenuto.data.crops import CropLoader

ROWS, BATCHES = 32, 200


def crops_a_second(loader: CropLoader) -> float:
    with closing(loader.batches(0, 0, workers=1)) as batches:
        next(batches)
        start = time.perf_counter()
        return sum(len(batch.paths) for batch in islice(batches, BATCHES)) / (time.perf_counter() - start)


if __name__ == "__main__":
    corpus = scan([recordings(data_parser(__doc__).parse_args().data)])
    print(f"resampled to 24 kHz: {crops_a_second(CropLoader(corpus, ROWS, 0, 24000, 8192)):,.0f}")
    speed = crops_a_second(CropLoader(corpus, ROWS, 0, corpus.sample_rates[0], 8192))
    sys.exit(not verdict(f"{corpus[0].path.suffix} files at their own rate", speed, at_least=2000))
