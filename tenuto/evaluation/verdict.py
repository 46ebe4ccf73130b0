"""Whether one of the user's systems is better than another. Griffin-Lim and the recordings take no part."""

import math
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import stats

from tenuto.evaluation.metrics import Score
from tenuto.evaluation.results import METRICS, Row, interval, mean

MIN_CLIPS = 8  # on fewer, a system may lead on every clip by chance, so there is no verdict
Runs = list[list[Score]]  # a system's scores, by run and then by clip


class Difference(NamedTuple):
    """The mean of `system`, less that of `other`."""

    system: str
    other: str
    mean: float
    interval: tuple[float, float]
    clips: int

    @property
    def is_clear(self) -> bool:
        return self.interval[0] > 0 or self.interval[1] < 0


class Winner(NamedTuple):
    system: str
    is_clear: bool


def differences(rows: list[Row], metric: str) -> list[Difference]:
    """For each pair of systems, over the clips that all of them have a score for."""
    scored = [(row.system, scores) for row in rows if row.system and (scores := row.scores(metric))]
    clips = [clip for clip in scored[0][1] if all(clip in scores for _, scores in scored)] if scored else []
    if len(clips) < MIN_CLIPS or not METRICS[metric].better:
        return []
    systems: dict[str, Runs] = {}
    for system, scores in scored:
        systems.setdefault(system, []).append([scores[clip] for clip in clips])
    return [
        Difference(system, other, *_difference(systems[system], systems[other]), len(clips))
        for other, system in combinations(systems, 2)
    ]


def _difference(runs: Runs, other_runs: Runs) -> tuple[float, tuple[float, float]]:
    """The 95% interval covers the clips by a paired bootstrap, and any seeds by Student's t. The two add in squares."""
    by_clip = np.mean(runs, 0)[:, 0] - np.mean(other_runs, 0)[:, 0]
    paired = [Score(value, score.weight) for value, score in zip(by_clip, runs[0], strict=True)]
    middle, by_seeds = mean(paired), 0.0
    if freedom := len(runs) + len(other_runs) - 2:
        variance = sum(len(each) * np.var(list(map(mean, each))) for each in (runs, other_runs)) / freedom
        by_seeds = stats.t.ppf(0.975, freedom) * math.sqrt(variance * (1 / len(runs) + 1 / len(other_runs)))
    below, above = (math.hypot(end - middle, by_seeds) for end in interval(paired) or ())
    return middle, (middle - below, middle + above)


def winner(found: list[Difference], metric: str) -> Winner:
    """The system with the best mean. Its lead is clear if no interval of a difference from it includes zero."""
    sign, first = 1 if METRICS[metric].better == "higher" else -1, found[0].other
    leads = {first: 0.0} | {each.system: sign * each.mean for each in found if each.other == first}
    best = max(leads, key=leads.__getitem__)
    return Winner(best, all(each.is_clear for each in found if best in (each.system, each.other)))
