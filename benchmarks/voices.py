"""How well voices learn, from scratch and from a published one, on sentences that are not in their corpus."""

import shutil
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from itertools import pairwise, product
from pathlib import Path

import common
import numpy as np
import torch
from common import JOHN, LJSPEECH, RUNS, SENTENCES, Row, Rows, effort, read_clip, run_tenuto, target, trained

from tenuto.checkpoints.reader import read_model
from tenuto.data.audio import Wave
from tenuto.data.clips.scanning import recordings, scan
from tenuto.dsp import AudioSpec
from tenuto.evaluation.asr import Transcriber
from tenuto.evaluation.metrics import speaker_embedding
from tenuto.evaluation.results import mean
from tenuto.export.write import export
from tenuto.mos import MOSPredictor
from tenuto.staging.advice import measure

SAMPLE_RATE = 22050
CLIPS, FIRSTS = 200, (0, 300, 600)  # sets of ten minutes, by their first lines in the list
HELD_OUT, REFERENCE_CLIPS = 48, 16
COMPARED = slice(-2 * REFERENCE_CLIPS, -REFERENCE_CLIPS)  # the clips that are scored as "the recordings"
MINUTES, SEEDS, WHISPER = (15, 30, 60), (1, 2, 3), "openai/whisper-base"
LARGER = "model.channels=192", "model.prior_blocks=7", "model.decoder.channels=192"
DUTCH = (common.ROOT / "benchmarks" / "sentences_nl.txt").read_text(encoding="utf-8").splitlines()


class Scorer:
    """Compares speech with the last clips of the corpus, on which no run trains."""

    def __init__(self, data: Path, language: str, whisper: str) -> None:
        lines = (data / "metadata.csv").read_text(encoding="utf-8").splitlines()[-HELD_OUT:]
        clips = {clip.path.stem: clip for clip in scan([recordings(data)])}
        self.texts = [line.split("|")[-1] for line in lines]
        self.waves = [read_clip(clips[line.split("|")[0]], SAMPLE_RATE) for line in lines]
        spread = (torch.from_numpy(read_clip(clip, SAMPLE_RATE)) for clip in list(clips.values())[::10])
        self.pitch = measure(spread, AudioSpec()).pitch  # a few consecutive clips can be far from the speaker's
        self.reference = _embedding(self.waves[-REFERENCE_CLIPS:])
        self.language, self.mos, self.transcriber = language, MOSPredictor(), Transcriber(whisper, torch.device("cpu"))
        self.sentences = DUTCH if language == "nl" else SENTENCES

    def word_errors(self, waves: list[Wave], texts: list[str]) -> float:
        heard = (self.transcriber.transcribe([wave], SAMPLE_RATE, self.language) for wave in waves)
        pairs = zip(texts, heard, strict=True)
        return 100 * mean([self.transcriber.error_rates(*pair, self.language)["wer"] for pair in pairs])

    def score(self, waves: list[Wave], texts: list[str]) -> Row:
        return {
            "Similarity": float(_embedding(waves) @ self.reference),
            "MOS": float(np.mean([self.mos(wave, SAMPLE_RATE) for wave in waves])),
            "Word errors, %": self.word_errors(waves, texts),
            "Pitch, Hz": measure(map(torch.from_numpy, waves), AudioSpec()).pitch,
        }

    def recordings(self) -> Row:
        return self.score(self.waves[COMPARED], self.texts[COMPARED]) | {"Pitch, Hz": self.pitch, "Rate": 1.0}

    def voice(self, model: str | Path, blend: float | None = None, speaker: str | None = None) -> Row:
        """The rate is measured on the recordings' own texts, as their speech's length over the voice's."""
        say = partial(common.load_voice(model, blend).say, speaker=speaker)
        pairs = zip(self.waves[COMPARED], self.texts[COMPARED], strict=True)
        recorded, spoken = np.sum([(_speech_length(wave), _speech_length(say(text))) for wave, text in pairs], 0)
        return self.score([say(text) for text in self.sentences], self.sentences) | {"Rate": recorded / spoken}

    def piper(self, model: Path) -> Row:
        if not (exported := model.with_suffix(".onnx")).exists():
            export(str(model), exported)
        voice = import_module("piper").PiperVoice.load(exported)
        waves = [
            np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(text)]) for text in self.sentences
        ]
        return self.score(waves, self.sentences)


def _embedding(waves: list[Wave]) -> Wave:
    """The mean of Resemblyzer's embeddings, at unit length. Every clip is first brought to one level."""
    total = np.sum([speaker_embedding(0.05 * wave / wave.std(), SAMPLE_RATE) for wave in waves], 0)
    embedding: Wave = total / np.linalg.norm(total)
    return embedding


def _speech_length(wave: Wave) -> int:
    """Samples from the first to the last that is within 25 dB of the peak."""
    return int(np.ptp(np.flatnonzero(np.abs(wave) > np.abs(wave).max() * 10 ** (-25 / 20))))


def training_corpus(data: Path, corpus: Path, first: int = 0, clips: int | None = None) -> Path:
    """A corpus of `clips` lines of the list, from line `first`. It never has the scorer's clips."""
    corpus.mkdir(parents=True, exist_ok=True)
    lines = (data / "metadata.csv").read_text(encoding="utf-8").splitlines()[:-HELD_OUT]
    (corpus / "metadata.csv").write_text("\n".join(lines[first:][:clips]), encoding="utf-8")
    if not (corpus / "wavs").exists():
        (corpus / "wavs").symlink_to((data / "wavs").resolve())
    return corpus


def _finetune(data: Path, run: Path, base: str, first: int, clips: int | None, *overrides: str) -> Path:
    corpus = training_corpus(data, run.with_name(f"{run.name}_corpus"), first, clips)
    return trained(run, "vits_finetune", "--from", base, "--data", corpus, *overrides)


def _quick(run: Path, minutes: tuple[int, ...], *arguments: object) -> Iterator[tuple[Path, Row]]:
    """Train `vits_quick`, and keep its checkpoint after each of these times. One that is there already is reused."""
    for before, total in pairwise([0, *minutes]):
        if not (kept := run.with_name(f"{run.name}_{total}m.pt")).exists():
            time = f"{total - before}m"
            run_tenuto("train", "vits_quick", *arguments, "--out", run, "--time", time, "--steps", 10**6)
            shutil.copyfile(run / "checkpoints" / "final.pt", kept)
        progress = read_model(kept).progress
        yield kept, {"Steps": progress and progress.step, "Minutes": total}


def _english(data: Path, runs: Path, seed: int) -> tuple[str, ...]:
    return "--data", f"{training_corpus(data, runs / 'english_corpus')},language=en-us", f"train.seed={seed}"


def english(
    data: Path,
    runs: Path = RUNS,
    minutes: tuple[int, ...] = MINUTES,
    longer: tuple[int, ...] = (150,),
    seeds: tuple[int, ...] = SEEDS,
    whisper: str = WHISPER,
) -> Rows:
    """Train `vits_quick` on an English corpus in LJ Speech's layout. The targets are for an hour on two cores.

    The first seed's run continues, and is scored at the total minutes in `longer`. Its last checkpoint is exported.
    """
    scorer = Scorer(data, "en", whisper)
    yield {"Speech": "the recordings", **scorer.recordings()}
    for seed in seeds:
        for kept, spent in _quick(runs / f"english_{seed}", minutes, *_english(data, runs, seed)):
            scores = scorer.voice(kept)
            if spent["Minutes"] == minutes[-1]:
                scores = _checked(scores, similarity=0.94, mos=4.1, word_errors=4)
            yield {"Speech": f"seed {seed}", **scores, **spent}
    run = runs / f"english_{seeds[0]}"
    for kept, spent in _quick(run, (*minutes, *longer), *_english(data, runs, seeds[0])):
        if spent["Minutes"] in longer:
            yield {"Speech": f"seed {seeds[0]}, continued", **scorer.voice(kept), **spent}
    yield {"Speech": "its export, in piper-tts", **scorer.piper(kept)}


def larger(
    data: Path, runs: Path = RUNS, minutes: int = MINUTES[0], sizes: tuple[str, ...] = LARGER, whisper: str = WHISPER
) -> Rows:
    """Train a larger `vits_quick` for as many steps as the first seed of `english` takes in `minutes`."""
    scorer, options = Scorer(data, "en", whisper), _english(data, runs, 1)
    [(kept, spent)] = _quick(runs / "english_1", (minutes,), *options)
    steps = spent["Steps"]
    large = trained(runs / "english_larger", "vits_quick", *options, *sizes, "--steps", steps)
    for size, run, model in (("the recipe's", runs / "english_1", kept), (" ".join(sizes), large, large)):
        validation = [line for line in common.logged(run, "val/mel") if line["step"] <= steps][-1]
        spent = effort(run, steps) | {"Steps": steps}
        yield {"Size": size, **scorer.voice(model), "val/mel": validation["val/mel"], **spent}


def dutch(
    data: Path, runs: Path = RUNS, minutes: int = 60, seeds: tuple[int, ...] = SEEDS, whisper: str = WHISPER
) -> Rows:
    """Train `vits_quick` on a Dutch corpus. Its word errors should be within 5 points of the recordings'.

    Whisper's errors in Dutch depend much on the text. So the voice also says the texts of all the held-out recordings.
    """
    scorer, corpus = Scorer(data, "nl", whisper), training_corpus(data, runs / "dutch_corpus")
    same_text = "On the recordings' texts, %"
    recorded = scorer.word_errors(scorer.waves, scorer.texts)
    limit = round(recorded + 5, 1)
    yield {"Speech": "the recordings", **scorer.recordings(), "Word errors, %": "", same_text: recorded}
    for seed in seeds:
        options = "--data", f"{corpus},language=nl", f"train.seed={seed}"
        [(kept, spent)] = _quick(runs / f"dutch_{seed}", (minutes,), *options)
        scores = _checked(scorer.voice(kept), similarity=0.94, mos=3.5, word_errors=limit)
        spoken = list(map(common.load_voice(kept).say, scorer.texts))
        scores[same_text] = target(scorer.word_errors(spoken, scorer.texts), limit)
        yield {"Speech": f"`vits_quick`, seed {seed}", **scores, **spent}


def two_languages(
    english: Path,
    dutch: Path,
    runs: Path = RUNS,
    minutes: int = 60,
    seeds: tuple[int, ...] = SEEDS,
    whisper: str = WHISPER,
) -> Rows:
    """Train one `vits_quick` on both corpora, and score each speaker in their own language."""
    corpora = {"en-us": english, "nl": dutch}
    sources = [
        f"--data={training_corpus(data, runs / f'{language}_corpus')},speaker={data.name},language={language}"
        for language, data in corpora.items()
    ]
    scorers = {data.name: Scorer(data, language, whisper) for language, data in corpora.items()}
    for seed in seeds:
        options = *sources, "data.balance=speaker", f"train.seed={seed}"
        [(kept, spent)] = _quick(runs / f"two_languages_{seed}", (minutes,), *options)
        for speaker, scorer in scorers.items():
            yield {"Speech": f"`{speaker}`, seed {seed}", **scorer.voice(kept, speaker=speaker), **spent}


def ten_minutes(
    data: Path,
    base: Path,
    runs: Path = RUNS,
    minutes: int = 12,
    firsts: tuple[int, ...] = FIRSTS,
    whisper: str = WHISPER,
) -> Rows:
    """Train `vits_quick` on the clips of `same_language`, from scratch and from another speaker's voice."""
    scorer = Scorer(data, "en", whisper)
    for seed, first in enumerate(firsts, 1):
        corpus = training_corpus(data, runs / f"voice_{first}_corpus", first, CLIPS)
        options = "--data", f"{corpus},language=en-us", f"train.seed={seed}"
        for origin, start in (("scratch", []), ("base", ["--from", base])):
            [(kept, spent)] = _quick(runs / f"from_{origin}_{first}", (minutes,), *options, *start)
            yield {"Speech": f"clips {first + 1} to {first + CLIPS}", "From": origin, **scorer.voice(kept), **spent}


def _checked(scores: Row, similarity: float, mos: float, word_errors: float) -> Row:
    return scores | {
        "Similarity": target(scores["Similarity"], at_least=similarity),
        "MOS": target(scores["MOS"], at_least=mos),
        "Word errors, %": target(scores["Word errors, %"], word_errors),
    }


def same_language(data: Path, runs: Path = RUNS, firsts: tuple[int, ...] = FIRSTS, whisper: str = WHISPER) -> Rows:
    """Take Piper's ljspeech voice to several sets of 200 clips of an English corpus, each with another seed."""
    scorer = Scorer(data, "en", whisper)
    yield {"Speech": "the recordings", **scorer.recordings()}
    yield {"Speech": "the base", **(base := scorer.voice(LJSPEECH))}
    for seed, first in enumerate(firsts, 1):
        run = _finetune(data, runs / f"voice_{first}", LJSPEECH, first, CLIPS, f"train.seed={seed}")
        scores = scorer.voice(run)
        checked = _checked(scores, similarity=0.91, mos=4.2, word_errors=round(base["Word errors, %"] + 2, 1))
        checked["Pitch, Hz"] = target(scores["Pitch, Hz"], round(1.05 * scorer.pitch), round(0.95 * scorer.pitch))
        checked["Rate"] = target(scores["Rate"], 1.1, 0.9)
        yield {"Speech": f"tuned on clips {first + 1} to {first + CLIPS}", **checked, **effort(run)}
    yield {"Speech": "the last, exported and spoken by piper-tts", **scorer.piper(run)}


def new_language(data: Path, runs: Path = RUNS, whisper: str = WHISPER) -> Rows:
    """Take Piper's English john voice to a Dutch corpus. The targets: similarity +0.1, MOS within 0.4 of the corpus."""
    scorer, run = Scorer(data, "nl", whisper), _finetune(data, runs / "voice_nl", JOHN, 0, None, "text.language=nl")
    yield {"Speech": "the recordings", **(recorded := scorer.recordings())}
    yield {"Speech": "the base, given Dutch phonemes", **(base := scorer.voice(run, 0))}
    scores = scorer.voice(run)
    checked = {
        "Similarity": target(scores["Similarity"], at_least=round(base["Similarity"] + 0.1, 2)),
        "MOS": target(scores["MOS"], at_least=round(recorded["MOS"] - 0.4, 2)),
    }
    yield {"Speech": "tuned", **scores, **checked, **effort(run)}


def numbers(model: str = LJSPEECH, whisper: str = WHISPER, seeds: int = 1) -> Rows:
    """Say sentences with numbers, prices, times, units and abbreviations, as they are written and in words.

    Whisper may write either "5 km" or "5 kilometers", so each transcript is compared with the nearer of the two forms.
    """
    lines = (common.ROOT / "benchmarks" / "numbers.txt").read_text(encoding="utf-8").splitlines()
    written, in_words = zip(*(line.split("|") for line in lines), strict=True)
    voice, transcriber, limit = common.load_voice(model), Transcriber(whisper, torch.device("cpu")), None
    for name, texts in (("in words", in_words), ("as written", written)):
        scores = []
        for seed, (text, *forms) in product(range(seeds), zip(texts, written, in_words, strict=True)):
            heard = transcriber.transcribe([voice.say(text, seed=seed)], SAMPLE_RATE, "en")
            scores.append(min(transcriber.error_rates(form, heard, "en")["wer"] for form in forms))
        errors = 100 * mean(scores)
        yield {"Text": name, "Word errors, %": errors if limit is None else target(errors, limit)}
        limit = round(errors + 2, 1)


if __name__ == "__main__":
    common.main(__doc__, english, larger, dutch, two_languages, ten_minutes, same_language, new_language, numbers)
