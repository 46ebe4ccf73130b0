"""val/score, which chooses a voice's best.pt: a weighted sum of the scores of its test sentences."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import islice
from statistics import fmean

import numpy as np
import torch

from tenuto.config.schema import Config
from tenuto.data.audio import AudioError, Wave
from tenuto.data.clips.corpus import Corpus
from tenuto.evaluation.asr import Transcriber
from tenuto.evaluation.metrics import (
    EMBEDDING_SIZE,
    INSTALL_RESEMBLYZER,
    MetricError,
    Pair,
    learned_metrics,
    measure,
    speaker_embedding,
)
from tenuto.runtime.messages import muted, note, warn

# 0.1 of similarity is worth 0.5 of MOS, and so are 25 points of word error rate.
WEIGHTS = {"val/tts_mos": 1.0, "val/similarity": 5.0, "val/wer": -2.0}
SILENT_MOS = 1.97  # what the predictor gives to silence
REFERENCE_CLIPS = 16
REFERENCE_SECONDS = 10


def sentence_scorer(config: Config, clips: Corpus, speaks: bool) -> Callable[..., dict[str, float]] | None:
    """A function that gives one sentence's terms of val/score, on the CPU. Only one rank `speaks`."""
    if not config.train.score_sentences or config.train.mos is False:
        return None
    with muted(True):
        metrics = learned_metrics()
    if len(metrics) < 2:
        note(f"To score the test sentences, run `pip install distillmos && {INSTALL_RESEMBLYZER}`.")
        return None
    transcriber = None
    if config.train.whisper and speaks:
        cure = "Set train.whisper to a folder, another name or null."
        transcriber = Transcriber(config.train.whisper, torch.device("cpu"), cure)
    sample_rate = config.audio.sample_rate
    reference = cache(lambda speaker: _mean_embedding(clips, speaker))

    def terms(wave: Wave, text: str, speaker: str, language: str) -> dict[str, float]:
        nonlocal transcriber
        wave = np.nan_to_num(wave)
        outcomes = measure(metrics, [Pair([wave], sample_rate, reference(speaker))])
        if transcriber:
            outcomes |= transcriber.score([wave], sample_rate, text, language)
        values = {name: outcome.value for name, outcome in outcomes.items() if not isinstance(outcome, str)}
        scores = {
            "val/tts_mos": values.get("mos", SILENT_MOS),
            "val/similarity": values.get("speaker_similarity", 0.0),  # a sentence without speech has none
        }
        if "wer" in values:
            scores["val/wer"] = min(values["wer"], 1.0)
        elif transcriber:
            warn(f"val/wer is left out from here on: {outcomes['wer']}.")
            transcriber = None
        return scores

    return terms


def summarise_scores(sentences: list[dict[str, float]]) -> dict[str, float]:
    """The mean of each score that all the sentences have, and val/score."""
    means = {}
    for name in WEIGHTS:
        if all(name in scores for scores in sentences):
            means[name] = fmean(scores[name] for scores in sentences)
    return means | {"val/score": sum(WEIGHTS[name] * mean for name, mean in means.items())}


def _mean_embedding(clips: Corpus, speaker: str) -> Wave:
    """The mean embedding of the speaker's first recordings, at unit length. It is zero if none has speech in it."""
    total = np.zeros(EMBEDDING_SIZE, np.float32)
    for clip in islice((clip for clip in clips if clip.speaker == speaker), REFERENCE_CLIPS):
        with suppress(MetricError, AudioError):  # the loader reports a clip that cannot be read
            wave = clip.read_start(clip.sample_rate, REFERENCE_SECONDS)
            total += speaker_embedding(wave, clip.sample_rate)
    return total / (np.linalg.norm(total) or 1)
