"""How well short runs on a CPU learn, and whether the metrics that score them behave."""

from contextlib import suppress
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import common
import numpy as np
from common import MISSED, RUNS, Row, Rows, effort, logged, read_clip, run_tenuto, target, trained

from tenuto.checkpoints.upstream.source import BUILTIN
from tenuto.config.recipes import load_recipe
from tenuto.data.audio import write_pieces
from tenuto.data.clips.scanning import recordings, scan
from tenuto.evaluation.evaluate import evaluate
from tenuto.evaluation.metrics import MetricError, Pair, available_metrics
from tenuto.evaluation.report import to_json

SAMPLE_RATE = 22050
COPY = {"mos": "MOS", "pesq": "PESQ", "mel_l1": "Mel L1", "speaker_similarity": "Similarity"}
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


def held_out(data: Path, folder: Path) -> Path:
    """Link 16 clips, evenly spaced, into a new folder. Training leaves out the clips that validation has."""
    folder.mkdir(parents=True, exist_ok=True)
    clips = scan([recordings(data)])
    for clip in islice(islice(clips, 6, None, len(clips) // 16), 16):
        if not (link := folder / clip.path.name).exists():
            link.symlink_to(clip.path.resolve())
    return folder


def evaluated(systems: list[str], clips: Path, device: str = "cpu") -> list[Row]:
    """The results of `tenuto eval` for the recordings, for each system, and last for Griffin-Lim."""
    results = to_json(evaluate(systems, [str(clips)], None, "none", device, False))
    return [results["recordings"], *results["models"]]


def pesq_and_mos(result: Row) -> Row:
    return {name.upper(): result["metrics"][name]["mean"] for name in ("pesq", "mos") if name in result["metrics"]}


def _copy_scores(models: list[str | Path], validation: Path) -> tuple[float, list[dict[str, float]]]:
    """The recordings' MOS, and the scores of each model."""
    models = [final if (final := Path(model, "checkpoints/final.pt")).exists() else model for model in models]
    recorded, *results, _ = evaluated(list(map(str, models)), validation)
    scores = [{title: result["metrics"][name]["mean"] for name, title in COPY.items()} for result in results]
    return recorded["metrics"]["mos"]["mean"], scores


def adapt(data: Path, base: Path, runs: Path = RUNS, time: str = "60m") -> Rows:
    """Adapt a vocoder with `vocoder_finetune`, and score it on 16 unseen clips. The targets: MOS +0.2, PESQ +0.3."""
    validation = held_out(data, runs / "adapt_clips")
    options = "--from", base, "--data", data, "--validation", validation, "--time", time
    run = trained(runs / "adapt", "vocoder_finetune", *options)
    recorded, (before, after) = _copy_scores([base, run], validation)
    yield {"Audio": "the recordings", "MOS": recorded}
    yield {"Audio": "the base", **before}
    gains = {"MOS": 0.2, "PESQ": 0.3}
    checked = {name: target(after[name], at_least=round(before[name] + gain, 2)) for name, gain in gains.items()}
    yield {"Audio": "`vocoder_finetune`", **after, **checked, **effort(run)}


def new_speaker(data: Path, unheard: Path, other: Path, runs: Path = RUNS) -> Rows:
    """Run `source_filter_finetune`. On 16 unseen clips, the MOS must not fall, and PESQ must rise.

    builtin:vocoder is tuned to `unheard`, and a short run on the one speaker of `other` is tuned to `data`.
    """
    short = "--data", other, "--steps", 1500, "train.mos=false", "data.held_out=0.004"
    bases = {
        f"`{BUILTIN}`": (BUILTIN, unheard),
        "a short run on one speaker": (str(trained(runs / "one_speaker", "vocoder_quick", *short)), data),
    }
    for index, (label, (base, speaker)) in enumerate(bases.items()):
        validation = held_out(speaker, runs / f"speaker_{index}_clips")
        options = "--from", base, "--data", speaker, "--validation", validation, "train.mos=false"
        run = trained(runs / f"speaker_{index}", "source_filter_finetune", *options)
        recorded, (before, after) = _copy_scores([base, run], validation)
        checked = {name: target(after[name], at_least=round(before[name], 3)) for name in ("MOS", "PESQ")}
        yield {"Audio": "the new speaker's recordings", "MOS": recorded}
        yield {"Audio": label, **before}
        yield {"Audio": "that, tuned", **after, **checked, **effort(run)}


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
    common.main(__doc__, adapt, new_speaker, recipes, noise)
