"""Vocoders for any speaker: how builtin:vocoder is trained, how it compares, and what more compute gives."""

import shutil
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import common
import numpy as np
import soxr
from common import RUNS, Row, Rows, effort, target, trained
from quality import evaluated, pesq_and_mos

import tenuto
from tenuto.checkpoints.upstream.source import BUILTIN, BUILTIN_FILE
from tenuto.config.recipes import load_recipe
from tenuto.data.audio import read_whole
from tenuto.export.write import export

RECIPE = common.ROOT / "benchmarks" / "builtin_vocoder.yaml"
LARGE = load_recipe("vocoder_large").to_dict()
SIZES = {
    "small": ["model.channels=64", "model.blocks=4", "model.spectrum_channels=12"],
    "`vocoder_quick`": [],
    "`vocoder_large`": [
        *(f"model.{key}={LARGE['model'][key]}" for key in ("channels", "blocks", "spectrum_channels")),
        f"optimizer.learning_rate={LARGE['optimizer']['learning_rate']}",
    ],
}
MANY_SPEAKERS = "data.augment=true", "data.balance=speaker", "data.held_out=0.002"
DNSMOS_RATE = 16000


def builtin(first: Path, second: Path, third: Path, runs: Path = RUNS, output: Path = BUILTIN_FILE) -> Rows:
    """Train builtin:vocoder on three speakers' folders, and export it into the package."""
    run = trained(runs / "builtin", RECIPE, "--data", first, "--data", second, "--data", third)
    export(str(run / "checkpoints/final.pt"), output)
    yield {**effort(run), "MB": target(output.stat().st_size / 1e6, 5)}


def _dnsmos(system: str, clips: Path) -> float:
    """The P.808 score of DNSMOS (Reddy et al., 2021), for a folder of audio or for a model's copy synthesis."""
    if any(Path(system).glob("*.wav")):
        waves = [read_whole(path, DNSMOS_RATE) for path in Path(system).iterdir()]
    else:
        vocoder = tenuto.load(system, "cpu")
        assert isinstance(vocoder, tenuto.Vocoder)
        copies = (vocoder.vocode(read_whole(path, vocoder.sample_rate)) for path in clips.iterdir())
        waves = [soxr.resample(wave, vocoder.sample_rate, DNSMOS_RATE) for wave in copies]
    predict = import_module("speechmos.dnsmos").run
    return float(np.mean([predict(wave.clip(-1, 1), DNSMOS_RATE)["p808_mos"] for wave in waves]))


def demo_pages(hifigan: Path, bigvgan: Path, models: tuple[str, ...] = (BUILTIN,)) -> Rows:
    """Score our vocoders beside the authors' own outputs for unseen speakers. It needs `pip install speechmos`.

    The folders are clones of github.com/jik876/hifi-gan-demo and github.com/bigvgan-demo/bigvgan-demo.github.io.
    """
    pages = {
        "5 VCTK": (hifigan / "samples/ms", "*.wav", {"the recordings": "GT", "HiFi-GAN V1": "HGAN_V1"}, 4.29),
        "6 LibriTTS": (
            bigvgan / "samples",
            "lt*.wav",
            {"the recordings": "gt", "HiFi-GAN V1": "hifigan", "BigVGAN-base": "bigvgan-base", "BigVGAN": "bigvgan"},
            4.12,
        ),
    }
    for name, (page, pattern, folders, wanted_mos) in pages.items():
        with TemporaryDirectory() as scratch:
            for folder in folders.values():  # `eval` matches files by name, and each system has names of its own
                Path(scratch, folder).mkdir()
                for index, path in enumerate(sorted((page / folder).glob(pattern))):
                    shutil.copy(path, Path(scratch, folder, f"{index}.wav"))
            systems = [*(str(Path(scratch, folder)) for folder in folders.values()), *models]
            clips, labels = Path(systems[0]), [*folders, *(f"`{Path(model).name}`" for model in models)]
            results = evaluated(systems[1:], clips)
            scored = results["recordings"], *results["models"][:-1]
            for label, system, result in zip(labels, systems, scored, strict=True):
                scores = pesq_and_mos(result) | {"DNSMOS": _dnsmos(system, clips)}
                if system == BUILTIN:
                    scores["PESQ"] = target(scores["PESQ"], at_least=3.7)
                    scores["MOS"] = target(scores["MOS"], at_least=wanted_mos)
                    scores["Times real time"] = target(result["speed"], at_least=20)
                yield {"Clips": name, "Audio": label, "PESQ": "", **scores}


def scaling(
    first: Path,
    second: Path,
    third: Path,
    unseen: Path,
    steps: tuple[int, ...] = (400, 800, 1600),
    runs: Path = RUNS,
    chart: Path = common.ROOT / "docs/scaling.png",
) -> Rows:
    """Train three sizes on three speakers' folders, and score each after these steps on the clips of `unseen`.

    The learning rate does not depend on the length of a run, so one run of each size gives all its lengths.
    """
    data = "--data", first, "--data", second, "--data", third, *MANY_SPEAKERS
    keeping = f"train.save_every={np.gcd.reduce(steps)}", "train.keep_checkpoints=100", "train.mos=false"
    points = {}
    for index, (size, keys) in enumerate(SIZES.items()):
        run = trained(runs / f"size_{index}", "vocoder_quick", "--steps", max(steps), *data, *keeping, *keys)
        for step in steps:
            name = "final.pt" if step == max(steps) else f"step_{step:08d}.pt"
            points[str(run / "checkpoints" / name)] = {"Size": size, **effort(run, step)}
    (longest,) = common.read_result(common.RESULTS / "builtin.json")["rows"]
    points[BUILTIN] = {"Size": f"`{BUILTIN}`", "Steps": longest["Steps"], "Minutes": longest["Minutes"]}
    results = evaluated(list(points), unseen)
    rows = [
        point
        | pesq_and_mos(result)
        | {"Million weights": result["parameters"] / 1e6, "Times real time": result["speed"]}
        for point, result in zip(points.values(), results["models"][:-1], strict=True)
    ]
    yield from rows
    yield {"Size": "the recordings", **pesq_and_mos(results["recordings"])}
    _draw(rows, chart)


def _draw(rows: list[Row], chart: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, (metric, title) in zip(figure.subplots(1, 2), (("PESQ", "PESQ"), ("MOS", "Predicted MOS")), strict=True):
        for size, marker in zip(dict.fromkeys(row["Size"] for row in rows), "osD*", strict=True):
            curve = [(row["Minutes"], row[metric]) for row in rows if row["Size"] == size]
            axes.plot(*zip(*curve, strict=True), marker=marker, label=size.strip("`"))
        axes.set(xlabel=f"Minutes on {common.describe_device('cpu')}", ylabel=title, xscale="log")
        axes.xaxis.set_major_formatter("{x:g}")
    axes.legend()
    figure.savefig(chart, dpi=100)


if __name__ == "__main__":
    common.main(__doc__, builtin, demo_pages, scaling)
