"""Memory: how much a step needs, whether budgets hold, and whether it stays level. All of it needs Linux.

Whatever imports torch is imported inside a subcommand, since it would add to the peak that is recorded for a child.
"""

import json
import os
import pickle
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import common
import numpy as np
import psutil
from common import ADVERSARIAL, SMALL_VITS, PeakMemory, Rows, logged, random_sentences, run_tenuto, start_tenuto, target

from tenuto.configs import BUILT_IN
from tenuto.data.audio import probe, write_pieces
from tenuto.data.batches.crops import CropLoader
from tenuto.data.batches.shape import Shape
from tenuto.runtime.messages import stdout
from tenuto.runtime.units import GIB, MIB, size

RESERVED = "memory/device_reserved_mib"
BUDGETS = {  # --memory, batch size and steps
    "hifigan_v1": ("3.5GiB", 32, 1),
    "vocos": ("2.2GiB", 4, 2),
    "vits_medium": ("2.5GiB", 4, 2),
    SMALL_VITS: ("1.5GiB", 16, 12),
    "vocoder_quick": ("8GiB", 4, 12),
}
VOICE_LIMITS = ["train.micro_batch=16", "train.micro_batch_frames=8192"]
STEPS = (  # recipe, batch, tenuto's settings, and its target in MiB
    ("hifigan_v1", Shape(16, 0, 0), ["train.checkpointing=true"], 2500),
    ("hifigan_v1", Shape(32, 0, 0), ["train.micro_batch=4"], 1800),
    ("hifigan_v1", Shape(128, 0, 0), ["train.micro_batch=4"], 1800),
    ("bigvgan_v2", Shape(32, 0, 0), ["train.micro_batch=4"], 14 * 1024),
    *(("vits", Shape(48, frames, frames // 2), VOICE_LIMITS, 6144) for frames in (125, 468, 1562)),
)


def live_tensors(recipes: tuple[str, ...] = ("hifigan_v1", "bigvgan_v2", "vits")) -> Rows:
    """The peak size of all tensors in an fp32 step, beside the plain loop's with and without gradient accumulation."""
    import baseline

    from tenuto.config.recipes import load_recipe
    from tenuto.gan.plan import Plan

    for recipe, shape, settings, limit in (each for each in STEPS if each[0] in recipes):
        config = load_recipe(recipe, settings)
        clips = Plan(config.train.micro_batch, config.train.micro_batch_frames).micro_batch_shape(shape).rows
        peak = partial(baseline.live_tensor_mib, config, shape)
        with baseline.plain_layers():
            plain = peak(baseline.plain_step)
            accumulating = (
                peak(partial(baseline.accumulating_step, micro_batch_size=clips)) if clips < shape.rows else ""
            )
        yield {
            "Recipe": f"`{recipe}`" + (f", clips of {shape.frames:,} frames" if shape.frames else ""),
            "Batch": shape.rows,
            "Plain loop, MiB": plain,
            "Clips at a time": f"{clips}, with checkpointing" if config.train.checkpointing else clips,
            "With accumulation, MiB": accumulating,
            "tenuto, MiB": target(peak(lambda gan, batch: gan(batch, 0, 0)), limit),
        }


def plans(recipes: tuple[str, ...] = tuple(BUILT_IN)) -> Rows:
    """What `tenuto plan RECIPE --device cuda` estimates for cards of 6, 16 and 24 GB. It needs no card."""
    from tenuto.cli.plan import plan

    stdout.quiet = True
    for recipe in recipes:
        answers = {memory: plan(recipe, [], [], memory, "cuda") for memory in ("6GB", "16GB", "24GB")}
        row = {"Recipe": f"`{recipe}`", "Batch": answers["6GB"]["batch_size"]}
        for memory, answer in answers.items():
            clips, checkpointing = answer["plan"]["rows"] or "all", answer["plan"]["checkpointing"]
            row[memory] = f"{clips}{', c' * checkpointing}: {answer['peak_mib'] / 1024:.1f}"
        yield row | {"Least": f"{answers['6GB']['least_mib'] / 1024:.2f}"}


def budget(data: Path, recipes: tuple[str, ...] = tuple(BUDGETS), device: str = "cpu") -> Rows:
    """The planner's estimate beside the measured peak of `tenuto train --memory`: resident, or reserved on a GPU."""
    for recipe in recipes:
        memory, batch_size, steps = BUDGETS[recipe]
        with TemporaryDirectory() as run, TemporaryFile("w+", encoding="utf-8") as log:
            options = ["--memory", memory, "--batch-size", batch_size, "--steps", steps, ADVERSARIAL]
            peak = run_tenuto("train", recipe, "--data", data, "--out", run, *options, log=log, device=device)
            if device != "cpu":
                peak = max(line[RESERVED] for line in logged(Path(run), RESERVED))
            log.seek(0)
            gib, plan = re.findall(r"^memory\D+([\d.]+) GiB.*?[:;] (.*)", log.read(), re.MULTILINE)[0]
        yield {
            "Recipe": f"`{Path(recipe).stem}`",
            "Batch": batch_size,
            "Plan": plan,
            "Estimate, MiB": (estimate := 1024 * float(gib)),
            "Measured, MiB": target(peak, round((size(memory) or 0) / MIB)),
            "Error, %": target(100 * abs(estimate / peak - 1), 10),
        }


def _growth(work: str, first: float, second: float, percent: float) -> common.Row:
    change = target(100 * (second / first - 1), percent)
    return {"Compared": work, "First, MiB": first, "Second, MiB": second, "Growth, %": change}


def _steps_per_epoch(recipe: str, data: Path, overrides: list[str]) -> int:
    from tenuto.config.recipes import load_recipe
    from tenuto.training.dataset import load_data

    return load_data(load_recipe(recipe, overrides), [data], None, None).loader.steps_per_epoch


def _peaks_by_epoch(recipe: str, data: Path, count: int, *overrides: str) -> list[float]:
    """Train with a validation and a save after every epoch, and return each epoch's peak in MiB."""
    options = ["train.batch_size=4", ADVERSARIAL, *overrides]
    steps = _steps_per_epoch(recipe, data, options)
    options += [f"train.{key}_every={steps}" for key in ("log", "validate", "save")]
    peaks = [0.0] * (count + 2)  # the first and the last entry are from before and after training
    with TemporaryDirectory() as run:
        process = start_tenuto("train", recipe, "--data", data, "--out", run, "--steps", count * steps, *options)
        memory = PeakMemory(process.pid)
        while process.poll() is None:
            epoch = len(logged(Path(run), "val/mel"))
            peaks[epoch] = max(peaks[epoch], memory.read_and_reset())
            time.sleep(0.1)
    if process.returncode:
        sys.exit("tenuto train failed.")
    return peaks[1:-1]


def _early_and_late(work: str, peaks: list[float], span: int) -> common.Row:
    work += f": epochs 3 to {2 + span}, and the last {span} of {len(peaks)}"
    return _growth(work, max(peaks[2 : 2 + span]), max(peaks[-span:]), 3) | {"_peaks": peaks}


def epochs(data: Path, recipe: str = "vocoder_quick", count: int = 50) -> Rows:
    """A vocoder's peak resident memory in early and late epochs."""
    yield _early_and_late(f"`{recipe}`", _peaks_by_epoch(recipe, data, count), count // 5)


def voice_epochs(data: Path, recipe: str = SMALL_VITS, count: int = 20, clips: int = 40) -> Rows:
    """A voice's peak resident memory in early and late epochs, on clips of 1 to 25 s, with 2 and 50 test sentences."""
    highest = []
    with TemporaryDirectory() as folder:
        common.write_clips(data, Path(folder), list(np.geomspace(1, 25, clips)))
        for sentences in (2, 50):
            option = f"text.test_sentences={json.dumps(random_sentences(data, sentences))}"
            highest.append(max(peaks := _peaks_by_epoch(recipe, Path(folder), count, option)))
            yield _early_and_late(f"`{Path(recipe).stem}` with {sentences} test sentences", peaks, count // 4)
    yield _growth("2 test sentences, and 50", highest[0], highest[1], 5)


def long_clips(data: Path, recipe: str = "vocoder_quick", minutes: float = 60) -> Rows:
    """Peak resident memory with short and with long audio, in validation and in `tenuto vocode`."""
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        clips = {seconds: folder / f"{seconds:g}.wav" for seconds in (5, 10 * minutes, 60, 60 * minutes)}
        for seconds, path in clips.items():
            write_pieces(path, common.looped_speech(data, seconds, 22050), 22050)
        options = ["--data", data, "--batch-size", 4, "--steps", 12, "train.validate_every=6", ADVERSARIAL]
        short, long = (
            run_tenuto("train", recipe, "--validation", clips[seconds], "--out", folder / name, *options)
            for name, seconds in (("short", 5), ("long", 10 * minutes))
        )
        yield _growth(f"training `{recipe}` with a validation clip of 5 s, and of {10 * minutes:g} s", short, long, 5)
        output = folder / "output.wav"
        short, long = (run_tenuto("vocode", folder / "short", clips[each], "-o", output) for each in (60, 60 * minutes))
        samples, sample_rate = probe(output)
        if abs(samples / sample_rate - 60 * minutes) > 0.001:
            sys.exit("The long clip was vocoded to a different length.")
        yield _growth(f"vocoding 1 minute, and {minutes:g}", short, long, 10)


def speaking(data: Path, recipe: str = "vits_medium", count: int = 300) -> Rows:
    """A voice's peak resident memory on text without punctuation, and over many sentences."""
    speed = 0.7  # gives a voice that has trained for one step about the pace of speech
    with TemporaryDirectory() as scratch:
        run, output = Path(scratch, "run"), Path(scratch, "output.wav")
        run_tenuto("train", recipe, "--data", data, "--out", run, "--steps", 1, "--batch-size", 2)
        texts = " ".join(random_sentences(data, 20, 8, 22)), random_sentences(data, 1, 400, 400)[0].rstrip(".")
        ordinary, unbroken = (run_tenuto("say", run, text, "-o", output, "--speed", speed) for text in texts)
        yield _growth(f"`{recipe}` saying 20 sentences, and 400 words without punctuation", ordinary, unbroken, 20)
        voice, memory, peaks = common.load_voice(run), PeakMemory(os.getpid()), []
        for text in random_sentences(data, count):
            voice.say(text, speed=speed)
            peaks.append(memory.read_and_reset())
    first = count // 10
    yield _growth(f"the first {first} of {count} sentences, and the rest", max(peaks[:first]), max(peaks[first:]), 5)


def _resources(process: psutil.Process) -> tuple[float, int, int]:
    """The memory leaves out the pages of libraries. The kernel reclaims idle ones, which would hide growth."""
    memory = process.memory_info()
    return (memory.rss - memory.shared) / MIB, process.num_fds(), process.num_threads()


def _soak(data: Path, minutes: float, recipe: str) -> common.Row:
    options = [f"--time={minutes}m", "--batch-size=4", "--steps=10000000", "data.workers=2", ADVERSARIAL]
    options += [f"train.{key}_every=40" for key in ("log", "validate", "save")]
    readings = []
    with TemporaryDirectory() as run:
        process = start_tenuto("train", recipe, "--data", data, "--out", run, *options)
        while process.poll() is None:
            if found := common.for_each_process(psutil.Process(process.pid), _resources):
                readings.append(np.sum(found, 0))
            time.sleep(1)
        if process.returncode:
            sys.exit("tenuto train failed.")
        row = {"Recipe": f"`{Path(recipe).stem}`", "Steps": logged(Path(run), "val/mel")[-1]["step"]}
    _, early, *_, late = (np.quantile(sixth, 0.9, axis=0) for sixth in np.array_split(np.array(readings), 6))
    for name, first, last in zip(("MiB", "Open files", "Threads"), early, late, strict=True):
        row[name] = f"{first:,.0f}, then {target(round(last), int(1.03 * first))}"
    return row


def soak(data: Path, recipes: tuple[str, ...] = ("vocoder_quick", SMALL_VITS), minutes: float = 60) -> Rows:
    """A long run with two workers, which validates and saves every 40 steps. Its whole process tree must stay level.

    Each figure is the 90th percentile of readings taken once a second, in the second and in the last sixth of the run.
    The recipes train at the same time.
    """
    with ThreadPoolExecutor(len(recipes)) as pool:
        yield from pool.map(partial(_soak, data, minutes), recipes)


def _load_large_corpus(listing: Path) -> tuple[float, float, list[float]]:
    """The CPU seconds to plan a voice's batches, the index's bytes a clip, and a worker's MiB through an epoch."""
    from tenuto.config.recipes import load_recipe
    from tenuto.training.dataset import load_data

    config, start = load_recipe(SMALL_VITS, ["audio.sample_rate=48000"]), time.process_time()
    corpus = load_data(config, [listing], None, None).split.training
    seconds, text = time.process_time() - start, len(corpus[0].text) + len(corpus[0].symbols)
    loader, levels = CropLoader(corpus, 256, 0, 8000, 128), []
    with closing(loader.batches(0, 0, workers=1)) as batches:
        for _ in range(10):
            for _ in islice(batches, -(-loader.steps_per_epoch // 10)):
                pass
            levels.append(sum(each[0] for each in common.for_each_process(psutil.Process(), _resources)[1:]))
    return seconds, len(pickle.dumps(corpus)) / len(corpus) - text, levels


def scale(counts: tuple[int, ...] = (13_000, 130_000, 1_300_000)) -> Rows:
    """Start-up time, index size and worker memory on large corpora. The clips are hard links to files of 25 ms."""
    first_pace = None
    for count in counts:
        with TemporaryDirectory() as scratch:
            os.environ["XDG_CACHE_HOME"], listing = scratch, Path(scratch, "list.txt")
            names = [f"speaker_{number // 10_000:03d}/clip_{number:07d}.wav" for number in range(count)]
            for number, name in enumerate(names):
                if number % 10_000 == 0:
                    write_pieces(original := Path(scratch, name), [np.full(200, 0.1, np.float32)], 8000)
                else:
                    os.link(original, Path(scratch, name))
            listing.write_text("".join(f"{name}|Go.\n" for name in names), encoding="utf-8")
            seconds, index_bytes, levels = common.in_new_process(_load_large_corpus, listing)
        first_pace = first_pace or seconds / count
        yield {
            "Clips": count,
            "CPU seconds to start": seconds,
            "Time a clip, relative to the first row": target(seconds / count / first_pace, 1.2),
            "Index bytes a clip, without its text": target(index_bytes, 300),
            "Worker, MiB": levels[1],
            "Its growth in an epoch, MiB": target(levels[-1] - levels[1], 2),  # Python takes memory a MiB at a time
        }


def _failure_cases(data: Path, folder: Path) -> list[tuple[str, float, int, list[str]]]:
    """Each case's title, memory limit in GiB, number of ranks and arguments."""
    write_pieces(folder / "long.wav", common.looped_speech(data, 300, 16000), 16000)
    common.write_clips(data, folder / "mostly_short", [2.0] * 159 + [25.0])
    common.write_clips(data, folder / "mixed", list(np.geomspace(1, 25, 40)))
    common.write_clips(data, folder / "other", list(np.geomspace(1.1, 24, 8)))
    common.write_clips(data, folder / "few", list(np.linspace(1, 3, 9)))

    def schedule(batch_size: int, steps: int, every: int) -> list[str]:
        return [f"train.batch_size={batch_size}", f"train.steps={steps}", f"train.validate_every={every}", ADVERSARIAL]

    def voice(*sources: str) -> list[str]:
        return [SMALL_VITS, *(f"--data={folder / each}" for each in sources)]

    vocoder = ["hifigan_16k", f"--data={data}", f"--validation={folder / 'long.wav'}", "model.channels=128"]
    vocoder += [f"discriminators.{name}.width=0.25" for name in ("mpd", "msd", "ms_stft", "cqt")]
    sentences = f"text.test_sentences={json.dumps(random_sentences(data, 12, 4, 16))}"
    return [
        ("1. Validating a long clip", 2, 1, [*vocoder, *schedule(4, 6, 6)]),
        ("2. A batch with a long clip", 2, 1, [*voice("mostly_short"), *schedule(16, 12, 12)]),
        ("3. Ever new shapes", 3, 1, [*voice("mixed", "other"), *schedule(4, 48, 12)]),
        ("4. Two ranks, 12 test sentences", 2, 2, [*voice("few"), *schedule(4, 20, 2), sentences]),
        ("5. HiFi-GAN V1 at batch 32", 6, 1, ["hifigan_v1", f"--data={data}", *schedule(32, 1, 1000)]),
    ]


def _watch(arguments: list[str], gib: float, ranks: int) -> tuple[list[list[float]], bool]:
    """Run Python under a memory limit. Returns its peak GiB against CPU seconds, and whether it exceeded the limit."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command = [sys.executable, *([*torchrun, "--no-python", sys.executable] if ranks > 1 else []), *arguments]
    process, points, exceeded = psutil.Popen(command, stdout=subprocess.DEVNULL), [], False
    while process.poll() is None:
        if readings := common.for_each_process(
            process, lambda each: (sum(each.cpu_times()[:2]), each.memory_info().rss / GIB)
        ):
            points.append(np.max(readings, 0))
            if points[-1][1] > gib:
                exceeded = True
                common.for_each_process(process, psutil.Process.kill)
                process.wait()
        time.sleep(0.05)
    if process.returncode and not exceeded:
        sys.exit(f"{' '.join(arguments)} failed.")
    series = np.array(points[: np.argmax([seconds for seconds, _ in points]) + 1] if not exceeded else points)
    return [part.max(0).round(3).tolist() for part in np.array_split(series, min(60, len(series)))], exceeded


def _draw_failures(rows: list[common.Row], chart: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 3.2), layout="constrained")
    figure.suptitle("Our own reproduction on a CPU. The dashed line stands in for the card; a cross is out of memory.")
    for axes, row in zip(figure.subplots(1, len(rows), squeeze=False)[0], rows, strict=True):
        for name, colour in (("Plain loop", "#d55e00"), ("tenuto", "#0072b2")):
            points, exceeded = row[f"_{name}"]
            axes.plot(*np.transpose(points), color=colour, label=name)
            if exceeded:
                axes.plot(*points[-1], "x", color=colour, markersize=10, markeredgewidth=3)
        axes.axhline(row["Limit, GiB"], color="grey", linestyle="--")
        axes.set(xlabel="CPU seconds", ylim=(0, 1.15 * row["Limit, GiB"]))
        axes.set_title(row["Case"], fontsize=10)
    figure.axes[0].set_ylabel("peak resident memory, GiB")
    figure.axes[0].legend(loc="lower right")
    figure.savefig(chart, dpi=100)


def failures(
    data: Path, cases: tuple[int, ...] = (1, 2, 3, 4, 5), chart: Path = common.ROOT / "docs/memory.png"
) -> Rows:
    """Five memory failures that users of other trainers have reported, reproduced on a CPU. Draws the README's chart.

    A limit on each process's resident memory stands in for the GPU: a process that exceeds it is killed.
    """
    rows = []
    with TemporaryDirectory() as scratch:
        known = _failure_cases(data, Path(scratch))
        for number in cases:
            title, gib, ranks, arguments = known[number - 1]
            ours = ["-c", common.TENUTO, "train", f"--out={scratch}/{number}", f"--memory={gib}GiB", "--device=cpu"]
            row: common.Row = {"Case": title, "Limit, GiB": gib}
            for name, program in (("Plain loop", [str(common.ROOT / "benchmarks/baseline.py")]), ("tenuto", ours)):
                points, exceeded = row[f"_{name}"] = _watch([*program, *arguments], gib, ranks)
                out_of_memory = common.FAILED if name == "tenuto" else "out of memory"
                row[f"{name}, GiB"] = out_of_memory if exceeded else max(peak for _, peak in points)
            rows.append(row)
            yield row
    _draw_failures(rows, chart)


if __name__ == "__main__":
    common.main(__doc__, live_tensors, plans, budget, epochs, voice_epochs, long_clips, speaking, soak, scale, failures)
