"""What an evaluation finds: each model's scores by clip, and their means with confidence intervals."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tenuto.data.audio import Wave
from tenuto.data.corpus import Clip, Corpus
from tenuto.evaluation.metrics import MetricError
from tenuto.runtime.messages import TenutoError, warn

RESAMPLES = 2000


class Sound(NamedTuple):
    """The start of a clip, for the report."""

    clip: int
    kind: str
    wave: Wave


@dataclass
class Scores:
    """Of one metric. Error rates weigh each clip by its words or characters, and the others weigh all alike."""

    values: dict[str, float] = field(default_factory=dict)
    weights: list[float] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)

    def summary(self) -> dict[str, Any]:
        """The interval holds 95% of the means of clips drawn with replacement. One clip has none."""
        values, weights, random = np.array([*self.values.values()]), np.array(self.weights), np.random.default_rng(0)
        mean, interval = float(np.average(values, weights=weights)) if len(values) else None, None
        if len(values) > 1:
            draws = (random.integers(len(values), size=len(values)) for _ in range(RESAMPLES))
            means = [np.average(values[drawn], weights=weights[drawn]) for drawn in draws]
            interval = np.percentile(means, [2.5, 97.5]).tolist()
        return {"mean": mean, "interval": interval, "clips": self.values, "failed": self.failed}


@dataclass
class Row:
    name: str
    rate: int = 0
    parameters: int | None = None
    peak_mib: float | None = None
    speed: float | None = None  # seconds of sound a second
    scores: dict[str, Scores] = field(default_factory=dict)
    sounds: list[Sound] = field(default_factory=list)

    def add(self, metric: str, clip: Clip, value: float, weight: float = 1) -> None:
        if not np.isfinite(value):
            return self.fail([metric], clip, "the result is not finite")
        scores = self.scores.setdefault(metric, Scores())
        scores.values[clip.label] = value
        scores.weights.append(weight)

    def fail(self, metrics: Iterable[str], clip: Clip, reason: str) -> None:
        reason = reason.removeprefix(f"{clip.path}: ").rstrip(".")
        warn(f"{self.name} has no {', '.join(metrics) or 'sound'} for {clip.label}: {reason}.")
        for metric in metrics:
            self.scores.setdefault(metric, Scores()).failed[clip.label] = reason

    @contextmanager
    def trying(self, clip: Clip, metrics: Iterable[str]) -> Iterator[None]:
        try:
            yield
        except (MetricError, TenutoError) as error:
            self.fail(metrics, clip, str(error))


class Results(NamedTuple):
    rows: list[Row]
    clips: Corpus
    rate: int
    device: str
    whisper: str | None

    def to_dict(self) -> dict[str, Any]:
        models = [
            {
                "name": row.name,
                "sample_rate": row.rate or None,
                "parameters": row.parameters,
                "speed": row.speed,
                "peak_mib": row.peak_mib,
                "metrics": {name: scores.summary() for name, scores in row.scores.items()},
            }
            for row in self.rows
            if row.scores
        ]
        facts = {"clips": len(self.clips), "seconds": self.clips.seconds, "sample_rate": self.rate}
        return {**facts, "device": self.device, "whisper": self.whisper, "models": models}
