"""What the benchmark scripts share: their command line, their results, child processes and test corpora.

Run this file to rewrite the tables in README.md and docs/ from benchmarks/results/. It does not import torch, because
the peak memory that Linux records for a child starts from the size of its parent.
"""

import argparse
import inspect
import json
import math
import multiprocessing
import os
import platform
import random
import re
import shlex
import string
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.metadata import version
from itertools import cycle
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any, TypeVar, get_args

import numpy as np
import psutil

import tenuto
from tenuto.data.audio import Wave, write_pieces
from tenuto.data.clips.corpus import Clip
from tenuto.data.clips.scanning import recordings, scan
from tenuto.data.clips.sources import Source, find_clips

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results"
RUNS = ROOT / "runs" / "benchmarks"  # the longer runs are kept there, to be listened to
TABLE = re.compile(r"(?P<start><!-- results: (?P<name>\w+) -->\n)(?P<body>.*?)(?=<!-- end -->)", re.DOTALL)
FOLDERS = re.compile(r"(?:(?<![\w:/.])|(?<=\\n))[~.]*/[^\s'\"\\]*/")  # in JSON text, a path up to its last name
TARGET = re.compile(r" \((?:at most|at least|[-\d,.]+ to) [-+\de,.]+(?:: \*\*missed\*\*)?\)")  # as `target` writes it
MISSED, FAILED = "**missed**", "**failed**"
ADVERSARIAL = "train.reconstruction_steps=0"  # the discriminators train from the first step
LANGUAGE_CLIPS = 30  # training checks a language's transcripts from 40 clips on, and a second corpus may add 8
SMALL_VITS = str(ROOT / "benchmarks" / "vits_small.yaml")
JOHN = "hf://rhasspy/piper-voices/en/en_US/john/medium/en_US-john-medium.onnx"
LJSPEECH = JOHN.replace("john", "ljspeech")
SENTENCES = (ROOT / "benchmarks" / "sentences.txt").read_text(encoding="utf-8").splitlines()
# os._exit skips the unloading of libraries. In CUDA builds of torch that touches about 120 MiB of their pages, which
# would become the peak of every run.
TENUTO = "import os, tenuto.cli; os._exit(tenuto.cli.main())"

Result = TypeVar("Result")
Row = dict[str, Any]
"""One row of a table, by column heading. Keys that begin with an underscore are only stored in the JSON."""
Rows = Iterator[Row]


def main(description: str | None, *benchmarks: Callable[..., Rows]) -> None:
    """Make a subcommand of each function, and run one. The exit status is 1 if it missed a target or a case failed.

    A function's parameters become positional arguments, or options if they have a default.
    """
    parser = argparse.ArgumentParser(description=description)
    commands = parser.add_subparsers(required=True, dest="command")
    for function in benchmarks:
        summary = (function.__doc__ or "").split("\n")[0]
        command = commands.add_parser(function.__name__, help=summary, description=function.__doc__)
        for name, parameter in inspect.signature(function).parameters.items():
            options: Row = {"type": (get_args(parameter.annotation) or [parameter.annotation])[0]}
            if isinstance(parameter.default, tuple):
                options["nargs"] = "*"
            if parameter.default is parameter.empty:
                command.add_argument(
                    name, help="a folder of speech with transcripts" if name == "data" else None, **options
                )
            else:
                command.add_argument(f"--{name}", default=parameter.default, help="default: %(default)s", **options)
        command.add_argument("--results", type=Path, default=RESULTS, help="the folder for the JSON file")
        command.set_defaults(function=function)
    arguments = vars(parser.parse_args())
    function, path = arguments.pop("function"), arguments.pop("results") / f"{arguments.pop('command')}.json"
    rows = record(function, arguments, path)
    sys.exit(any(mark in str(rows) for mark in (MISSED, FAILED)))


def record(function: Callable[..., Rows], arguments: Row, path: Path) -> list[Row]:
    """Run a benchmark. Its JSON file is rewritten after each row, so that an interrupted run keeps what it measured."""
    words = ["python", f"benchmarks/{Path(inspect.getfile(function)).name}", function.__name__]
    for name, parameter in inspect.signature(function).parameters.items():
        if name != "runs" and (value := arguments[name]) != parameter.default:
            words += [] if parameter.default is parameter.empty else [f"--{name}"]
            for each in value if isinstance(value, list) else [value]:
                words.append(each.resolve().name if isinstance(each, Path) else str(each))
    rows: list[Row] = []
    result = {
        "command": shlex.join(words),
        "device": describe_device(arguments.get("device", "cpu")),
        "versions": {"tenuto": tenuto.__version__, "python": platform.python_version(), "torch": version("torch")},
        "complete": False,
        "rows": rows,
    }

    def save() -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(FOLDERS.sub("", json.dumps(result, indent=1)) + "\n", encoding="utf-8")

    for row in function(**arguments):
        rows.append(row)
        save()
        print("; ".join(f"{key}: {_cell(value)}" for key, value in row.items() if key[0] != "_"), flush=True)
    result["complete"] = True
    save()
    print(f"Wrote {path}.")
    return rows


def describe_device(device: str) -> str:
    if device != "cpu":
        try:
            return in_new_process(_gpu_name, device, timeout=120)
        except (ChildProcessError, TimeoutError) as error:
            sys.exit(f"Cannot use {device}: {error}")
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text(encoding="utf-8"))
    threads = int(os.environ.get("OMP_NUM_THREADS") or psutil.cpu_count(logical=False) or 1)
    return f"{names[0] if names else platform.machine()}, {threads} thread{'s' * (threads > 1)}"


def _gpu_name(device: str) -> str:
    import torch

    from tenuto.runtime.devices import pick_device

    return torch.cuda.get_device_name(pick_device(device))


def target(value: float, at_most: float = math.inf, at_least: float = -math.inf) -> str:
    """A cell that holds a value and its target, and says so if the target was missed."""
    limit = f"at most {at_most:,g}" if at_most < math.inf else f"at least {at_least:,g}"
    limit = f"{at_least:,g} to {at_most:,g}" if math.isfinite(at_most - at_least) else limit
    return f"{_cell(value)} ({limit}{'' if at_least <= value <= at_most else f': {MISSED}'})"


def markdown(rows: list[Row]) -> str:
    """A table for the docs. It leaves out the targets, which are for whoever runs the benchmark."""
    headings = list(dict.fromkeys(key for row in rows for key in row if key[0] != "_"))
    lines = [f"| {' | '.join(headings)} |", "|---" * len(headings) + "|"]
    for row in rows:
        cells = [TARGET.sub("", _cell(row.get(key, ""))) for key in headings]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def table(result: Row) -> str:
    """A result as a Markdown table, followed by its command and device."""
    source = f"From `{result['command']}` on {result['device']}, with PyTorch {result['versions']['torch']}."
    unfinished = "" if result["complete"] else " **The run did not finish.**"
    return f"{markdown(result['rows'])}\n{source}{unfinished}\n"


def read_result(path: Path) -> Row:
    result: Row = json.loads(path.read_text(encoding="utf-8"))
    return result


def short_runs(results: Path) -> str:
    """The README's table of the recipes that finish on a CPU, from their benchmarks' results."""
    rows = []
    for recipe, name, trained_label, baseline_label in (
        ("vocoder_finetune", "adapt", "the same, tuned to `flemishguy`", "HiFi-GAN V2"),
        ("vits_quick", "english", "seed 1", None),
        ("vits_finetune", "same_language", "tuned on clips 1 to 200", "the base"),
    ):
        by_label = {next(iter(row.values())): row for row in read_result(results / f"{name}.json")["rows"]}
        ours = by_label[trained_label]
        row = {"Recipe": f"`{recipe}`", "Minutes": round(ours["Minutes"])}
        for metric in ("MOS", "Similarity"):
            baseline = f" ({_cell(by_label[baseline_label][metric])})" if baseline_label else ""
            row[f"{metric} (baseline)"] = _cell(ours[metric]) + baseline
        recordings_row, *_ = by_label.values()
        rows.append(row | {"Recordings' MOS": recordings_row["MOS"]})
    return markdown(rows)


def _cell(value: object) -> str:
    if isinstance(value, int | float):
        return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 100 else f"{value:#.3g}".rstrip(".")
    return " ".join(str(value).split()).replace("|", "\\|")


def with_tables(page: str, results: Path = RESULTS) -> str:
    """Fill each block between `<!-- results: NAME -->` and `<!-- end -->` for which NAME.json exists."""

    def fill(block: re.Match[str]) -> str:
        if block["name"] == "short_runs":
            return block["start"] + short_runs(results)
        path = results / f"{block['name']}.json"
        return block["start"] + table(read_result(path)) if path.exists() else block[0]

    return TABLE.sub(fill, page)


def in_new_process(function: Callable[..., Result], *arguments: object, timeout: float | None = None) -> Result:
    """Call a function in a fresh interpreter. Raises ChildProcessError if it raises or crashes, or TimeoutError."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_result, args=(sender, function, arguments))
    process.start()
    sender.close()
    try:
        if not receiver.poll(timeout):
            raise TimeoutError(f"it was stopped after {timeout:.0f} s")
        succeeded, value = receiver.recv()
    except EOFError:
        process.join()
        raise ChildProcessError(f"its process ended with status {process.exitcode}") from None
    finally:
        process.kill()
        process.join()
    if not succeeded:
        raise ChildProcessError(value)
    result: Result = value
    return result


def _send_result(sender: Connection, function: Callable[..., object], arguments: tuple[object, ...]) -> None:
    try:
        outcome = True, function(*arguments)
    except Exception as error:
        if not isinstance(error, tenuto.TenutoError):
            traceback.print_exc()
        outcome = False, f"{type(error).__name__}: {error}"
    sys.stdout.flush()
    sender.send(outcome)


def for_each_process(root: psutil.Process, read: Callable[[psutil.Process], Result]) -> list[Result]:
    """Apply `read` to a process and its descendants, skipping any that end meanwhile."""
    readings, members = [], []
    with suppress(psutil.Error):
        members = [root, *root.children(recursive=True)]
    for process in members:
        with suppress(psutil.Error):
            readings.append(read(process))
    return readings


def start_tenuto(*arguments: object, log: IO[str] | None = None, device: str = "cpu") -> subprocess.Popen[bytes]:
    command = [sys.executable, "-c", TENUTO, *map(str, arguments), "--device", device]
    return subprocess.Popen(command, stdout=log or subprocess.DEVNULL)


def run_tenuto(*arguments: object, log: IO[str] | None = None, device: str = "cpu") -> float:
    """Run a tenuto command to its end, and return its peak resident memory in MiB."""
    process = start_tenuto(*arguments, log=log, device=device)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"tenuto {arguments[0]} failed.")
    return usage.ru_maxrss / 1024


class PeakMemory:
    """Reads a running process's peak resident memory from the kernel, which also sees brief spikes.

    Some kernels reclaim the idle pages of libraries within minutes. That would hide growth, so they are added back.
    """

    def __init__(self, pid: int) -> None:
        self.folder, self.file_pages = Path(f"/proc/{pid}"), 0

    def read_and_reset(self) -> float:
        """The peak in MiB since the last call."""
        sizes = dict(re.findall(r"(\w+):\s*(\d+) kB", (self.folder / "status").read_text(encoding="utf-8")))
        (self.folder / "clear_refs").write_text("5", encoding="utf-8")
        peak, file_pages = int(sizes.get("VmHWM", 0)), int(sizes.get("RssFile", 0))
        self.file_pages = max(self.file_pages, file_pages)
        return (peak + self.file_pages - file_pages) / 1024


def logged(run: Path, key: str) -> list[Row]:
    """The complete lines of a run's metrics.jsonl that have `key`."""
    path = run / "metrics.jsonl"
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
    return [line for line in map(json.loads, lines) if key in line]


def trained(run: Path, *arguments: object) -> Path:
    """Train, unless this run has finished before. So the runs can be made one by one, and scored together."""
    if not (run / "checkpoints" / "final.pt").exists():
        run_tenuto("train", *arguments, "--out", run)
    return run


def effort(run: Path, until: float = math.inf) -> Row:
    """The steps and their minutes up to step `until`, without validation."""
    lines = [line for line in logged(run, "time/step") if line["step"] <= until]
    seconds = np.diff([0, *(line["step"] for line in lines)]) @ [line["time/step"] for line in lines]
    return {"Steps": lines[-1]["step"], "Minutes": float(seconds / 60)}


def load_voice(model: str | Path, blend: float | None = None) -> "tenuto.Voice":
    voice = tenuto.load(model, "cpu", blend=blend)
    assert isinstance(voice, tenuto.Voice)
    return voice


def read_clip(clip: Clip, sample_rate: int) -> Wave:
    return np.concatenate(list(clip.read_pieces(sample_rate)))


def looped_speech(data: Path, seconds: float, sample_rate: int) -> Iterator[Wave]:
    """That many seconds of the corpus's clips end to end, repeated as needed."""
    remaining = round(seconds * sample_rate)
    for clip in cycle(scan([recordings(data)])):
        for piece in clip.read_pieces(sample_rate):
            yield piece[:remaining]
            if (remaining := remaining - len(piece)) <= 0:
                return


def write_clips(data: Path, folder: Path, lengths: list[float], sample_rate: int = 16000) -> None:
    """Cut clips of those lengths in seconds from the joined corpus. Each gets the same part of the joined text.

    That text fits only roughly. So the clips are spread over made-up languages, each too small for tenuto to align.
    """
    audio = np.concatenate([read_clip(clip, sample_rate) for clip in scan([recordings(data)])])
    text, rng = _transcripts(data), random.Random(0)
    lines = ["audio|language|text"]
    for index, seconds in enumerate(lengths):
        fraction = seconds * sample_rate / len(audio)
        start = rng.uniform(0, 1 - fraction)
        clip = audio[int(start * len(audio)) :][: int(seconds * sample_rate)]
        write_pieces(folder / f"{index}.wav", [clip], sample_rate)
        transcript = text[int(start * len(text)) :][: int(fraction * len(text))]
        language = "qa" + string.ascii_lowercase[index // LANGUAGE_CLIPS]  # these codes are for local use
        lines.append(f"{index}|{language}|" + transcript.replace('"', ""))
    (folder / "metadata.csv").write_text("\n".join(lines), encoding="utf-8")


def random_sentences(data: Path, count: int, min_words: int = 1, max_words: int = 30) -> list[str]:
    words, rng = re.findall("[a-z]+", _transcripts(data).lower()), random.Random(0)
    return [" ".join(rng.choices(words, k=rng.randint(min_words, max_words))) + "." for _ in range(count)]


def _transcripts(data: Path) -> str:
    return " ".join(entry.text for entry in find_clips(Source(data), "text"))


if __name__ == "__main__":
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        if (new := with_tables(old := page.read_text(encoding="utf-8"))) != old:
            page.write_text(new, encoding="utf-8")
            print(f"Rewrote the tables in {page.relative_to(ROOT)}.")
