"""How well short runs on a CPU learn, and whether the metrics that score them behave."""

from contextlib import suppress
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import common
import numpy as np
from common import MISSED, RUNS, Rows, effort, logged, read_clip, run_tenuto, target, trained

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


def _copy_scores(models: list[str | Path], validation: Path) -> tuple[float, list[dict[str, float]]]:
    """The recordings' MOS, and the scores of each model and then of Griffin-Lim."""
    models = [final if (final := Path(model, "checkpoints/final.pt")).exists() else model for model in models]
    results = to_json(evaluate(list(map(str, models)), [str(validation)], None, "none", "cpu", False))
    scores = [{title: model["metrics"][name]["mean"] for name, title in COPY.items()} for model in results["models"]]
    return results["recordings"]["metrics"]["mos"]["mean"], scores


def vocoder(data: Path, peer: Path, runs: Path = RUNS, time: str = "30m") -> Rows:
    """Train `vocoder_quick` with and without its discriminators, and score both beside a released vocoder, `peer`.

    The targets, on 16 unseen clips: MOS 3.7, PESQ 0.2 above Griffin-Lim, and 0.3 of the MOS from the discriminators.
    """
    validation = held_out(data, runs / "vocoder_clips")
    options = "vocoder_quick", "--data", data, "--validation", validation, "--time", time
    run = trained(runs / "vocoder", *options)
    alone = trained(runs / "vocoder_alone", *options, "--steps", 10**6, "discriminators.log_stft=null")
    recorded, (ours, without, released, griffin_lim) = _copy_scores([run, alone, peer], validation)
    yield {"Audio": "the recordings", "MOS": recorded}
    yield {"Audio": "Griffin-Lim", **griffin_lim}
    yield {"Audio": "the released vocoder", **released}
    checked = {
        "MOS": target(ours["MOS"], at_least=3.7),
        "PESQ": target(ours["PESQ"], at_least=round(griffin_lim["PESQ"] + 0.2, 2)),
    }
    yield {"Audio": "`vocoder_quick`", **ours, **checked, **effort(run)}
    mos = target(without["MOS"], round(ours["MOS"] - 0.3, 2))
    yield {"Audio": "the same without discriminators", **without, "MOS": mos, **effort(alone)}


def adapt(data: Path, base: Path, runs: Path = RUNS, time: str = "60m") -> Rows:
    """Adapt a vocoder with `vocoder_finetune`, and score it on 16 unseen clips. The targets: MOS +0.2, PESQ +0.3."""
    validation = held_out(data, runs / "adapt_clips")
    options = "--from", base, "--data", data, "--validation", validation, "--time", time
    run = trained(runs / "adapt", "vocoder_finetune", *options)
    recorded, (before, after, _) = _copy_scores([base, run], validation)
    yield {"Audio": "the recordings", "MOS": recorded}
    yield {"Audio": "the base", **before}
    gains = {"MOS": 0.2, "PESQ": 0.3}
    checked = {name: target(after[name], at_least=round(before[name] + gain, 2)) for name, gain in gains.items()}
    yield {"Audio": "`vocoder_finetune`", **after, **checked, **effort(run)}


def new_speaker(data: Path, other: Path, base: Path, runs: Path = RUNS, time: str = "15m", tuning: str = "5m") -> Rows:
    """The ways to get a vocoder for the speaker of `data`, scored on the same 16 clips as `adapt`.

    `base` is a source-filter vocoder that has heard only the speaker of `other`.
    """
    validation = held_out(data, runs / "adapt_clips")
    ways = {
        "`vocoder_quick` from scratch": ("alone", "vocoder_quick", "--time", time),
        "the same on both speakers": ("both", "vocoder_quick", "--time", time, "--data", other),
        "`vocoder_quick --from` the base": ("quick", "vocoder_quick", "--time", tuning, "--from", base),
        "`vocoder_finetune --from` the base": ("finetune", "vocoder_finetune", "--time", tuning, "--from", base),
    }
    folders = [
        trained(runs / f"speaker_{name}", *options, "--data", data, "--validation", validation)
        for name, *options in ways.values()
    ]
    recorded, (unadapted, *scores, griffin_lim) = _copy_scores([base, *folders], validation)
    yield {"Audio": "the recordings", "MOS": recorded}
    yield {"Audio": "Griffin-Lim", **griffin_lim}
    yield {"Audio": "the base", **unadapted}
    for label, run, row in zip(ways, folders, scores, strict=True):
        yield {"Audio": label, **row, **effort(run)}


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
    common.main(__doc__, vocoder, adapt, new_speaker, recipes, noise)
