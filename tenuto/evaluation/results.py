"""The results of an evaluation: each model's scores by clip, and their means with confidence intervals."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor

from tenuto.data.audio import Wave
from tenuto.data.clips.corpus import Clip, Corpus
from tenuto.evaluation.metrics import Outcomes, Score
from tenuto.runtime.messages import warn

RESAMPLES = 2000  # of the bootstrap
GRIFFIN_LIM = "Griffin-Lim"
RECORDINGS = "recordings"


class Metric(NamedTuple):
    title: str
    better: Literal["higher", "lower"] | None
    decimals: int


METRICS = {  # by JSON key, in the order of the table
    "mos": Metric("predicted MOS", "higher", 2),
    "speaker_similarity": Metric("speaker similarity", "higher", 3),
    "median_pitch": Metric("median pitch in Hz", None, 0),
    "pesq": Metric("PESQ", "higher", 2),
    "stoi": Metric("STOI", "higher", 3),
    "mel_l1": Metric("mel L1", "lower", 3),
    "stft_error": Metric("STFT error", "lower", 3),
    "mcd": Metric("MCD in dB", "lower", 2),
    "pitch_error": Metric("pitch error in cents", "lower", 0),
    "voicing_f1": Metric("voicing F1", "higher", 3),
    "tts_mos": Metric("predicted MOS from text", "higher", 2),
    "tts_speaker_similarity": Metric("speaker similarity from text", "higher", 3),
    "tts_median_pitch": Metric("median pitch in Hz from text", None, 0),
    "wer": Metric("word error rate", "lower", 3),
    "cer": Metric("character error rate", "lower", 3),
}


def mean(scores: list[Score]) -> float:
    values, weights = np.transpose(scores)
    return float(np.average(values, weights=weights))


def interval(scores: list[Score]) -> list[float] | None:
    """The 95% bootstrap interval of the mean over clips. A single clip gives none."""
    if len(scores) < 2:
        return None
    values, weights = np.transpose(scores)
    random = np.random.default_rng(0)
    means = []
    for _ in range(RESAMPLES):
        drawn = random.integers(len(scores), size=len(scores))
        means.append(np.average(values[drawn], weights=weights[drawn]))
    return [float(end) for end in np.percentile(means, [2.5, 97.5])]


@dataclass
class Row:
    """The results of one model, of the Griffin-Lim baseline or of the recordings themselves."""

    name: str
    sample_rate: int = 0
    parameters: int | None = None
    is_voice: bool = False
    peak_mib: float | None = None
    synthesis_seconds: float = 0.0
    speed: float | None = None  # seconds of audio generated per second
    steps: int | None = None  # of training by tenuto. Only a checkpoint records them
    base: str | None = None  # the model that it was fine-tuned from
    trained_on: Tensor | None = None  # the digests of its training clips, if they are known
    run_folder: Path | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # of its run, by dotted key
    is_audio: bool = False  # a folder of another system's output takes the place of a model
    label: str = ""  # the heading of its column
    system: str = ""  # the runs of one system differ only in their seed. Griffin-Lim and the recordings have none
    refinements: int = 0  # that were applied after the network
    outcomes: dict[str, dict[str, Score | str]] = field(default_factory=dict)  # by metric, then by clip
    failures: list[str] = field(default_factory=list)  # the warnings about clips that lack scores
    excerpts: dict[int, dict[str, Wave]] = field(default_factory=dict)  # for the report, by clip, then by caption

    def __post_init__(self) -> None:
        self.label = self.label or self.name

    def record(self, clip: Clip, outcomes: Outcomes) -> None:
        """Keep the clip's outcomes, and warn once for each reason why it lacks scores."""
        lacking: dict[str, list[str]] = {}
        for metric, outcome in outcomes.items():
            if isinstance(outcome, Score) and not np.isfinite(outcome.value):
                outcome = "the result is not finite"
            if isinstance(outcome, str):
                lacking.setdefault(outcome, []).append(metric)
            self.outcomes.setdefault(metric, {})[clip.label] = outcome
        for reason, metrics in lacking.items():
            self.failures.append(f"{self.label} has no {', '.join(metrics)} for {clip.label}: {reason}.")
            warn(self.failures[-1])

    def scores(self, metric: str) -> dict[str, Score]:
        return {clip: score for clip, score in self.outcomes.get(metric, {}).items() if isinstance(score, Score)}

    def to_dict(self) -> dict[str, Any]:
        metrics = {}
        for metric, outcomes in self.outcomes.items():
            scores = self.scores(metric)
            metrics[metric] = {
                "mean": mean([*scores.values()]) if scores else None,
                "interval": interval([*scores.values()]),
                "clips": {clip: score.value for clip, score in scores.items()},
                "failed": {clip: reason for clip, reason in outcomes.items() if clip not in scores},
            }
        keys = (
            "name",
            "label",
            "system",
            "sample_rate",
            "steps",
            "base",
            "refinements",
            "parameters",
            "speed",
            "peak_mib",
        )
        return {key: getattr(self, key) for key in keys} | {"sample_rate": self.sample_rate or None, "metrics": metrics}


class Results(NamedTuple):
    rows: list[Row]
    clips: Corpus
    sample_rate: int
    device: str
    whisper: str | None
