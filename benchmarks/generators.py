"""Six generators at equal cost: each trains for the same time, with the losses and the optimiser of `vocoder_quick`."""

import math
from pathlib import Path

import common
from common import RUNS, Row, Rows, effort, logged, run_tenuto
from quality import evaluated, held_out, pesq_and_mos

SMALL_BATCH = "train.batch_size=2", "data.segment=8192"  # on a CPU, for the generators whose step would take seconds
GENERATORS = {  # the keys under `model`. Each has about one or two million weights
    "hifigan": ("HiFi-GAN V2", "channels=128"),
    "bigvgan": ("BigVGAN, 128 channels", "channels=128"),
    "vocos": ("Vocos, 192 channels", "channels=192", "hidden_channels=576"),
    "apnet": ("APNet, 64 channels", "channels=64"),
    "rndvoc": ("RNDVoC-Lite", "channels=128", "blocks=4"),
    "source_filter": ("source-filter", "spectrum_channels=0"),
}
SLOW = "hifigan", "bigvgan", "rndvoc"
RATES = 1e-3, 4e-3, 1.6e-2
SEARCH = 1 / 6  # of the training time, for all the rates together
PARTS = 5  # a run is scored after each. The discriminators join at about the end of the first
NEVER = 10**8  # steps


def _train(kind: str, data: Path, run: Path, seconds: float, device: str, *options: object) -> None:
    """Start or resume a run. It validates at its first step, and when its time is over."""
    model = [f"model.{key}" for key in (f"kind={kind}", *GENERATORS[kind][1:])]
    batch = SMALL_BATCH if kind in SLOW and device == "cpu" else ()
    keys = [*model, *batch, "train.log_every=10", f"train.validate_every={NEVER}", "train.estimate_memory=false"]
    limits = "--time", f"{seconds:.0f}s", "--steps", NEVER
    run_tenuto("train", "vocoder_quick", "--data", data, "--out", run, *limits, *options, *keys, device=device)


def search(kind: str, data: Path, runs: Path, minutes: float, device: str) -> dict[float, Row]:
    """The last `val/mel` of a short run at each learning rate, with its steps and minutes."""
    clip, trials = min(held_out(data, runs / "vocoder_clips").iterdir()), {}
    for rate in RATES:
        run = runs / f"search_{kind}_{rate:g}"
        if not (run / "checkpoints" / "final.pt").exists():
            keys = f"optimizer.learning_rate={rate}", f"train.reconstruction_steps={NEVER}", "train.mos=false"
            _train(kind, data, run, 60 * minutes * SEARCH / len(RATES), device, "--validation", clip, *keys)
        trials[rate] = {"val/mel": logged(run, "val/mel")[-1]["val/mel"], **effort(run)}
    return trials


def train(kind: str, data: Path, runs: Path, minutes: float, device: str) -> Row:
    """Search for the learning rate, and train at it. Parts that are finished are not repeated."""
    trials = search(kind, data, runs, minutes, device)
    rate = min(trials, key=lambda each: trials[each]["val/mel"])
    steps = minutes * trials[rate]["Steps"] / trials[rate]["Minutes"]  # that would fit without the discriminators
    schedule = [
        f"optimizer.learning_rate={rate}",
        f"optimizer.decay={math.exp(-2 / steps):.8f}",
        f"train.reconstruction_steps={round(steps / PARTS)}",
    ]
    run, validation = runs / f"equal_{kind}", held_out(data, runs / "vocoder_clips")
    for _ in range(len(logged(run, "val/mos")[1:]), PARTS):
        _train(kind, data, run, 60 * minutes / PARTS, device, "--validation", validation, "train.mos=true", *schedule)
    curve = [(effort(run, line["step"])["Minutes"], line["val/mos"]) for line in logged(run, "val/mos")[1:]]
    return {"Learning rate": f"{rate:g}", **effort(run), "_search": trials, "_curve": curve}


def equal_cost(
    data: Path,
    minutes: float = 25,
    device: str = "cpu",
    kinds: tuple[str, ...] = tuple(GENERATORS),
    runs: Path = RUNS,
    chart: Path = common.ROOT / "docs/generators.png",
) -> Rows:
    """Train each generator for `--minutes`, score it on 16 unseen clips, and draw its MOS over the training time."""
    trainings = [train(kind, data, runs, minutes, device) for kind in kinds]
    folders, validation = [runs / f"equal_{kind}" for kind in kinds], held_out(data, runs / "vocoder_clips")
    finals = [str(each / "checkpoints/final.pt") for each in folders]
    results = evaluated(finals, validation, device)
    *models, griffin_lim = results["models"]
    levels = {"the recordings": pesq_and_mos(results["recordings"]), "Griffin-Lim": pesq_and_mos(griffin_lim)}
    yield from ({"Audio": label, **scores} for label, scores in levels.items())
    curves = {}
    for kind, run, model, training in zip(kinds, folders, models, trainings, strict=True):
        label, memory = GENERATORS[kind][0], f"memory/{'resident' if device == 'cpu' else 'device_reserved'}_mib"
        costs = {
            "Million weights": model["parameters"] / 1e6,
            "Times real time": model["speed"],
            "Training MiB": max(line[memory] for line in logged(run, memory)),
        }
        curves[label] = training["_curve"]
        yield {"Audio": label, **pesq_and_mos(model), **costs, **training}
    _draw(curves, levels, common.describe_device(device), chart)


def _draw(curves: dict[str, list[tuple[float, float]]], levels: dict[str, Row], device: str, chart: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for (label, curve), marker in zip(curves.items(), "osD^v*", strict=False):
        axes.plot(*zip(*curve, strict=True), marker=marker, label=label)
    for (label, scores), style in zip(levels.items(), ("--", ":"), strict=True):
        axes.axhline(scores["MOS"], color="grey", linestyle=style, label=label)
    axes.set(xlabel=f"Minutes of training on {device}", ylabel="Predicted MOS", xlim=(0, None))
    figure.legend(loc="outside right center")
    figure.savefig(chart, dpi=100)


if __name__ == "__main__":
    common.main(__doc__, equal_cost)
