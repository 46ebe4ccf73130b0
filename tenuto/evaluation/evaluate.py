"""`tenuto eval`: score models on the same clips, with one model and at most 20 s of audio in memory at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from time import perf_counter

import librosa
import numpy as np

from tenuto.data.audio import Wave, in_blocks, probe, read_pieces, resampled
from tenuto.data.batches.mels import open_mel
from tenuto.data.clips.corpus import Clip, Corpus
from tenuto.data.clips.matching import MatchedFiles
from tenuto.data.clips.scanning import Listing, recordings, scan
from tenuto.data.clips.sources import Source, find_clips, has_transcripts
from tenuto.evaluation.asr import Transcriber
from tenuto.evaluation.metrics import (
    REFERENCE_FREE,
    UNALIGNED,
    MetricError,
    Metrics,
    Pair,
    available_metrics,
    measure,
    measuring_spec,
)
from tenuto.evaluation.results import GRIFFIN_LIM, RECORDINGS, Results, Row
from tenuto.evaluation.systems import LENGTH_TOLERANCE, match_audio, rows_of, without_training_clips
from tenuto.inference.load import load
from tenuto.inference.vocoder import Vocoder, vocode_file
from tenuto.inference.voice import Voice
from tenuto.memory.usage import LiveTensors
from tenuto.runtime.devices import describe_device, pick_device
from tenuto.runtime.messages import TenutoError, muted, note, plural, warn
from tenuto.runtime.progress_bar import counted
from tenuto.runtime.units import MIB

BLOCK_SECONDS = 20  # a longer clip is scored in equal blocks. PESQ's C code overruns its buffers on long audio
SHOWN_CLIPS = 8  # in the report
SHOWN_SECONDS = 10
CopySynthesis = Callable[[Iterator[Wave], Clip], Iterator[Wave]]  # from the pieces of a recording


def evaluate(
    models: Sequence[str],
    data: Sequence[str],
    sample_rate: int | None,
    whisper: str | None,
    device: str | None,
    keep_audio: bool,
    config: Path | None = None,
    refine: bool = False,
    labels: str | None = None,
    mels: Path | None = None,
) -> Results:
    if config and len(models) > 1:
        raise TenutoError("--config is for one model. With several, put each one's config beside it.")
    target = pick_device(device)
    rows = rows_of(models, config, labels)
    if mels and any(row.is_voice for row in rows):
        raise TenutoError("--mels is for vocoders, and a voice takes no mel. Leave out the voice, or --mels.")
    has_texts = any(row.is_voice for row in rows)
    if not has_texts and any(row.is_audio for row in rows):
        has_texts = all(has_transcripts(Source.parse(argument)) for argument in data)
    clips = scan([_transcribed(argument) if has_texts else recordings(argument) for argument in data])
    audio_files = {row.name: match_audio(row, clips) for row in rows if row.is_audio}
    given_mels = MatchedFiles(mels, {".npy"}, clips) if mels else None
    clips = without_training_clips(rows, clips)
    transcriber = None
    if has_texts and any(row.is_voice for row in rows):
        if whisper is None:
            note("To count word errors too, give --whisper a model, such as openai/whisper-small.")
        elif whisper != "none":
            transcriber = Transcriber(whisper, target)
    elif whisper not in (None, "none"):
        raise TenutoError(
            "--whisper counts the word errors of a voice on transcripts, and there is none. Leave it out."
        )
    if sample_rate is not None and not 4000 <= sample_rate <= 192_000:
        raise TenutoError(f"--rate {sample_rate} is not a sample rate. Give one in Hz, such as 16000.")

    lowest = min(*(row.sample_rate for row in rows), *clips.sample_rates)
    evaluator = Evaluator(clips, sample_rate or lowest, transcriber, SHOWN_CLIPS if keep_audio else 0, given_mels)
    scored = [evaluator.recordings()]
    for row in rows:
        if row.is_audio:
            scored.append(evaluator.audio(row, audio_files[row.name]))
        else:
            with muted(True):  # `rows_of` has read it, and said all that there is to say
                model = load(row.name, device, config=config)
            scored += _score_model(evaluator, row, model, refine)
            del model
    if refine and not any(row.refinements for row in scored):
        warn("--refine changed nothing, because none of these models sets model.refinements.")
    # Like the models, the baseline works at a sample rate of its own, not at --rate.
    if not mels:  # it would start from the recordings' own mels, and have an easier task
        scored.append(evaluator.copy_synthesis(Row(GRIFFIN_LIM, lowest), partial(_griffin_lim, lowest)))
    heard_by = transcriber.name if transcriber else None
    if heard_by and Path(heard_by).exists():  # a report is shared, so it names no folder
        heard_by = Path(heard_by).name
    return Results(scored, clips, evaluator.sample_rate, describe_device(target), heard_by)


def _transcribed(argument: str | Path) -> Listing:
    source = Source.parse(argument)
    return Listing(source.path, find_clips(source, "text"))


def _score_model(evaluator: "Evaluator", row: Row, model: Vocoder | Voice, refine: bool) -> list[Row]:
    """Fill in the row for the network alone. With `refine`, add one for the network followed by its refinements."""
    rows = [row]
    refinements = getattr(model.network, "refinements", 0)
    if refinements and refine:
        suffix = f" + {plural(refinements, 'refinement')}"
        refined = replace(deepcopy(row), refinements=refinements, run_folder=None)
        rows.append(replace(refined, name=row.name + suffix, label=row.label + suffix, system=row.system + suffix))
    elif refinements:
        note(f"{row.name} is scored without the refinements that `tenuto vocode` applies. --refine scores both.")
    for each in rows:
        if isinstance(model, Vocoder):
            model.network.postprocess = each.refinements > 0
        evaluator.model(each, model)
    return rows


@dataclass
class Evaluator:
    """Makes the rows of the results. All audio is resampled to `sample_rate` before it is scored."""

    clips: Corpus
    sample_rate: int
    transcriber: Transcriber | None
    shown: int
    mels: MatchedFiles | None = None  # an acoustic model's, which vocoders get instead of the recordings
    metrics: Metrics = field(default_factory=available_metrics)

    def recordings(self) -> Row:
        """The recordings' own scores, on the metrics that need no reference."""
        row = Row(RECORDINGS)
        metrics = {name: metric for name, metric in self.metrics.items() if name in REFERENCE_FREE}
        for index, clip in enumerate(counted(self.clips, row.label)):
            with _trying(row, clip, metrics):
                blocks = in_blocks(clip.read_pieces(self.sample_rate), _block_size(clip, self.sample_rate))
                row.record(clip, measure(metrics, self._pairs(row, index, ([block] for block in blocks))))
                if self.transcriber:
                    speech = clip.read_pieces(self.sample_rate)
                    row.record(clip, self.transcriber.score(speech, self.sample_rate, clip.text, clip.language))
        return row

    def audio(self, row: Row, files: MatchedFiles) -> Row:
        def read(clip: Clip) -> Iterator[Wave]:
            samples, sample_rate = probe(path := files.of(clip))
            if not row.is_voice and abs(samples / sample_rate - clip.seconds) > LENGTH_TOLERANCE:
                raise MetricError(f"{path} lasts {samples / sample_rate:.2f} s, and its recording {clip.seconds:.2f}")
            return read_pieces(path, row.sample_rate)

        if row.is_voice:
            self._text_to_speech(row, read)
        else:
            self.copy_synthesis(row, lambda _, clip: read(clip))
            row.speed = None
        return row

    def model(self, row: Row, model: Vocoder | Voice) -> None:
        def synthesize(pieces: Iterator[Wave], clip: Clip) -> Iterator[Wave]:
            if isinstance(model, Vocoder):
                return model.stream(pieces)
            return model.convert_stream(pieces, _choose(clip.speaker, model.speakers, "speaker"))

        if isinstance(model, Voice) and not model.resynthesises:
            warn(f"{row.name} only speaks: its file lacks the posterior encoder, so copy synthesis is not scored.")
        else:
            with LiveTensors() as tensors:  # 300 frames fill a chunk. This also warms up the device
                speaker = model.speakers[0] if isinstance(model, Voice) and model.speakers else ""
                silence = Clip(Path(), "", 0, row.sample_rate, speaker=speaker)
                list(synthesize(iter([np.zeros(300 * model.audio.hop, np.float32)]), silence))
            row.peak_mib = tensors.peak / MIB
            if isinstance(model, Vocoder) and (mels := self.mels):
                self.copy_synthesis(row, lambda _, clip: _vocode_given(model, mels.of(clip), clip))
            else:
                self.copy_synthesis(row, synthesize)
        if isinstance(model, Voice):
            self._text_to_speech(row, partial(_speak, model))

    def copy_synthesis(self, row: Row, synthesize: CopySynthesis) -> Row:
        seconds = 0.0
        for index, clip in enumerate(counted(self.clips, row.label)):
            with _trying(row, clip, self.metrics):
                generated = _timed(row, synthesize(_timed(row, clip.read_pieces(row.sample_rate), sign=-1), clip))
                blocks = self._beside_recording(row, clip, generated, _block_size(clip, self.sample_rate))
                aligned = ([real, librosa.util.fix_length(fake, size=len(real))] for real, fake in blocks)
                row.record(clip, measure(self.metrics, self._pairs(row, index, aligned)))
                seconds += clip.seconds
        row.speed = seconds / row.synthesis_seconds if seconds else None
        return row

    def _text_to_speech(self, row: Row, speak: Callable[[Clip], Iterator[Wave]]) -> None:
        metrics = {f"tts_{name}": metric for name, metric in self.metrics.items() if name in UNALIGNED}
        names = [*metrics, "wer", "cer"] if self.transcriber else metrics
        for index, clip in enumerate(counted(self.clips, row.label)):
            with _trying(row, clip, names):
                blocks = self._beside_recording(row, clip, speak(clip), BLOCK_SECONDS * self.sample_rate)
                start = next(self._pairs(row, index, blocks, ", from the text"))
                row.record(clip, measure(metrics, [start]))
                if self.transcriber:  # unlike the metrics, it hears all of the speech
                    row.record(clip, self.transcriber.score(speak(clip), row.sample_rate, clip.text, clip.language))

    def _beside_recording(self, row: Row, clip: Clip, generated: Iterator[Wave], size: int) -> Iterator[list[Wave]]:
        real = in_blocks(clip.read_pieces(self.sample_rate), size)
        fake = in_blocks(resampled(generated, row.sample_rate, self.sample_rate), size)
        return map(list, zip(real, fake, strict=False))

    def _pairs(self, row: Row, index: int, blocks: Iterable[list[Wave]], remark: str = "") -> Iterator[Pair]:
        """Each block ends with the waveform to score. The start of the first is kept for the report."""
        for number, waves in enumerate(blocks):
            if not np.isfinite(waves[-1]).all():
                raise MetricError("the model gave NaN or infinite samples")
            if number == 0 and index < self.shown:
                excerpt = waves[-1][: SHOWN_SECONDS * self.sample_rate].copy()
                row.excerpts.setdefault(index, {})[row.label + remark] = excerpt
            yield Pair(waves, self.sample_rate)


def _timed(row: Row, pieces: Iterator[Wave], sign: int = 1) -> Iterator[Wave]:
    """Add the time spent inside the iterator to the row's. `sign=-1` subtracts the time of an inner iterator."""
    start = perf_counter()
    for piece in pieces:
        row.synthesis_seconds += sign * (perf_counter() - start)
        yield piece
        start = perf_counter()


@contextmanager
def _trying(row: Row, clip: Clip, metrics: Iterable[str]) -> Iterator[None]:
    """Record an error in the block as a failure of these metrics on this clip, and go on."""
    try:
        yield
    except (MetricError, TenutoError) as error:
        row.record(clip, dict.fromkeys(metrics, str(error).removeprefix(f"{clip.path}: ").rstrip(".")))


def _block_size(clip: Clip, sample_rate: int) -> int:
    blocks = math.ceil(clip.seconds / BLOCK_SECONDS)
    return math.ceil(clip.seconds * sample_rate / blocks) + 8  # resampling may add a few samples


def _vocode_given(vocoder: Vocoder, path: Path, clip: Clip) -> Iterator[Wave]:
    seconds = open_mel(path, vocoder.audio.bands).shape[1] * vocoder.audio.hop / vocoder.sample_rate
    if abs(seconds - clip.seconds) > LENGTH_TOLERANCE:
        raise MetricError(f"{path} makes {seconds:.2f} s, not {clip.seconds:.2f}; it must be teacher-forced")
    return vocode_file(vocoder, path)


def _speak(voice: Voice, clip: Clip) -> Iterator[Wave]:
    if voice.text.symbols == "phonemes":
        raise MetricError("this voice reads phonemes, not words")
    speaker = _choose(clip.speaker, voice.speakers, "speaker")
    language = _choose(clip.language, voice.languages, "language") if clip.language else None
    return voice.stream(clip.text, speaker=speaker, language=language)


def _choose(name: str, names: list[str], kind: str) -> str | None:
    """A voice with one speaker or language uses it for every clip."""
    if len(names) > 1 and not name:
        raise MetricError(f"the voice has several {kind}s and the clip names none; write --data PATH,{kind}=NAME")
    return name if len(names) > 1 else None


def _griffin_lim(sample_rate: int, pieces: Iterable[Wave], clip: Clip) -> Iterator[Wave]:
    """The baseline: from an 80-band mel, by 32 iterations of fast Griffin-Lim (Perraudin et al., 2013)."""
    audio = measuring_spec(sample_rate)
    for wave in in_blocks(pieces, _block_size(clip, sample_rate)):
        padded = np.pad(wave, (0, max(audio.n_fft - len(wave), 0)))
        mel = librosa.feature.melspectrogram(
            y=padded, sr=sample_rate, n_fft=audio.n_fft, hop_length=audio.hop, n_mels=audio.bands, power=1
        )
        magnitudes = librosa.feature.inverse.mel_to_stft(mel, sr=sample_rate, n_fft=audio.n_fft, power=1)
        yield librosa.griffinlim(magnitudes, hop_length=audio.hop, length=len(padded), random_state=0)[: len(wave)]
