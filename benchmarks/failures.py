"""Five publicly reported failures, replayed on a CPU with plain_loop.py beside tenuto (Linux).

A limit on the resident memory of each process stands in for the card: one that passes it is ended.
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import psutil
from matplotlib.figure import Figure

from corpora import RATE, sentences, speech, write_clips
from measure import TENUTO, data_parser, tree
from tenuto.data.audio import write_pieces
from tenuto.runtime.units import GIB

NARROW = [f"discriminators.{name}.width=0.25" for name in ("mpd", "msd", "ms_stft", "cqt")]


class Replay(NamedTuple):
    title: str
    gib: float
    arguments: list[str]
    ranks: int = 1


def replays(data: Path, folder: Path) -> list[Replay]:
    write_pieces(folder / "long.wav", speech(data, 300, RATE), RATE)
    write_clips(data, folder / "mostly_short", [2.0] * 159 + [25.0])
    write_clips(data, folder / "mixed", list(np.geomspace(1, 25, 40)))
    write_clips(data, folder / "other", list(np.geomspace(1.1, 24, 8)))
    write_clips(data, folder / "few", list(np.linspace(1, 3, 9)))

    def voice(rows: int, steps: int, every: int, *sources: str) -> list[str]:
        options = [f"train.batch_size={rows}", f"train.steps={steps}", f"train.validate_every={every}"]
        return [
            "vits_small",
            *(f"--data={folder / each}" for each in sources),
            *options,
            "train.reconstruction_steps=0",
        ]

    vocoder = ["hifigan_16k", f"--data={data}", f"--validation={folder / 'long.wav'}", "model.channels=128", *NARROW]
    vocoder += ["train.batch_size=4", "train.steps=6", "train.validate_every=6"]
    tests = f"text.test_sentences={json.dumps(sentences(data, 12, 4, 16))}"
    return [
        Replay("1. Validating a long clip", 2, vocoder),
        Replay("2. A batch with a long clip", 2, voice(16, 12, 12, "mostly_short")),
        Replay("3. Ever new shapes", 3, voice(4, 48, 12, "mixed,language=en", "other,language=de")),
        Replay("4. Two ranks, 12 test sentences", 2, [*voice(4, 20, 2, "few"), tests], ranks=2),
        Replay(
            "5. HiFi-GAN V1 at batch 32", 6, ["hifigan_v1", f"--data={data}", "train.batch_size=32", "train.steps=1"]
        ),
    ]


def watch(replay: Replay, program: list[str]) -> tuple[list[tuple[float, float]], bool]:
    """The largest process's GiB against CPU seconds, and whether it ran out."""
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={replay.ranks}", "--no-python"]
    command = [sys.executable, *([*launcher, sys.executable] if replay.ranks > 1 else []), *program, *replay.arguments]
    process, points = psutil.Popen(command, stdout=subprocess.DEVNULL), []
    while process.poll() is None:
        if readings := tree(process, lambda each: (sum(each.cpu_times()[:2]), each.memory_info().rss / GIB)):
            points.append((max(each[0] for each in readings), max(each[1] for each in readings)))
            if points[-1][1] > replay.gib:
                tree(process, psutil.Process.kill)
                process.wait()
                return points, True
        time.sleep(0.05)
    if process.returncode:
        sys.exit(f"{replay.title} failed")
    return points[: int(np.argmax([point[0] for point in points]))], False


def draw(results: Path, chart: Path) -> None:
    records = [json.loads(path.read_text(encoding="utf-8")) for path in sorted(results.glob("*.json"))]
    figure = Figure(figsize=(13, 3.2), layout="constrained")
    figure.suptitle("Our own reproduction on a CPU. The dashed line stands in for the card; a cross is out of memory.")
    for axes, record in zip(figure.subplots(1, len(records), squeeze=False)[0], records, strict=True):
        for name, colour in (("plain loop", "#d55e00"), ("tenuto", "#0072b2")):
            points, died = record[name]
            seconds, sizes = np.transpose(points)
            peaks = [(part[-1, 0], part[:, 1].max()) for part in np.array_split(np.array(points), min(60, len(points)))]
            axes.plot(*np.transpose(peaks), color=colour, label=name)
            axes.plot(seconds[-1:] if died else [], sizes[-1:] if died else [], "x", color=colour, ms=10, mew=3)
        axes.axhline(record["gib"], color="grey", linestyle="--")
        axes.set(title=record["title"], xlabel="CPU seconds", ylim=(0, 1.15 * record["gib"]))
        axes.title.set_fontsize(10)
    figure.axes[0].set_ylabel("peak resident memory, GiB")
    figure.axes[0].legend(loc="lower right")
    figure.savefig(chart, dpi=100)


def main() -> None:
    parser = data_parser(__doc__)
    parser.add_argument("--only", type=int, nargs="*", default=range(1, 6), help="the others keep their last results")
    parser.add_argument("--out", type=Path, default=Path("runs/failures"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as scratch:
        for number, replay in enumerate(replays(args.data, Path(scratch)), 1):
            if number in args.only:
                ours = ["-c", TENUTO, "train", f"--out={scratch}/{number}", f"--memory={replay.gib}GiB", "--device=cpu"]
                plain = [str(Path(__file__).with_name("plain_loop.py"))]
                runs = {"plain loop": watch(replay, plain), "tenuto": watch(replay, ours)}
                (args.out / f"{number}.json").write_text(json.dumps(replay._asdict() | runs), encoding="utf-8")
                for name, (points, died) in runs.items():
                    thirds = (f"{part.max():.2f}" for part in np.array_split(np.array(points)[:, 1], 3))
                    print(f"{replay.title}, {name}: GiB by thirds", *thirds, "OUT OF MEMORY" * died, flush=True)
    draw(args.out, args.out / "memory.png")


if __name__ == "__main__":
    main()
