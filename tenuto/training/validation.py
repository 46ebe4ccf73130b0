"""Validation: copy synthesis of the validation clips, in chunks, so that their length does not affect memory."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tenuto import mos
from tenuto.checkpoints.pretrained import State
from tenuto.chunking import WINDOW, apply_in_chunks
from tenuto.config.schema import Config
from tenuto.data.audio import AudioError, Wave, in_blocks
from tenuto.data.batches.mels import GivenMels, read_mel_pieces
from tenuto.data.clips.corpus import Clip, Corpus
from tenuto.data.clips.scanning import Split
from tenuto.data.text.sentences import PreparedText, SynthesisConfig, prepare
from tenuto.data.text.vocabulary import TextConfig, Vocabulary
from tenuto.dsp import LogMel
from tenuto.inference.vocoder import Vocoder
from tenuto.inference.voice import Synthesizer
from tenuto.models.base import Generator
from tenuto.models.voice import VoiceModel
from tenuto.runtime.devices import is_out_of_memory
from tenuto.runtime.distributed import SINGLE_PROCESS, Ranks
from tenuto.runtime.messages import TenutoError, warn
from tenuto.training.sentence_scores import sentence_scorer, summarise_scores

SAMPLE_CLIPS = 4
SAMPLE_SECONDS = 10
SPOKEN_SECONDS = 30
MOS_CLIPS = 16  # at most this many clips get a predicted MOS
MOS_SECONDS = 7.5  # one window of the predictor


class Sample(NamedTuple):
    """The start of a validation clip. Index 0 is the recording, and index 1 is the model's copy synthesis."""

    name: str
    waves: Wave  # (2, T)
    mels: Wave  # (2, bands, F)


class Spoken(NamedTuple):
    """The start of a test sentence, as the voice speaks it."""

    name: str
    wave: Wave
    frames: list[int]  # each token's duration


class Score(NamedTuple):
    error: float | None  # None if the clip could not be read
    mos: float | None = None
    sample: Sample | None = None


@dataclass
class Validator:
    """Scores the model's copy synthesis of the validation clips. A voice also speaks its test sentences."""

    model: nn.Module
    config: Config
    split: Split
    vocabulary: Vocabulary | None = None
    mels: GivenMels | None = None
    window: int = WINDOW  # frames in a chunk
    ranks: Ranks = SINGLE_PROCESS

    def __post_init__(self) -> None:
        audio = self.config.audio
        self.mel = LogMel(audio.for_mel_loss(None))  # up to the Nyquist frequency, whatever audio.fmax is
        self.mos = _mos_predictor(self.config.train.mos)
        self.scorer = None
        self.synthesizer: Vocoder | Synthesizer
        if isinstance(self.model, Generator):
            self.synthesizer = Vocoder(self.model, audio)
        else:
            assert self.vocabulary and isinstance(self.model, VoiceModel)
            self.synthesizer = Synthesizer(self.model, audio, self.vocabulary, self.window)
            self.scorer = sentence_scorer(self.config, self.split.training, self.ranks.is_main)
            count = 2 * SAMPLE_CLIPS if self.scorer else SAMPLE_CLIPS
            self.sentences = _test_sentences(self.config.text, self.split.validation, self.vocabulary, count)
        self.metric = "val/mel"  # chooses best.pt. A voice's val/mos would show only its copy synthesis
        if self.scorer or (self.mos and not self.config.is_voice):
            self.metric = "val/score" if self.scorer else "val/mos"

    def __call__(self, show: Callable[[Sample | Spoken], None], interrupted: Callable[[], bool]) -> dict[str, float]:
        """Return val/mel and the scores that are enabled. Return none if interrupted or if no clip was readable."""
        was_training = self.model.training
        sentence_scores = {}
        self.model.eval()
        try:
            with torch.compiler.set_stance("force_eager") if self.config.train.compile else nullcontext():
                sentence_scores = self._speak_sentences(show, interrupted)
                indices = range(self.ranks.rank, len(self.split.validation), self.ranks.world_size)
                own = [None if interrupted() else self._score(index, interrupted) for index in indices]
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            warn("memory ran out in validation, so this one is left out.")
            own = [None]
        finally:
            self.model.train(was_training)
        gathered = list(chain(*self.ranks.gather(own)))
        scores = [score for score in gathered if score]
        errors = [score.error for score in scores if score.error is not None]
        if len(scores) < len(gathered) or not errors:
            return {}
        for score in scores:
            if score.sample:
                show(score.sample)
        means = {"val/mel": fmean(errors)}
        if opinions := [score.mos for score in scores if score.mos is not None]:
            means["val/mos"] = fmean(opinions)
        return means | self.ranks.gather(sentence_scores)[0]

    def score_weights(self, weights: State, interrupted: Callable[[], bool]) -> dict[str, float]:
        """Validate an earlier checkpoint's weights in the model's place."""
        current = {name: tensor.to("cpu", copy=True) for name, tensor in self.model.state_dict().items()}
        self.model.load_state_dict(weights)
        try:
            return self(lambda _: None, interrupted)
        finally:
            self.model.load_state_dict(current)

    def _speak_sentences(self, show: Callable[[Spoken], None], interrupted: Callable[[], bool]) -> dict[str, float]:
        if not isinstance(self.synthesizer, Synthesizer) or not self.ranks.is_main:
            return {}
        names = self.synthesizer.vocabulary
        scores = []
        for index, (text, prepared) in enumerate(self.sentences):
            if interrupted():
                break
            spoken = _speak(self.synthesizer, prepared, self.config.delivery, f"sentence_{index}")
            show(spoken)
            if self.scorer:
                speaker = names.speakers[prepared.speaker]
                scores.append(self.scorer(spoken.wave, text, speaker, names.languages[prepared.language]))
        return summarise_scores(scores) if scores else {}

    def _score(self, index: int, interrupted: Callable[[], bool]) -> Score | None:
        sample_rate = self.config.audio.sample_rate
        clip = self.split.validation[index]
        total = 0.0
        count = 0
        try:
            pairs = self._pairs(clip)
            if (start := next(pairs, None)) is None:
                raise AudioError(clip.path, "it gives no samples")
            for real, fake in self._mels(chain([start], pairs)):
                if interrupted():
                    return None
                total += float((real - fake).abs().sum())
                count += real.numel()
        except AudioError as error:
            warn(f"left out of this validation: {error}.")
            return Score(None)
        name = f"{index}_" + re.sub(r"[^\w-]", "_", clip.path.stem)[:50]  # safe as a file name and a TensorBoard tag
        sample = Sample(name, start, np.concatenate([*self._mels([start])], -1)) if index < SAMPLE_CLIPS else None
        opinion = None
        if self.mos and index % math.ceil(len(self.split.validation) / MOS_CLIPS) == 0:
            opinion = self.mos(start[1, : int(MOS_SECONDS * sample_rate)], sample_rate)
        return Score(total / count, opinion, sample)

    def _mels(self, pairs: Iterable[Wave]) -> Iterator[Tensor]:
        audio = self.config.audio
        return apply_in_chunks(self.mel, map(torch.from_numpy, pairs), audio.overlap, takes=audio.hop)

    def _pairs(self, clip: Clip) -> Iterator[Wave]:
        """Consecutive blocks (2, T) of SAMPLE_SECONDS: the recording, and the same samples of its copy synthesis."""
        audio = self.config.audio
        recording = clip.read_pieces(audio.sample_rate)
        source = clip.read_pieces(audio.sample_rate)
        if self.mels:
            recording = self.mels.pairing.aligned(recording)
            source = read_mel_pieces(self.mels.folder.of(clip), audio.bands, self.mels.pairing.frames_first)
        if isinstance(self.synthesizer, Synthesizer):
            speaker = self.synthesizer.vocabulary.speakers.index(clip.speaker)
            generated = self.synthesizer.convert(map(torch.from_numpy, source), speaker, speaker)
        else:
            generated = self.synthesizer.stream(source, self.window)
        size = SAMPLE_SECONDS * audio.sample_rate
        for real, fake in zip(in_blocks(recording, size), in_blocks(generated, size), strict=False):
            yield np.stack([real[: len(fake)], fake[: len(real)]])


def _mos_predictor(setting: bool | None) -> mos.MOSPredictor | None:
    try:
        return mos.mos_predictor() if mos.is_enabled(setting) else None
    except TenutoError as error:
        if setting:
            raise
        warn(f"val/mos is left out. {error}")
        return None


def _test_sentences(
    config: TextConfig, clips: Corpus, vocabulary: Vocabulary, count: int
) -> list[tuple[str, PreparedText]]:
    """text.test_sentences (TEXT, SPEAKER|TEXT or SPEAKER|LANGUAGE|TEXT), or else `count` validation transcripts."""
    prepared = []
    for index, sentence in enumerate(config.test_sentences):
        *names, text = sentence.split("|", 2)
        speaker, language = (name.strip() for name in [*names, "", ""][:2])
        speaker = speaker or vocabulary.speakers[index % len(vocabulary.speakers)]
        try:
            prepared.append((text, prepare(text, speaker, language or None, vocabulary, config)))
        except TenutoError as error:
            raise TenutoError(f"text.test_sentences, number {index + 1}: {error}") from None
    if prepared:
        return prepared
    for index in sorted({len(clips) * place // count for place in range(count)}):
        clip = clips[index]
        try:
            prepared.append((clip.text, prepare(clip.text, clip.speaker, clip.language or None, vocabulary, config)))
        except TenutoError as error:
            warn(f"the transcript of {clip.path} cannot be used as a test sentence. {error}")
    return prepared


def _speak(synthesizer: Synthesizer, text: PreparedText, options: SynthesisConfig, name: str) -> Spoken:
    frames: list[int] = []

    def chunks() -> Iterator[Wave]:
        for segment in synthesizer.speak(text, options):
            frames.extend(segment.frames.tolist())
            yield from segment.waveform

    return Spoken(name, next(in_blocks(chunks(), SPOKEN_SECONDS * synthesizer.audio.sample_rate)), frames)
