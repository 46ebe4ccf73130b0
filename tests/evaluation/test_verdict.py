"""Which system is better, and how sure that is."""

import numpy as np
import pytest
from scipy import stats

from tenuto.evaluation.metrics import Score
from tenuto.evaluation.results import Row
from tenuto.evaluation.verdict import differences, winner

CLIPS = np.arange(9.0)  # they differ from each other far more than the systems do


def compared(metric, *runs):
    rows = [Row("", system=system, outcomes={metric: dict(enumerate(map(Score, each)))}) for system, each in runs]
    return differences(rows, metric)


def best(metric, *runs):
    return winner(compared(metric, *runs), metric)


def test_a_winner_is_clear_only_if_it_leads_clip_by_clip():
    assert best("mos", ("", CLIPS + 1), ("a", CLIPS), ("b", CLIPS + 0.1)) == ("b", True)  # "" is Griffin-Lim's
    assert best("mel_l1", ("a", CLIPS), ("b", CLIPS + 0.1)) == ("a", True)
    assert best("mos", ("a", CLIPS), ("b", CLIPS + np.resize([1, -0.9], 9))) == ("b", False)
    assert not compared("mos", ("a", CLIPS[:7]), ("b", CLIPS[:7] + 1))
    assert not compared("median_pitch", ("a", CLIPS), ("b", CLIPS + 1))


def test_a_system_that_lacks_the_hardest_clip_gains_nothing():
    [difference] = compared("mel_l1", ("a", CLIPS), ("b", CLIPS[:8] + 0.1))
    assert (difference.mean, difference.clips) == (pytest.approx(0.1), 8)


def test_the_interval_covers_the_seeds():
    a, b = (0.0, 0.1), (0.15, 0.3)  # each run of b is ahead of each run of a on every clip
    [difference] = compared("mos", *(("a", CLIPS + each) for each in a), *(("b", CLIPS + each) for each in b))
    assert difference.interval == pytest.approx(tuple(stats.ttest_ind(b, a).confidence_interval()))
    assert not difference.is_clear
    assert best("mos", *(("a", CLIPS + each) for each in a), *(("b", CLIPS + 1 + each) for each in b)) == ("b", True)
