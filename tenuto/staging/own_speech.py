"""The base's own speech, for the stages that train on it. The base reads the transcripts of the training clips."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tenuto.config.schema import Config
from tenuto.data.batches.utterances import TTSBatch, count_frames
from tenuto.data.clips.corpus import Clip, Corpus
from tenuto.data.text.sentences import MAX_SYMBOLS, SynthesisConfig
from tenuto.inference.vocoder import join
from tenuto.inference.voice import Synthesizer
from tenuto.staging.task import OwnSpeechBatch

POOL_FRAMES = 50_000  # about ten minutes. The memory planner counts twice that, which is the most that is kept


class Sentence(NamedTuple):
    ids: Tensor  # (L,)
    durations: Tensor  # (L,), in frames
    latent: Tensor  # (C, F), in fp16
    wave: Tensor  # (F x hop,)
    speaker: int
    language: int


def _speak_transcript(synthesizer: Synthesizer, clip: Clip, random: torch.Generator) -> Sentence:
    """Both noise scales are 1, which gives the latents the variance that those of real speech have."""
    vocabulary = synthesizer.vocabulary
    speaker, language = vocabulary.speakers.index(clip.speaker), vocabulary.languages.index(clip.language)
    ids = vocabulary.ids(clip.symbols.replace("\n", " ")[:MAX_SYMBOLS])
    durations, pieces = synthesizer.latents(ids, speaker, language, SynthesisConfig(noise=1, duration_noise=1), random)
    latent = torch.cat(list(pieces), -1)
    wave = torch.from_numpy(join(synthesizer.decode([latent], speaker)))
    return Sentence(torch.tensor(ids), durations, latent.half().cpu(), wave, speaker, language)


class OwnSpeech:
    """A fixed number of sentences. Each depends only on its index, and is synthesised when it is first needed."""

    def __init__(self, synthesizer: Synthesizer, clips: Corpus, config: Config) -> None:
        self.synthesizer, self.clips, self.audio, self.seed = synthesizer, clips, config.audio, config.train.seed
        self.segment = config.data.segment // config.audio.hop
        self.level = 1.0  # multiplies the waveforms, to make them as loud as the recordings
        frames = clips.seconds * self.audio.sample_rate / self.audio.hop
        self._order = np.random.default_rng(self.seed).permutation(len(clips))
        self.size = max(1, round(POOL_FRAMES * len(clips) / frames))
        self._sentences: dict[int, Sentence] = {}

    def clip(self, index: int) -> Clip:
        return self.clips[int(self._order[index % len(self._order)])]

    def __getitem__(self, index: int) -> Sentence:
        if index not in self._sentences:
            clip, random = self.clip(index), torch.Generator().manual_seed(self.seed + index)
            sentence = _speak_transcript(self.synthesizer, clip, random)
            frames = 2 * count_frames(clip, self.audio.sample_rate, self.audio.hop)
            self._sentences[index] = self._shortened(sentence, frames, len(sentence.ids))
        return self._sentences[index]

    def _shortened(self, sentence: Sentence, frames: int, tokens: int) -> Sentence:
        """As many whole tokens from the start as fit, and at least a part of the first."""
        tokens = max(1, min(tokens, int((sentence.durations.cumsum(0) <= frames).sum())))
        frames = min(frames, int(sentence.durations[:tokens].sum()))
        latent, wave = sentence.latent[:, :frames].clone(), sentence.wave[: frames * self.audio.hop].clone()
        return sentence._replace(
            ids=sentence.ids[:tokens], durations=sentence.durations[:tokens], latent=latent, wave=wave
        )

    def like(self, group: TTSBatch[Tensor], random: np.random.Generator) -> OwnSpeechBatch:
        """Random sentences in the shape of this group of recordings, for which the memory plan was made."""
        frames, tokens, rows = group.audio.shape[1] // self.audio.hop, group.ids.shape[1], []
        for index in random.integers(self.size, size=len(group.ids)).tolist():
            each = self._shortened(self[index], frames, tokens)
            length, start = each.latent.shape[1], random.integers(max(each.latent.shape[1] - self.segment, 0) + 1)
            wave = pad(self.level * each.wave, (0, (frames - length) * self.audio.hop))
            numbers = map(torch.tensor, (length, len(each.ids), each.speaker, each.language, start))
            latent = pad(each.latent.float(), (0, frames - length))
            rows.append([wave, pad(each.ids, (0, tokens - len(each.ids))), *numbers, latent])
        return OwnSpeechBatch(*(torch.stack(field).to(group.audio.device) for field in zip(*rows, strict=True)))

    def forget(self) -> None:
        self._sentences.clear()
