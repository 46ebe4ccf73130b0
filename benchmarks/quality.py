"""How well short runs on a CPU learn, and whether the metrics that score them behave."""

from contextlib import suppress
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import common
import librosa
import numpy as np
import torch
from common import JOHN, MISSED, SENTENCES, Rows, logged, read_clip, run_tenuto, target

import tenuto
from tenuto.config.recipes import load_recipe
from tenuto.data.audio import Wave, write_pieces
from tenuto.data.corpus import recordings, scan
from tenuto.evaluation.asr import Transcriber
from tenuto.evaluation.evaluate import evaluate
from tenuto.evaluation.metrics import MetricError, Pair, available_metrics

SAMPLE_RATE = 22050
NARROW_CHANNELS = {
    "hifigan_v1": 64,
    "hifigan_v2": 32,
    "hifigan_v3": 64,
    "hifigan_16k": 64,
    "bigvgan_base": 64,
    "bigvgan_large": 128,
    "bigvgan_v2": 128,
    "vocos": 64,
    "apnet": 32,
}


def vocoder(data: Path, time: str = "10m") -> Rows:
    """Train `vocoder_small`, and score it on every fourth clip beside its network alone and beside Griffin-Lim.

    The targets are to beat Griffin-Lim in mel L1, STOI and PESQ, and a mel L1 of 0.25 for the network alone.
    """
    with TemporaryDirectory() as scratch:
        run, validation = Path(scratch, "run"), Path(scratch, "validation")
        validation.mkdir()
        for clip in islice(scan([recordings(data)]), 0, None, 4):
            (validation / clip.path.name).symlink_to(clip.path.resolve())
        run_tenuto("train", "vocoder_small", "--data", data, "--validation", validation, "--out", run, "--time", time)
        results = evaluate([str(run)], [str(validation)], None, "none", "cpu", False, refine=True).to_dict()
        steps, adversarial = logged(run, "val/mel")[-1]["step"], logged(run, "loss/adversarial")
    since = f"adversarial by step {adversarial[0]['step']:,}" if adversarial else f"none adversarial: {MISSED}"
    yield {"Metric": "training steps", "`vocoder_small`": f"{steps:,}, {since}"}
    scores = [model["metrics"] for model in results["models"][-3:]]
    for name in scores[0]:
        alone, ours, griffin_lim = (each[name]["mean"] for each in scores)
        if name == "mel_l1":
            ours, alone = target(ours, round(griffin_lim, 3)), target(alone, 0.25)
        elif name in ("stoi", "pesq"):
            ours = target(ours, at_least=round(griffin_lim, 3))
        row = {"Metric": f"`{name}`", "`vocoder_small`": ours, "Its network alone": alone, "Griffin-Lim": griffin_lim}
        yield row | {"_intervals": [each[name] for each in scores]}


def recipes(data: Path, names: tuple[str, ...] = tuple(NARROW_CHANNELS), steps: int = 100) -> Rows:
    """Each published vocoder recipe takes two steps at full size. With narrow networks, it must then learn."""
    for name in names:
        config = load_recipe(name)
        narrow = [f"discriminators.{each}.width=0.06" for each in config.discriminators.enabled]
        narrow += [f"model.channels={NARROW_CHANNELS[name]}", f"data.segment={4096 - 4096 % config.audio.hop}"]
        with TemporaryDirectory() as scratch:
            short, full, small = (Path(scratch, each) for each in ("short.wav", "full", "small"))
            write_pieces(short, common.looped_speech(data, 0.5, SAMPLE_RATE), SAMPLE_RATE)
            options = ["--validation", short, "--batch-size", 1, "--steps", 2, "train.log_every=1"]
            run_tenuto("train", name, "--data", data, "--out", full, *options)
            run_tenuto("train", name, "--data", data, "--out", small, "--batch-size", 2, "--steps", steps, *narrow)
            taken = sum(not line["skipped"] for line in logged(full, "loss/adversarial"))
            first, *_, last = (line["val/mel"] for line in logged(small, "val/mel"))
        yield {
            "Recipe": f"`{name}`",
            "Steps at full size": target(taken, at_least=2),
            "Narrow: `val/mel` before": first,
            f"After {steps} steps": target(last, round(0.9 * first, 2)),
        }


def _pitch_and_timbre(waves: list[Wave]) -> tuple[float, Wave]:
    """The median pitch in Hz, and the mean MFCCs of the voiced frames without the first, which is their level."""
    wave = np.concatenate(waves)
    pitch = librosa.pyin(wave, fmin=60, fmax=500, sr=SAMPLE_RATE)[0]
    return float(np.nanmedian(pitch)), librosa.feature.mfcc(y=wave, sr=SAMPLE_RATE)[1:, ~np.isnan(pitch)].mean(1)


def finetune(data: Path, whisper: str = "openai/whisper-base", overrides: tuple[str, ...] = ()) -> Rows:
    """Fine-tune Piper's john voice from its ONNX file on another speaker, and compare both with her recordings.

    The targets are at most 10 more points of word errors than the base, and half its distance in timbre.
    """
    real = [read_clip(clip, SAMPLE_RATE) for clip in islice(scan([recordings(data)]), 16)]
    (pitch, timbre), transcriber = _pitch_and_timbre(real[::2]), Transcriber(whisper, torch.device("cpu"))

    def score(model: str | Path) -> tuple[float, float, float]:
        voice = tenuto.load(model, "cpu")
        assert isinstance(voice, tenuto.Voice)
        waves = [voice.say(text) for text in SENTENCES]
        pairs = zip(SENTENCES, (transcriber.transcribe([wave], SAMPLE_RATE, "en") for wave in waves), strict=True)
        rates, words = np.transpose([transcriber.error_rates(*pair, "en")["wer"] for pair in pairs])
        own_pitch, own_timbre = _pitch_and_timbre(waves)
        return own_pitch, float(np.linalg.norm(own_timbre - timbre)), float(100 * np.average(rates, weights=words))

    columns = ("Speech", "Median pitch, Hz", "Distance in timbre", "Word errors, %")
    among_recordings = float(np.linalg.norm(_pitch_and_timbre(real[1::2])[1] - timbre))
    yield dict(zip(columns, ("the recordings", pitch, among_recordings, ""), strict=True))
    base = score(JOHN)
    yield dict(zip(columns, ("john", *base), strict=True))
    with TemporaryDirectory() as run:
        run_tenuto("train", "vits_medium_gentle", "--from", JOHN, "--data", data, "--out", run, *overrides)
        tuned_pitch, distance, errors = score(run)
    checked = target(distance, round(base[1] / 2, 1)), target(errors, round(base[2] + 10, 1))
    yield dict(zip(columns, ("fine-tuned", tuned_pitch, *checked), strict=True))


def noise(data: Path, clips: int = 4) -> Rows:
    """Every metric of `tenuto eval` on speech with white noise. Each must get worse as the noise gets louder."""
    levels = {"Clean": np.inf} | {f"{decibels} dB": decibels for decibels in (40, 30, 20, 10, 0)}
    metrics = {name: metric for name, metric in available_metrics().items() if name != "median_pitch"}
    rng = np.random.default_rng(0)
    scores = np.full((len(metrics), len(levels), clips), np.nan)
    for index, clip in enumerate(islice(scan([recordings(data)]), clips)):
        wave = read_clip(clip, SAMPLE_RATE)
        white = rng.standard_normal(len(wave), np.float32) * wave.std()
        for column, decibels in enumerate(levels.values()):
            pair = Pair(np.stack([wave, wave + white * 10 ** (-decibels / 20)]), SAMPLE_RATE)
            for row, metric in enumerate(metrics.values()):
                with suppress(MetricError):  # the mean is then NaN, which misses the target
                    scores[row, column, index] = metric(pair)
    for name, means in zip(metrics, scores.mean(-1), strict=True):
        worsens = "yes" if (np.diff(np.abs(means - means[0])) > 0).all() else MISSED
        yield {"Metric": f"`{name}`", **dict(zip(levels, means.tolist(), strict=True)), "Always worse": worsens}


if __name__ == "__main__":
    common.main(__doc__, vocoder, recipes, finetune, noise)
