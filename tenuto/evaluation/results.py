"""The results of an evaluation: each model's scores by clip, and their means with confidence intervals."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tenuto.data.audio import Wave
from tenuto.data.corpus import Clip, Corpus
from tenuto.evaluation.metrics import MetricError
from tenuto.runtime.messages import TenutoError, warn

RESAMPLES = 2000  # of the bootstrap


class Excerpt(NamedTuple):
    """The start of a clip, for the report."""

    clip: int
    kind: str  # "copy synthesis" or "text-to-speech"
    wave: Wave


@dataclass
class Scores:
    """One metric, by clip. Error rates weight a clip by its words or characters. The others weight clips equally."""

    values: dict[str, float] = field(default_factory=dict)
    weights: list[float] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)

    def summary(self) -> dict[str, Any]:
        """The mean and its 95% bootstrap interval over clips. A single clip gives no interval."""
        values, weights, random = np.array([*self.values.values()]), np.array(self.weights), np.random.default_rng(0)
        mean, interval = float(np.average(values, weights=weights)) if len(values) else None, None
        if len(values) > 1:
            draws = (random.integers(len(values), size=len(values)) for _ in range(RESAMPLES))
            means = [np.average(values[drawn], weights=weights[drawn]) for drawn in draws]
            interval = np.percentile(means, [2.5, 97.5]).tolist()
        return {"mean": mean, "interval": interval, "clips": self.values, "failed": self.failed}


@dataclass
class Row:
    """The results of one model, of the Griffin-Lim baseline or of the recordings themselves."""

    name: str
    sample_rate: int = 0
    parameters: int | None = None
    peak_mib: float | None = None
    speed: float | None = None  # seconds of audio generated per second
    scores: dict[str, Scores] = field(default_factory=dict)
    excerpts: list[Excerpt] = field(default_factory=list)

    def add(self, metric: str, clip: Clip, value: float, weight: float = 1) -> None:
        if not np.isfinite(value):
            return self.fail([metric], clip, "the result is not finite")
        scores = self.scores.setdefault(metric, Scores())
        scores.values[clip.label] = value
        scores.weights.append(weight)

    def fail(self, metrics: Iterable[str], clip: Clip, reason: str) -> None:
        reason = reason.removeprefix(f"{clip.path}: ").rstrip(".")
        warn(f"{self.name} has no {', '.join(metrics) or 'audio'} for {clip.label}: {reason}.")
        for metric in metrics:
            self.scores.setdefault(metric, Scores()).failed[clip.label] = reason

    @contextmanager
    def trying(self, clip: Clip, metrics: Iterable[str]) -> Iterator[None]:
        """Record an error in the block as a failure of these metrics on this clip, and go on."""
        try:
            yield
        except (MetricError, TenutoError) as error:
            self.fail(metrics, clip, str(error))


class Results(NamedTuple):
    rows: list[Row]
    clips: Corpus
    sample_rate: int
    device: str
    whisper: str | None

    def to_dict(self) -> dict[str, Any]:
        models = [
            {
                "name": row.name,
                "sample_rate": row.sample_rate or None,
                "parameters": row.parameters,
                "speed": row.speed,
                "peak_mib": row.peak_mib,
                "metrics": {name: scores.summary() for name, scores in row.scores.items()},
            }
            for row in self.rows
            if row.scores
        ]
        facts = {"clips": len(self.clips), "seconds": self.clips.seconds, "sample_rate": self.sample_rate}
        return {**facts, "device": self.device, "whisper": self.whisper, "models": models}
