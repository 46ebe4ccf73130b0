"""`tenuto demo`: train a vocoder on synthetic speech, then write audio samples and a plot of error and memory."""

import argparse
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import tenuto
from tenuto.cli import arguments
from tenuto.data.synthetic import write_corpus
from tenuto.runtime.messages import note

# Predicted MOS means nothing on synthetic speech.
OVERRIDES = ("train.mos=false", "train.reconstruction_steps=0", "train.log_every=10", "train.validate_every=25")


def add_commands(commands: arguments.Commands) -> None:
    parser = arguments.add_command(commands, "demo", _run, "Train for two minutes on synthetic speech. No download.")
    parser.add_argument("--out", type=Path, default=Path("runs/demo"), metavar="DIR", help="default: runs/demo")
    parser.add_argument("--time", default="2m", help="how long to train (default: 2m)")
    parser.add_argument("--device", help=arguments.DEVICE_HELP)


def _run(args: argparse.Namespace) -> None:
    out: Path = args.out
    with TemporaryDirectory(prefix="tenuto-demo-") as corpus:
        note("Synthesising speech-like clips.")
        write_corpus(Path(corpus), clips=40, seconds=3)
        tenuto.train("vocoder_quick", corpus, out, time=args.time, device=args.device, overrides=OVERRIDES)

    validations = sorted((out / "samples").glob("step_*"))
    clip = min(validations[-1].glob("*.wav")).name
    for name, folder in {"original": out / "samples/real", "before": validations[0], "after": validations[-1]}.items():
        shutil.copyfile(folder / clip, out / f"{name}.wav")
    _draw(out)
    note(f"\nListen to a validation clip: {out / 'original.wav'}, {out / 'before.wav'} and {out / 'after.wav'}.")
    note(f"The plot of error and memory is {out / 'demo.png'}.")


def _draw(out: Path) -> None:
    from matplotlib.figure import Figure

    from tenuto.checkpoints.progress import read_metrics

    lines = list(read_metrics(out))
    figure = Figure(figsize=(7, 5), layout="constrained")
    error, memory = figure.subplots(2, sharex=True)
    curves = [
        (error, "val/mel", "validation clips"),
        (memory, "memory/resident_mib", "process"),
        (memory, "memory/device_reserved_mib", "device"),
    ]
    for axes, key, label in curves:
        if points := [(line["step"], line[key]) for line in lines if line.get(key) is not None]:
            axes.plot(*zip(*points, strict=True), marker=".", label=label)
    error.set(title="tenuto demo", ylabel="log-mel error (L1)", ylim=(0, None))
    memory.set(xlabel="step", ylabel="memory (MiB)", ylim=(0, 1.3 * memory.get_ylim()[1]))
    for axes in (error, memory):
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(out / "demo.png", dpi=120)
