"""`tenuto eval`: any number of models on the same clips, one model and twenty seconds at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from time import perf_counter

import librosa
import numpy as np
from rich.progress import track

from tenuto.data.audio import Wave, in_blocks, resampled
from tenuto.data.corpus import Clip, Corpus, Listing, recordings, scan
from tenuto.data.transcripts import Source, find_utterances
from tenuto.evaluation.asr import Transcriber
from tenuto.evaluation.metrics import MetricError, Pair, available_metrics, measuring_spec
from tenuto.evaluation.results import Results, Row, Sound
from tenuto.inference.load import load
from tenuto.inference.vocoder import Vocoder
from tenuto.inference.voice import Voice
from tenuto.memory.usage import LiveTensors
from tenuto.runtime.devices import describe_device, pick_device
from tenuto.runtime.messages import TenutoError, stderr, warn
from tenuto.runtime.units import MIB

BLOCK_SECONDS = 20  # a longer clip is scored in equal blocks. PESQ's code overruns its tables on much more
SHOWN_CLIPS, SHOWN_SECONDS = 8, 10
GRIFFIN_LIM, RECORDINGS = "Griffin-Lim", "recordings"
Copier = Callable[[Iterator[Wave], Clip], Iterator[Wave]]


def evaluate(
    models: Sequence[str],
    data: Sequence[str],
    rate: int | None,
    whisper: str,
    device: str | None,
    keep_sounds: bool,
    config: Path | None = None,
) -> Results:
    if config and len(models) > 1:
        raise TenutoError("--config is for one model. With several, put each one's config beside it.")
    target, rates, voices = pick_device(device), list[int](), False
    for name in models:  # a bad one is refused before any work
        model = load(name, "cpu", config=config)
        rates, voices = [*rates, model.sample_rate], voices or isinstance(model, Voice)
        del model
    transcriber = None
    if voices and whisper != "none" and not (find_spec("transformers") and find_spec("jiwer")):
        warn("error rates are left out. They need the whisper extra: run `pip install transformers jiwer`.")
    elif voices and whisper != "none":
        transcriber = Transcriber(whisper, target)
    sources = [Source.parse(argument) for argument in data]
    if not voices and any(source.speaker or source.language for source in sources):
        raise TenutoError("A vocoder knows no speakers or languages. Give --data the path alone.")
    clips = scan(
        [Listing(each.path, find_utterances(each, False)) if voices else recordings(each.path) for each in sources]
    )
    if rate is not None and not 4000 <= rate <= 192_000:
        raise TenutoError(f"--rate {rate} is no sample rate. Give one in Hz, such as 16000.")

    evaluator = Evaluator(
        clips, rate or min(*rates, *clips.sample_rates), transcriber, SHOWN_CLIPS if keep_sounds else 0
    )
    rows = [
        evaluator.recordings(),
        *(evaluator.model(name, load(name, device, config=config)) for name in models),
        evaluator.griffin_lim(),
    ]
    return Results(rows, clips, evaluator.rate, describe_device(target), whisper if transcriber else None)


class Stopwatch:
    def __init__(self) -> None:
        self.seconds = 0.0

    def timed(self, pieces: Iterator[Wave], sign: int = 1) -> Iterator[Wave]:
        while True:
            start = perf_counter()
            piece = next(pieces, None)
            self.seconds += sign * (perf_counter() - start)
            if piece is None:
                return
            yield piece


@dataclass
class Evaluator:
    clips: Corpus
    rate: int
    transcriber: Transcriber | None
    shown: int
    metrics: dict[str, Callable[[Pair], float]] = field(default_factory=available_metrics)

    def recordings(self) -> Row:
        """What the others are shown beside, and the best that Whisper can do on these words."""
        row = Row(RECORDINGS)
        for index, clip in self._each(row, None if self.transcriber else self.shown):
            with row.trying(clip, ("wer", "cer") if self.transcriber else ()):
                self._keep(row, index, "copy", clip.read_pieces(self.rate), self.rate)
                self._listen(row, clip, clip.read_pieces(self.rate), self.rate, clip.language)
        return row

    def griffin_lim(self) -> Row:
        return self._copies(
            Row(GRIFFIN_LIM, self.rate), lambda pieces, clip: _griffin_lim(pieces, self.rate, self._block(clip))
        )

    def model(self, name: str, model: Vocoder | Voice) -> Row:
        def copy(pieces: Iterator[Wave], clip: Clip) -> Iterator[Wave]:
            if isinstance(model, Vocoder):
                return model.stream(pieces)
            return model.convert_stream(pieces, _among(clip.speaker, model.speakers, "speaker"))

        rate, weights = model.sample_rate, list(model.network.parameters())
        if isinstance(model, Voice) and not model.converts:
            warn(f"{name} only speaks: its file lacks the posterior encoder, so no copy is scored.")
            row = Row(name, rate)
            self._speech(row, model)
            return row
        with LiveTensors() as tensors:  # on enough sound to fill a window; it warms the device up, too
            first = Clip(
                Path(), "", 0, rate, speaker=model.speakers[0] if isinstance(model, Voice) and model.speakers else ""
            )
            list(copy(iter([np.zeros(300 * model.audio.hop, np.float32)]), first))
        row = self._copies(Row(name, rate, sum(weight.numel() for weight in weights), tensors.peak / MIB), copy)
        if isinstance(model, Voice) and (self.transcriber or self.shown):
            self._speech(row, model)
        return row

    def _copies(self, row: Row, copy: Copier) -> Row:
        watch, seconds = Stopwatch(), 0.0
        for index, clip in self._each(row):
            with row.trying(clip, self.metrics):
                made = watch.timed(copy(watch.timed(clip.read_pieces(row.rate), sign=-1), clip))
                streams = clip.read_pieces(self.rate), resampled(made, row.rate, self.rate)
                real, fake = (in_blocks(stream, self._block(clip)) for stream in streams)
                self._score(row, index, clip, zip(real, fake, strict=False))
                seconds += clip.seconds
        row.speed = seconds / watch.seconds if seconds else None
        return row

    def _block(self, clip: Clip) -> int:
        return math.ceil(clip.seconds * self.rate / math.ceil(clip.seconds / BLOCK_SECONDS)) + 8  # resampling rounds

    def _score(self, row: Row, index: int, clip: Clip, blocks: Iterable[tuple[Wave, Wave]]) -> None:
        """A clip's score is the mean over those of its blocks that have one."""
        values: dict[str, list[float]] = {name: [] for name in self.metrics}
        reasons = dict.fromkeys(self.metrics, "the clip gives no samples")
        for number, (real, fake) in enumerate(blocks):
            if not np.isfinite(fake).all():
                raise MetricError("the model gave NaN or infinite samples")
            if number == 0:
                self._keep(row, index, "copy", [fake], self.rate)
            pair = Pair(np.stack([real, librosa.util.fix_length(fake, size=len(real))]), self.rate)
            for name, metric in self.metrics.items():
                try:
                    values[name].append(metric(pair))
                except MetricError as error:
                    reasons[name] = str(error)
        for name, found in values.items():
            if found:
                row.add(name, clip, float(np.mean(found)))
            else:
                row.fail([name], clip, reasons[name])

    def _speech(self, row: Row, voice: Voice) -> None:
        for index, clip in self._each(row, None if self.transcriber else self.shown):
            with row.trying(clip, ("wer", "cer") if self.transcriber else ()):
                if voice.text.symbols == "phonemes":
                    raise MetricError("this voice reads phonemes, not words")
                speaker = _among(clip.speaker, voice.speakers, "speaker")
                language = _among(clip.language, voice.languages, "language") if clip.language else None
                self._keep(row, index, "spoken", voice.stream(clip.text, speaker=speaker, language=language), row.rate)
                said = voice.stream(clip.text, speaker=speaker, language=language)
                self._listen(row, clip, said, row.rate, clip.language)

    def _listen(self, row: Row, clip: Clip, pieces: Iterable[Wave], rate: int, language: str) -> None:
        if self.transcriber:
            heard = self.transcriber.transcribe(pieces, rate, language)
            for name, (value, weight) in self.transcriber.error_rates(clip.text, heard, language).items():
                row.add(name, clip, value, weight)

    def _keep(self, row: Row, index: int, kind: str, pieces: Iterable[Wave], rate: int) -> None:
        if index < self.shown:
            for opening in islice(in_blocks(resampled(pieces, rate, self.rate), SHOWN_SECONDS * self.rate), 1):
                row.sounds.append(Sound(index, kind, np.nan_to_num(opening)))

    def _each(self, row: Row, limit: int | None = None) -> Iterable[tuple[int, Clip]]:
        indices = range(len(self.clips))[:limit]
        shown = (
            track(indices, row.name.replace("[", "\\["), console=stderr, transient=True)
            if stderr.is_terminal
            else indices
        )
        return ((index, self.clips[index]) for index in shown)


def _among(name: str, names: list[str], kind: str) -> str | None:
    """A voice with one speaker or language uses it for every clip."""
    if len(names) > 1 and not name:
        raise MetricError(f"the voice has several {kind}s and the clip names none; write --data PATH,{kind}=NAME")
    return name if len(names) > 1 else None


def _griffin_lim(pieces: Iterable[Wave], rate: int, block: int) -> Iterator[Wave]:
    """From 80 mel bands, as a vocoder would: librosa's least-squares amplitudes and 32 fast iterations."""
    audio = measuring_spec(rate)
    for wave in in_blocks(pieces, block):
        padded = np.pad(wave, (0, max(audio.n_fft - len(wave), 0)))
        mel = librosa.feature.melspectrogram(
            y=padded, sr=rate, n_fft=audio.n_fft, hop_length=audio.hop, n_mels=audio.bands, power=1
        )
        magnitudes = librosa.feature.inverse.mel_to_stft(mel, sr=rate, n_fft=audio.n_fft, power=1)
        yield librosa.griffinlim(magnitudes, hop_length=audio.hop, length=len(padded), random_state=0)[: len(wave)]
