"""Finding the clips whose transcripts do not match their speech, before a voice trains on them.

Each language gets a small hidden Markov model: three states for each symbol, each with a mean of normalised cepstra. It
is trained from a flat start by monotonic alignment search, which takes seconds. A clip's score is the log likelihood a
frame that its own alignment gains. A transcript in reverse order shows what a wrong one gains by chance.
"""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import median

import numpy as np
import torch
from torch import Tensor

from tenuto.data.cache import Cache
from tenuto.data.clips.corpus import Clip, Corpus
from tenuto.dsp import AudioSpec, LogMel
from tenuto.models.vits.alignment import best_paths
from tenuto.runtime.messages import TenutoError
from tenuto.runtime.progress_bar import counted

VERSION = 2  # part of the cache key: increase it whenever the results would change
SPEED_RATIO, REPEAT_RATIO = 2.5, 1.5  # of a clip's symbols a second to the median. The second is for a repetitive text
SPEED_SLACK = 10  # a tolerance in symbols, so that a clip of one or two words is never left out
MIN_SPEEDS = 8  # clips, from which the median is found
REPETITION = re.compile(r"(\w.{9,200}?)\W*\1", re.IGNORECASE)
AUDIO = AudioSpec(16000, n_fft=512, window=400, hop=160, bands=26, fmin=60, fmax=None, mel_floor=1e-4)
CEPSTRA, STATES, ITERATIONS = 13, 3, 6
PAUSE = 4.0  # frames whose log magnitude lies this far below the loud ones are pauses, and are not aligned
PRIOR_FRAMES = 10  # with a mean of zero, which keep a rare symbol from fitting its few clips
MIN_CLIPS, MIN_EXAMPLES = 40, 20  # of a language, and of its typical symbol. Fewer cannot train the model
MIN_SOUNDS = 10  # the score of a shorter clip is mostly chance
SAMPLE_SECONDS = 1500  # of speech on which the model is trained
MIN_GAIN = 0.5  # by which the better clips of a corpus must beat chance
THRESHOLD = 1 / 3  # of the way from chance to the better clips
Verdicts = list[tuple[int, str]]  # the indices of the clips to leave out, worst first, each with the reason


def mismatches(corpus: Corpus) -> Verdicts:
    """The clips to leave out. Raises if most clips of a language do not match their text."""
    key = f"{VERSION} {corpus.fingerprint} {corpus.audio_fingerprint}"
    with Cache("alignments") as cache:
        if (cached := cache.get(key)) is None:
            cache.put(key, cached := json.dumps(_find(corpus)))
    return [(index, reason) for index, reason in json.loads(cached)]


def _find(corpus: Corpus) -> Verdicts:
    by_language = defaultdict(list)
    for index, clip in enumerate(corpus):
        if clip.edit:  # the others are too long to train on
            by_language[clip.language].append(index)
    verdicts: Verdicts = []
    for indices in by_language.values():
        wrong = dict(_wrong_lengths(corpus, indices)) if len(indices) >= MIN_SPEEDS else {}
        wrong |= _misaligned(corpus, [index for index in indices if index not in wrong])
        if 2 * len(wrong) > len(indices) >= MIN_CLIPS:
            raise TenutoError(
                f"{len(wrong):,} of {len(indices):,} clips like {corpus[next(iter(wrong))].label} do not match their "
                f"transcripts, so a voice would babble. {_cause(corpus, indices)}"
            )
        verdicts += wrong.items()
    return verdicts


def _seconds(clip: Clip) -> float:
    return clip.kept_samples / clip.sample_rate


def _wrong_lengths(corpus: Corpus, indices: list[int]) -> Iterator[tuple[int, str]]:
    speeds = {index: len(corpus[index].symbols) / _seconds(corpus[index]) for index in indices}
    speed = median(speeds.values())
    for index in sorted(indices, key=lambda index: -abs(math.log(speeds[index] / speed))):
        clip = corpus[index]
        symbols, usual = len(clip.symbols), speed * _seconds(clip)
        detail = f"{symbols:,} symbols in {_seconds(clip):.1f} s, where {usual:,.0f} are usual"
        if symbols > usual * REPEAT_RATIO + SPEED_SLACK and REPETITION.search(clip.text):
            yield index, f"its transcript repeats itself, as Whisper's sometimes do: {detail}"
        elif not usual / SPEED_RATIO - SPEED_SLACK <= symbols <= usual * SPEED_RATIO + SPEED_SLACK:
            yield index, f"its transcript is too {'long' if symbols > usual else 'short'}: {detail}"


def _misaligned(corpus: Corpus, indices: list[int]) -> dict[int, str]:
    indices = [index for index in indices if len(_sounds(corpus[index])) >= MIN_SOUNDS]
    counts = Counter(sound for index in indices for sound in _sounds(corpus[index]))
    frequent = sum(count for count in counts.values() if count >= MIN_EXAMPLES)
    if len(indices) < MIN_CLIPS or 2 * frequent < counts.total():
        return {}
    model, stride = Aligner(sorted(counts)), int(sum(_seconds(corpus[index]) for index in indices) / SAMPLE_SECONDS) + 1
    sample = indices[::stride]
    own, backwards = model.fit([corpus[index] for index in sample])
    scores = dict(zip(sample, own, strict=True))
    for index in counted([index for index in indices if index not in scores], "Aligning the transcripts"):
        scores[index] = model.score(corpus[index])
    chance, (better, lucky) = median(backwards), np.quantile([own, backwards], 0.8, axis=1).tolist()
    gain = better - chance
    limit = chance + THRESHOLD * gain if better > lucky + MIN_GAIN else np.inf
    reason = "its transcript does not match its speech: it aligns {:.0%} as well as the better clips do"
    worst_first = sorted(scores, key=scores.__getitem__)
    return {
        i: reason.format(max(scores[i] - chance, 0) / max(gain, MIN_GAIN)) for i in worst_first if scores[i] < limit
    }


def _sounds(clip: Clip) -> list[str]:
    """Its symbols without the spaces, the punctuation and the marks of stress and length."""
    return [symbol for symbol in clip.symbols if symbol.isalnum() and symbol not in "\u02c8\u02cc\u02d0"]


class Aligner:
    def __init__(self, sounds: list[str]) -> None:
        self.rows = {sound: STATES * index for index, sound in enumerate(sounds)}
        self.mel = LogMel(AUDIO)
        self.cosines = (
            torch.pi * torch.arange(CEPSTRA)[:, None] * (torch.arange(AUDIO.bands) + 0.5) / AUDIO.bands
        ).cos()
        self.sums = torch.zeros(STATES * len(sounds), 2 * CEPSTRA + 1)  # of each state's frames, and their number

    def fit(self, clips: list[Clip]) -> tuple[list[float], list[float]]:
        """Train on the clips. Return each one's score under the model of the others, and that of its reversed text."""
        frames = [self._features(clip) for clip in counted(clips, "Aligning the transcripts")]
        states = [self._states(_sounds(clip)) for clip in clips]
        paths = [ids[torch.arange(len(each)) * len(ids) // len(each)] for each, ids in zip(frames, states, strict=True)]
        for _ in range(ITERATIONS):
            self.sums = self._summed(frames, paths)
            paths = [_align(each, ids, self.sums)[0] for each, ids in zip(frames, states, strict=True)]
        self.sums = self._summed(frames, paths)
        own, chance = [], []
        for clip, each, ids, path in zip(clips, frames, states, paths, strict=True):
            others = self.sums - self._summed([each], [path])
            own.append(_align(each, ids, others)[1])
            chance.append(_align(each, self._states(_sounds(clip)[::-1]), others)[1])
        return own, chance

    def score(self, clip: Clip) -> float:
        return _align(self._features(clip), self._states(_sounds(clip)), self.sums)[1]

    def _states(self, sounds: list[str]) -> Tensor:
        return torch.tensor([self.rows[sound] + state for sound in sounds for state in range(STATES)])

    def _features(self, clip: Clip) -> Tensor:
        """(F, C): cepstra and their slopes, normalised within the clip. There is a frame or more for each state."""
        wave = np.concatenate([*clip.read_pieces(AUDIO.sample_rate), np.zeros(AUDIO.n_fft, np.float32)])
        mel = self.mel(torch.from_numpy(wave)[None])[0]
        level = mel.logsumexp(0)
        cepstra = self.cosines @ mel[:, level >= level.quantile(0.9) - PAUSE]
        cepstra = cepstra.repeat_interleave(-(-STATES * len(_sounds(clip)) // cepstra.shape[1]), 1)
        features = torch.cat([cepstra, torch.gradient(cepstra, dim=1)[0]]).T
        return (features - features.mean(0)) / (features.std(0) + 1e-6)

    def _summed(self, frames: list[Tensor], paths: list[Tensor]) -> Tensor:
        sums = torch.zeros_like(self.sums)
        for each, path in zip(frames, paths, strict=True):
            sums.index_add_(0, path, torch.cat([each, torch.ones(len(each), 1)], 1))
        return sums


def _align(frames: Tensor, states: Tensor, sums: Tensor) -> tuple[Tensor, float]:
    """Each frame's state, and the mean log likelihood that the frames gain over a mean of zero."""
    means = sums[states, :-1] / (sums[states, -1:] + PRIOR_FRAMES)
    gains = frames @ means.T - means.square().sum(1) / 2
    path = best_paths(gains[None], torch.tensor([len(frames)]), torch.tensor([len(states)]))[0]
    return states[path], gains.gather(1, path[:, None]).mean().item()


def _cause(corpus: Corpus, indices: list[int]) -> str:
    """A longer text takes longer to say. That shows which clips the transcripts belong to, if any."""
    symbols = np.array([len(corpus[index].symbols) for index in indices])
    seconds = np.array([_seconds(corpus[index]) for index in indices])
    with np.errstate(all="ignore"):  # all lengths may be equal
        fits = {shift: np.corrcoef(np.roll(symbols, shift), seconds)[0, 1] > 0.6 for shift in (0, 1, -1)}
    if fits[0]:
        return (
            "The texts' lengths do fit the clips. Check that their language and its symbols are right, and listen for "
            "noise, music or other speakers."
        )
    if fits[1] or fits[-1]:
        return (
            f"Each text seems to belong to the clip on the {'next' if fits[1] else 'previous'} line. Correct the list."
        )
    return "The texts' lengths do not fit the clips either, so they belong to other clips. Correct the list."
