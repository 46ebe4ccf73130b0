"""Every metric of `tenuto eval` on real speech under more and more white noise."""

import sys
from contextlib import suppress
from itertools import islice

import numpy as np

from measure import data_parser
from tenuto.data.audio import read_whole
from tenuto.data.corpus import recordings, scan
from tenuto.evaluation.metrics import MetricError, Pair, available_metrics

RATE, CLIPS = 22050, 4
DECIBELS = (np.inf, 40, 30, 20, 10, 0)  # of signal over noise


def main() -> bool:
    clips = islice(scan([recordings(data_parser(__doc__).parse_args().data)]), CLIPS)
    metrics, random = available_metrics(), np.random.default_rng(0)
    scores = np.full((len(metrics), len(DECIBELS), CLIPS), np.nan)
    for place, clip in enumerate(clips):
        wave = read_whole(clip.path, RATE)
        noise = random.standard_normal(len(wave), np.float32) * wave.std()
        for column, decibels in enumerate(DECIBELS):
            pair = Pair(np.stack([wave, wave + noise * 10 ** (-decibels / 20)]), RATE)
            for row, metric in enumerate(metrics.values()):
                with suppress(MetricError):  # its mean is then printed as nan
                    scores[row, column, place] = metric(pair)
    print("| Signal over noise, dB |", *(f"{decibels} |" for decibels in DECIBELS))
    steady = []
    for name, means in zip(metrics, scores.mean(-1), strict=True):
        steady.append(bool((np.diff(np.abs(means - means[0])) > 0).all()))
        print(f"| {name} |", *(f"{mean:.3f} |" for mean in means), "" if steady[-1] else "NOT steadily worse")
    return all(steady)


if __name__ == "__main__":
    sys.exit(not main())
