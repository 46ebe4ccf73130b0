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
METRIC_TITLES = {"mos": "MOS", "pesq": "PESQ", "speaker_similarity": "Similarity"}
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


def held_out(data: Path, folder: Path, count: int = 16) -> Path:
    """Link clips, evenly spaced, into a new folder. Training leaves out the clips that validation has."""
    folder.mkdir(parents=True, exist_ok=True)
    clips = scan([recordings(data)])
    for clip in islice(islice(clips, 6, None, len(clips) // count), count):
        if not (link := folder / clip.path.name).exists():
            link.symlink_to(clip.path.resolve())
    return folder


def evaluated(systems: list[str], clips: Path, device: str = "cpu") -> Row:
    """What `tenuto eval --json` prints. The last of its models is Griffin-Lim."""
    return to_json(evaluate(systems, [str(clips)], None, "none", device, False))


def pesq_and_mos(result: Row) -> Row:
    """The two columns of a table. The means of all metrics go into the JSON."""
    means = {name: metric["mean"] for name, metric in result["metrics"].items()}
    return {name.upper(): means[name] for name in ("pesq", "mos") if name in means} | {"_metrics": means}


def _finetune_rows(name: str, base: str, data: Path, run: Path, gains: dict[str, float]) -> Rows:
    """Run `vocoder_finetune`, and score its last step on 48 unseen clips. `gains` has each metric's target gain."""
    validation = held_out(data, run.with_name(f"{run.name}_clips"), 48)
    options = "--data", data, "--validation", validation, "train.mos=false", "train.validate_every=3500"
    final = trained(run, "vocoder_finetune", "--from", base, *options) / "checkpoints/final.pt"
    results = evaluated([base, str(final)], validation)
    before, after, _ = (
        {title: each["metrics"][key]["mean"] for key, title in METRIC_TITLES.items()} for each in results["models"]
    )
    for key, gain in gains.items():
        title, (change,) = METRIC_TITLES[key], results["differences"][key]
        after[title] = target(after[title], at_least=round(before[title] + gain, 3))
        after[f"Change in {title}"] = "{:+.2f} [{:+.2f}, {:+.2f}]".format(change["mean"], *change["interval"])
    yield {"Audio": f"`{data.name}`'s recordings", "MOS": results["recordings"]["metrics"]["mos"]["mean"]}
    yield {"Audio": name, **before}
    yield {"Audio": f"the same, tuned to `{data.name}`", **after, **effort(run)}


def adapt(data: Path, base: Path, runs: Path = RUNS) -> Rows:
    """Tune the released HiFi-GAN V2, given as `base`, to a new speaker."""
    yield from _finetune_rows("HiFi-GAN V2", str(base), data, runs / "adapt", {"mos": 0.2, "pesq": 0.3})


def new_speaker(data: Path, unheard: Path, other: Path, runs: Path = RUNS) -> Rows:
    """Train a vocoder briefly on the speaker of `other`, and tune it to `data`. Tune builtin:vocoder to `unheard`."""
    short = "--data", other, "--steps", 1500, "train.mos=false", "data.held_out=0.004"
    base = trained(runs / "one_speaker", "vocoder_quick", *short)
    label = f"`vocoder_quick`, 1,500 steps on `{other.name}`"
    no_worse = {"mos": 0.0, "pesq": 0.0}
    yield from _finetune_rows(label, str(base), data, runs / "tuned_0", no_worse)
    yield from _finetune_rows(f"`{BUILTIN}`", BUILTIN, unheard, runs / "tuned_1", no_worse)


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
