"""Whether a voice from recordings as people make them is as good as one from the same recordings tidied by hand."""

from pathlib import Path

import common
import numpy as np
import soundfile
import soxr
import torch
from common import RUNS, Row, Rows, read_clip, target, trained
from scipy.signal import lfilter
from voices import DUTCH, HELD_OUT, SAMPLE_RATE, WHISPER, Scorer, training_corpus

from tenuto.data.audio import Wave, write_pieces
from tenuto.data.clips.scanning import recordings, scan
from tenuto.dsp import STFT, AudioSpec
from tenuto.pitch import PITCH_RANGE, track_pitch

STEPS = 1500
SESSION_GAINS = (4, -4, -12)  # dB
NOISE, SWAPPED = -35, 0.05  # dB below the speech, and the fraction of the transcripts
UNSCORED = "train.mos=false", "train.seed=1"


def _speech(model: Path, texts: list[str]) -> list[Wave]:
    return list(map(common.load_voice(model).say, texts))


def _silence(wave: Wave) -> float:
    """The seconds before the first and after the last 10 ms that are within 40 dB of the loudest."""
    hop = SAMPLE_RATE // 100
    power = np.square(wave[: len(wave) // hop * hop]).reshape(-1, hop).mean(1)
    return float(len(power) - np.ptp(np.flatnonzero(power > power.max() / 1e4)) - 1) / 100


def _pitches(wave: Wave, audio: AudioSpec) -> Wave:
    """Of the voiced frames, in Hz."""
    pitch, confidence = track_pitch(torch.from_numpy(wave)[None], STFT(audio), *PITCH_RANGE)
    return pitch[confidence > 0.5].numpy()


def _question_rise(model: Path) -> float:
    """The semitones by which the last 0.12 s of voiced speech is higher if a sentence ends with a question mark."""
    ends = []
    for mark in "?.":
        waves = _speech(model, [sentence[:-1] + mark for sentence in DUTCH])
        ends.append([np.median(_pitches(wave, AudioSpec())[-10:]) for wave in waves])
    return float(np.mean(12 * np.log2(np.divide(ends[0], ends[1]))))


def _scores(scorer: Scorer, model: Path, texts: list[str], tidy: Row | None = None) -> Row:
    """With the scores of the `tidy` corpus's voice, the targets follow from those."""
    waves = _speech(model, texts)
    scores = scorer.score(waves, texts) | {"Silence, s": float(np.mean(list(map(_silence, waves))))}
    if tidy:
        scores["MOS"] = target(scores["MOS"], at_least=round(tidy["MOS"] - 0.05, 2))
        scores["Word errors, %"] = target(scores["Word errors, %"], round(tidy["Word errors, %"] + 2, 1))
        scores["Silence, s"] = target(scores["Silence, s"], 0.35)
    return scores


def _left_out(run: Path) -> list[str]:
    listing = run / "left_out.txt"
    lines = listing.read_text(encoding="utf-8").splitlines() if listing.exists() else []
    return [Path(line.split(": ")[0]).stem for line in lines]


def _spoil(data: Path, corpus: Path) -> set[str]:
    """Add noisy silence and a click, change the level by session, and swap transcripts. Return the swapped clips."""
    rows = [line.split("|") for line in (data / "metadata.csv").read_text(encoding="utf-8").splitlines()[:-HELD_OUT]]
    clips = {clip.path.stem: clip for clip in scan([recordings(data)])}
    random = np.random.default_rng(0)
    for index, (name, _) in enumerate(rows):
        rate = clips[name].sample_rate
        wave = read_clip(clips[name], rate)
        ends = [lfilter([1], [1, -0.9], random.standard_normal(int(rate * random.uniform(0.5, 2)))) for _ in range(2)]
        before, after = (noise * wave.std() / noise.std() * 10 ** (NOISE / 20) for noise in ends)
        after[-rate // 10 :][:200] += np.abs(wave).max() * np.exp(-np.arange(200) / 40) * np.cos(np.arange(200))
        gain = 10 ** (SESSION_GAINS[index * len(SESSION_GAINS) // len(rows)] / 20)
        write_pieces(corpus / f"{name}.wav", [(gain * np.concatenate([before, wave, after])).astype(np.float32)], rate)
    pairs = random.permutation(len(rows))[: 2 * round(SWAPPED * len(rows) / 2)].reshape(-1, 2)
    for first, second in pairs:
        rows[first][1], rows[second][1] = rows[second][1], rows[first][1]
    (corpus / "metadata.csv").write_text("\n".join(map("|".join, rows)), encoding="utf-8")
    return {rows[index][0] for index in pairs.ravel()}


def spoiled(data: Path, runs: Path = RUNS, steps: int = STEPS, whisper: str = WHISPER) -> Rows:
    """Train `vits_quick` on a Dutch corpus in LJ Speech's layout, and on a copy that is spoiled as real takes are."""
    scorer = Scorer(data, "nl", whisper)
    corpora = {"clean": training_corpus(data, runs / "clean_corpus"), "spoiled": runs / "spoiled_corpus"}
    swapped, clean = _spoil(data, corpora["spoiled"]), None
    for name, corpus in corpora.items():
        run = trained(runs / name, "vits_quick", "--data", f"{corpus},language=nl", "--steps", steps, *UNSCORED)
        scores = _scores(scorer, run, [*DUTCH, *scorer.texts], clean) | {
            "Questions rise, semitones": _question_rise(run)
        }
        left_out, total = set(_left_out(run)), len(list(corpora["spoiled"].glob("*.wav")))
        if clean:
            rise = "Questions rise, semitones"
            scores[rise] = target(scores[rise], at_least=round(0.9 * clean[rise], 1))
            scores["Swaps left out, %"] = target(100 * len(left_out & swapped) / len(swapped), at_least=90)
            left_out, total = left_out - swapped, total - len(swapped)
        yield {"Corpus": name, **scores, "Good clips left out, %": target(100 * len(left_out) / total, 1)}
        clean = scores


def raw_takes(data: Path, language: str = "de", runs: Path = RUNS, steps: int = STEPS, whisper: str = WHISPER) -> Rows:
    """Train `vits_quick` on a Rhasspy corpus: on its trimmed copies in verified/, and on its raw takes in audio/."""
    tidy = None
    for name in ("verified", "audio"):
        view = runs / f"{name}_source"  # in LJ Speech's layout
        view.mkdir(parents=True, exist_ok=True)
        (view / "metadata.csv").write_bytes((data / "metadata.csv").read_bytes())
        if not (view / "wavs").exists():
            (view / "wavs").symlink_to((data / name).resolve())
        corpus = f"{training_corpus(view, runs / f'{name}_corpus')},language={language}"
        run = trained(runs / name, "vits_quick", "--data", corpus, "--steps", steps, *UNSCORED)
        scorer = Scorer(runs / "verified_source", language, whisper)
        scores = _scores(scorer, run, scorer.texts, tidy)
        yield {"Corpus": "raw takes" if tidy else "trimmed copies", **scores, "Clips left out": len(_left_out(run))}
        tidy = scores


def sample_rates(data: Path, runs: Path = RUNS, rates: tuple[int, ...] = (16000, 44100, 48000)) -> Rows:
    """Slow a Dutch corpus down to a deep voice, and train `vits_quick` for 150 steps with only the rate changed."""
    corpus = runs / "deep_corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    lines = (data / "metadata.csv").read_text(encoding="utf-8").splitlines()[:100]
    clips = {clip.path.stem: clip for clip in scan([recordings(data)])}
    waves = {name: read_clip(clips[name], round(SAMPLE_RATE / 0.65)) for name, _ in (line.split("|") for line in lines)}
    for name, wave in waves.items():
        soundfile.write(corpus / f"{name}.wav", wave, SAMPLE_RATE)
    (corpus / "metadata.csv").write_text("\n".join(lines), encoding="utf-8")
    recorded = float(np.median(_pitches(np.concatenate(list(waves.values())), AudioSpec())))
    yield {"Speech": "the recordings", "Pitch, Hz": recorded}
    for rate in rates:
        options = "--steps", 150, "--batch-size", 4, f"audio.sample_rate={rate}", *UNSCORED
        run = trained(runs / f"deep_{rate}", "vits_quick", "--data", f"{corpus},language=nl", *options)
        spoken = soxr.resample(np.concatenate(_speech(run, DUTCH[:12])), rate, SAMPLE_RATE)
        pitch = float(np.median(_pitches(spoken, AudioSpec())))
        yield {"Speech": f"{rate:,} Hz", "Pitch, Hz": target(pitch, round(1.1 * recorded), round(0.9 * recorded))}


if __name__ == "__main__":
    common.main(__doc__, spoiled, raw_takes, sample_rates)
