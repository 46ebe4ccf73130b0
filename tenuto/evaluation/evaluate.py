"""`tenuto eval`: score models on the same clips, with one model and at most 20 s of audio in memory at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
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
from tenuto.evaluation.results import Excerpt, Results, Row
from tenuto.inference.load import load
from tenuto.inference.vocoder import Vocoder
from tenuto.inference.voice import Voice
from tenuto.memory.usage import LiveTensors
from tenuto.runtime.devices import describe_device, pick_device
from tenuto.runtime.messages import TenutoError, stderr, warn
from tenuto.runtime.units import MIB

BLOCK_SECONDS = 20  # a longer clip is scored in equal blocks. PESQ's C code overruns its buffers on long audio
SHOWN_CLIPS, SHOWN_SECONDS = 8, 10  # of audio in the report
GRIFFIN_LIM, RECORDINGS = "Griffin-Lim", "recordings"
CopySynthesis = Callable[[Iterator[Wave], Clip], Iterator[Wave]]  # from the pieces of a recording


def evaluate(
    models: Sequence[str],
    data: Sequence[str],
    sample_rate: int | None,
    whisper: str,
    device: str | None,
    keep_audio: bool,
    config: Path | None = None,
) -> Results:
    if config and len(models) > 1:
        raise TenutoError("--config is for one model. With several, put each one's config beside it.")
    target, sample_rates, voices = pick_device(device), list[int](), False
    for name in models:  # refuse a bad model before any clip is scored
        model = load(name, "cpu", config=config)
        sample_rates, voices = [*sample_rates, model.sample_rate], voices or isinstance(model, Voice)
        del model
    transcriber = None
    if voices and whisper != "none" and not (find_spec("transformers") and find_spec("jiwer")):
        warn("error rates are left out. They need the whisper extra: run `pip install transformers jiwer`.")
    elif voices and whisper != "none":
        transcriber = Transcriber(whisper, target)
    sources = [Source.parse(argument) for argument in data]
    if not voices and any(source.speaker or source.language for source in sources):
        raise TenutoError("A vocoder has no speakers or languages. Give --data the path alone.")
    clips = scan(
        [Listing(each.path, find_utterances(each, False)) if voices else recordings(each.path) for each in sources]
    )
    if sample_rate is not None and not 4000 <= sample_rate <= 192_000:
        raise TenutoError(f"--rate {sample_rate} is not a sample rate. Give one in Hz, such as 16000.")

    evaluator = Evaluator(
        clips, sample_rate or min(*sample_rates, *clips.sample_rates), transcriber, SHOWN_CLIPS if keep_audio else 0
    )
    rows = [
        evaluator.recordings(),
        *(evaluator.model(name, load(name, device, config=config)) for name in models),
        evaluator.griffin_lim(),
    ]
    return Results(rows, clips, evaluator.sample_rate, describe_device(target), whisper if transcriber else None)


class Stopwatch:
    """Adds up the time spent inside iterators. With `sign=-1` it subtracts the time of an inner iterator."""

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
    """Makes the rows of the results. All audio is resampled to `sample_rate` before it is scored."""

    clips: Corpus
    sample_rate: int
    transcriber: Transcriber | None
    shown: int
    metrics: dict[str, Callable[[Pair], float]] = field(default_factory=available_metrics)

    def recordings(self) -> Row:
        """The recordings' own row: their audio for the report, and Whisper's error rates on them."""
        row = Row(RECORDINGS)
        for index, clip in self._each(row, None if self.transcriber else self.shown):
            with row.trying(clip, ("wer", "cer") if self.transcriber else ()):
                self._keep_excerpt(row, index, "copy synthesis", clip.read_pieces(self.sample_rate), self.sample_rate)
                self._transcribe(row, clip, clip.read_pieces(self.sample_rate), self.sample_rate, clip.language)
        return row

    def griffin_lim(self) -> Row:
        return self._copy_synthesis(
            Row(GRIFFIN_LIM, self.sample_rate),
            lambda pieces, clip: _griffin_lim(pieces, self.sample_rate, self._block_size(clip)),
        )

    def model(self, name: str, model: Vocoder | Voice) -> Row:
        def synthesize(pieces: Iterator[Wave], clip: Clip) -> Iterator[Wave]:
            if isinstance(model, Vocoder):
                return model.stream(pieces)
            return model.convert_stream(pieces, _choose(clip.speaker, model.speakers, "speaker"))

        sample_rate, weights = model.sample_rate, list(model.network.parameters())
        if isinstance(model, Voice) and not model.converts:
            warn(f"{name} only speaks: its file lacks the posterior encoder, so copy synthesis is not scored.")
            row = Row(name, sample_rate)
            self._text_to_speech(row, model)
            return row
        with LiveTensors() as tensors:  # 300 frames fill a chunk. This also warms up the device
            speaker = model.speakers[0] if isinstance(model, Voice) and model.speakers else ""
            silence = Clip(Path(), "", 0, sample_rate, speaker=speaker)
            list(synthesize(iter([np.zeros(300 * model.audio.hop, np.float32)]), silence))
        row = Row(name, sample_rate, sum(weight.numel() for weight in weights), tensors.peak / MIB)
        self._copy_synthesis(row, synthesize)
        if isinstance(model, Voice) and (self.transcriber or self.shown):
            self._text_to_speech(row, model)
        return row

    def _copy_synthesis(self, row: Row, synthesize: CopySynthesis) -> Row:
        watch, seconds = Stopwatch(), 0.0
        for index, clip in self._each(row):
            with row.trying(clip, self.metrics):
                generated = watch.timed(synthesize(watch.timed(clip.read_pieces(row.sample_rate), sign=-1), clip))
                streams = clip.read_pieces(self.sample_rate), resampled(generated, row.sample_rate, self.sample_rate)
                real, fake = (in_blocks(stream, self._block_size(clip)) for stream in streams)
                self._score(row, index, clip, zip(real, fake, strict=False))
                seconds += clip.seconds
        row.speed = seconds / watch.seconds if seconds else None
        return row

    def _block_size(self, clip: Clip) -> int:
        blocks = math.ceil(clip.seconds / BLOCK_SECONDS)
        return math.ceil(clip.seconds * self.sample_rate / blocks) + 8  # resampling may add a few samples

    def _score(self, row: Row, index: int, clip: Clip, blocks: Iterable[tuple[Wave, Wave]]) -> None:
        """A clip's score is the mean over those of its blocks that have one."""
        values: dict[str, list[float]] = {name: [] for name in self.metrics}
        reasons = dict.fromkeys(self.metrics, "the clip gives no samples")
        for number, (real, fake) in enumerate(blocks):
            if not np.isfinite(fake).all():
                raise MetricError("the model gave NaN or infinite samples")
            if number == 0:
                self._keep_excerpt(row, index, "copy synthesis", [fake], self.sample_rate)
            pair = Pair(np.stack([real, librosa.util.fix_length(fake, size=len(real))]), self.sample_rate)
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

    def _text_to_speech(self, row: Row, voice: Voice) -> None:
        for index, clip in self._each(row, None if self.transcriber else self.shown):
            with row.trying(clip, ("wer", "cer") if self.transcriber else ()):
                if voice.text.symbols == "phonemes":
                    raise MetricError("this voice reads phonemes, not words")
                speaker = _choose(clip.speaker, voice.speakers, "speaker")
                language = _choose(clip.language, voice.languages, "language") if clip.language else None
                speak = partial(voice.stream, clip.text, speaker=speaker, language=language)
                self._keep_excerpt(row, index, "text-to-speech", speak(), row.sample_rate)
                self._transcribe(row, clip, speak(), row.sample_rate, clip.language)

    def _transcribe(self, row: Row, clip: Clip, pieces: Iterable[Wave], sample_rate: int, language: str) -> None:
        if self.transcriber:
            transcript = self.transcriber.transcribe(pieces, sample_rate, language)
            for name, (value, weight) in self.transcriber.error_rates(clip.text, transcript, language).items():
                row.add(name, clip, value, weight)

    def _keep_excerpt(self, row: Row, index: int, kind: str, pieces: Iterable[Wave], sample_rate: int) -> None:
        if index < self.shown:
            blocks = in_blocks(resampled(pieces, sample_rate, self.sample_rate), SHOWN_SECONDS * self.sample_rate)
            for excerpt in islice(blocks, 1):
                row.excerpts.append(Excerpt(index, kind, np.nan_to_num(excerpt)))

    def _each(self, row: Row, limit: int | None = None) -> Iterable[tuple[int, Clip]]:
        indices = range(len(self.clips))[:limit]
        shown = (
            track(indices, row.name.replace("[", "\\["), console=stderr, transient=True)
            if stderr.is_terminal
            else indices
        )
        return ((index, self.clips[index]) for index in shown)


def _choose(name: str, names: list[str], kind: str) -> str | None:
    """A voice with one speaker or language uses it for every clip."""
    if len(names) > 1 and not name:
        raise MetricError(f"the voice has several {kind}s and the clip names none; write --data PATH,{kind}=NAME")
    return name if len(names) > 1 else None


def _griffin_lim(pieces: Iterable[Wave], sample_rate: int, block: int) -> Iterator[Wave]:
    """The baseline: from an 80-band mel, by 32 iterations of fast Griffin-Lim (Perraudin et al., 2013)."""
    audio = measuring_spec(sample_rate)
    for wave in in_blocks(pieces, block):
        padded = np.pad(wave, (0, max(audio.n_fft - len(wave), 0)))
        mel = librosa.feature.melspectrogram(
            y=padded, sr=sample_rate, n_fft=audio.n_fft, hop_length=audio.hop, n_mels=audio.bands, power=1
        )
        magnitudes = librosa.feature.inverse.mel_to_stft(mel, sr=sample_rate, n_fft=audio.n_fft, power=1)
        yield librosa.griffinlim(magnitudes, hop_length=audio.hop, length=len(padded), random_state=0)[: len(wave)]
