"""The speed of training, synthesis and loading, beside other ways to do the same. Run it on an idle machine."""

import gc
import io
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sized
from contextlib import closing, nullcontext, redirect_stderr
from functools import partial
from importlib.util import find_spec
from itertools import islice, product
from pathlib import Path
from statistics import median
from typing import NamedTuple

import baseline
import common
import psutil
import torch
from common import ADVERSARIAL, FAILED, JOHN, LJSPEECH, SENTENCES, Row, Rows, in_new_process, target
from torch.nn.utils import parametrize

import tenuto
from tenuto.checkpoints.reader import read_model
from tenuto.config.recipes import load_recipe
from tenuto.config.schema import Config
from tenuto.data.batches.crops import CropLoader
from tenuto.data.batches.shape import Shape
from tenuto.data.clips.scanning import recordings, scan
from tenuto.data.synthetic import babble
from tenuto.memory import budget
from tenuto.memory.planner import Planner
from tenuto.memory.usage import resident
from tenuto.models.base import Generator
from tenuto.runtime.devices import HALVES, is_out_of_memory, pick_device, pick_precision, send
from tenuto.runtime.units import GIB, MIB, size
from tenuto.speedups.cpu_conv import use_cpu_convolutions

FRAMES, TOKENS = 560, 200  # of a voice's clips: LJSpeech's mean, 6.5 s
GPU_STEPS = 10  # are timed together, so that the host can run ahead of the card as it does in training
GPU_RUN_SECONDS = 90
PLAIN, ACCUMULATING = "plain loop", "plain loop with accumulation"
MICRO_BATCH, MEMORY, SECONDS = "Clips at a time", "Peak MiB", "Seconds a step"
REAL_TIME = "Times real time"


class Case(NamedTuple):
    recipe: str
    batch_size: int
    overrides: tuple[str, ...]
    rounds: int  # timed ones, after one to warm up
    device: str = "cpu"

    @property
    def config(self) -> Config:
        return load_recipe(self.recipe, [f"train.batch_size={self.batch_size}", *self.overrides])

    @property
    def shape(self) -> Shape:
        return Shape(self.batch_size, FRAMES, TOKENS) if self.config.is_voice else Shape(self.batch_size, 0, 0)

    def row(self, trainer: str) -> Row:
        return {"Recipe, batch": f"`{self.recipe}`, {self.batch_size}", "Trainer": trainer}


def measure(case: Case, step: Callable[..., object]) -> Row:
    """Time `step(batch)`, and take the peak memory of the same steps: resident on a CPU, and reserved on a GPU."""
    device, batch = pick_device(case.device), baseline.random_batch(case.config, case.shape)
    on_gpu, seconds = device.type == "cuda", []
    for index in range(1 + case.rounds):
        if on_gpu and index == 1:  # leave out the workspaces that cuDNN tried while it was tuning itself
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(device)
        start, steps = time.perf_counter(), GPU_STEPS if on_gpu else 1
        for _ in range(steps):
            step(send(batch, device))
        torch.get_device_module(device).synchronize()
        seconds.append((time.perf_counter() - start) / steps)
    peak = torch.cuda.max_memory_reserved(device) / MIB if on_gpu else common.PeakMemory(os.getpid()).read_and_reset()
    return {MEMORY: round(peak), SECONDS: median(seconds[1:]), "_warm_up": seconds[0], "_rounds": seconds[1:]}


def measure_tenuto(case: Case, limit: float) -> Row:
    """Keep to a budget, as `tenuto train --memory` does. `_limited` says whether more memory would change the plan."""
    config, device = case.config, pick_device(case.device)
    precision = pick_precision(config.train.precision, device)
    process, cuda = resident() if device.type == "cpu" else None, device.type == "cuda"
    planner = Planner(config, baseline.VOCABULARY, [case.shape], precision in HALVES, process, cuda=cuda)
    gan, steps = config.build_step(device, baseline.VOCABULARY), iter(range(sys.maxsize))
    gan.plan = planner.choose(limit)
    with budget.enforced(device, planner.peak(gan.plan), limit), redirect_stderr(io.StringIO()) as warnings:
        measured = measure(case, lambda batch: gan(batch, next(steps), config.optimizer.learning_rate))
    clips = gan.plan.micro_batch_shape(case.shape).rows
    row = {MICRO_BATCH: f"{clips}, with checkpointing" if gan.plan.checkpointing else clips, **measured}
    row |= {"_clips": clips, "_precision": precision, "_limited": gan.plan != planner.choose(1024 * GIB)}
    return row | ({"Notes": warnings.getvalue()} if warnings.getvalue() else {})


def measure_plain(case: Case, clips: int) -> Row:
    """The plain loop, which accumulates gradients if `clips` is less than the batch size."""
    gan = case.config.build_step(pick_device(case.device), baseline.VOCABULARY)
    with baseline.plain_layers():
        measured = measure(case, partial(_plain_step(case, clips), gan))
    return {MICRO_BATCH: clips, **measured, "_precision": gan.precision, "_limited": clips < case.batch_size}


def _plain_step(case: Case, clips: int) -> Callable[..., None]:
    if clips < case.batch_size:
        return partial(baseline.accumulating_step, micro_batch_size=clips)
    return baseline.plain_step


def _even_splits(batch_size: int) -> list[int]:
    return [clips for clips in range(batch_size, 0, -1) if batch_size % clips == 0]


def clips_within(case: Case, mib: float, measured: Row) -> int:
    """The largest micro-batch with which the plain loop should need at most `mib`, judged from one measured run."""

    def tensors(clips: int) -> float:
        with baseline.plain_layers():
            return baseline.live_tensor_mib(config, shape, _plain_step(case, clips))

    config, shape, known, known_fits = case.config, case.shape, measured[MICRO_BATCH], measured[MEMORY] <= mib
    overhead = measured[MEMORY] - tensors(known)
    candidates = [clips for clips in _even_splits(case.batch_size) if (clips > known if known_fits else clips < known)]
    return next((clips for clips in candidates if tensors(clips) + overhead <= mib), known if known_fits else 1)


def _relative(row: Row, plain: Row) -> Row:
    return row | {"Speed-up": plain[SECONDS] / row[SECONDS]} if SECONDS in row and SECONDS in plain else row


def training(cases: tuple[str, ...] = ("hifigan_v1:16:6GiB:3GiB", "vits:8:2.5GiB"), steps: int = 1) -> Rows:
    """The time and peak memory of fp32 training steps on a CPU, beside the plain loop. This is the README's table.

    A case is RECIPE:BATCH:BUDGET, with one or more budgets. Gradient accumulation is compared with tenuto under the
    last budget, first with the same micro-batch size and then with the largest that needs no more memory.
    """
    for recipe, batch_size, *budgets in (each.split(":") for each in cases):
        case = Case(recipe, int(batch_size), ("train.precision=fp32", ADVERSARIAL), steps)
        plain = same = in_new_process(measure_plain, case, case.batch_size)
        yield case.row(PLAIN) | _relative(plain, plain)
        for limit in budgets:
            ours = in_new_process(measure_tenuto, case, size(limit))
            yield case.row(f"**tenuto**, `--memory {limit}`") | _relative(ours, plain)
        if ours["_clips"] < case.batch_size:
            same = in_new_process(measure_plain, case, ours["_clips"])
            yield case.row(ACCUMULATING) | _relative(same, plain)
        if (clips := clips_within(case, ours[MEMORY], same)) not in (same[MICRO_BATCH], case.batch_size):
            yield case.row(ACCUMULATING) | _relative(in_new_process(measure_plain, case, clips), plain)


def bf16(recipe: str = "hifigan_v1", batch: int = 16, memory: str = "6GiB", steps: int = 1) -> Rows:
    """Training steps in bf16 on a CPU, beside the plain loop in bf16. A CPU without bf16 instructions emulates them."""
    case = Case(recipe, batch, ("train.precision=bf16", ADVERSARIAL), steps)
    plain = in_new_process(measure_plain, case, batch)
    yield case.row(PLAIN) | _relative(plain, plain)
    ours = in_new_process(measure_tenuto, case, size(memory))
    yield case.row(f"**tenuto**, `--memory {memory}`") | _relative(ours, plain)


def measure_coqui(case: Case) -> Row:
    return measure(case, baseline.coqui_step(case.config.is_voice))


def coqui(batch: int = 8, steps: int = 2) -> Rows:
    """Training steps in fp32 on a CPU, beside coqui-tts."""
    if not find_spec("TTS"):
        sys.exit("This benchmark needs coqui-tts: pip install 'coqui-tts[codec]' six")
    for recipe in ("hifigan_v1", "vits"):
        case = Case(recipe, batch, ("train.precision=fp32",), steps)
        theirs = in_new_process(measure_coqui, case)
        yield case.row("coqui-tts") | {MICRO_BATCH: batch} | _relative(theirs, theirs)
        yield case.row("**tenuto**, `--memory 6GiB`") | _relative(in_new_process(measure_tenuto, case, 6 * GIB), theirs)


def measure_plain_on_gpu(case: Case, limit: float) -> Row:
    """With cuDNN's autotuning and TF32. If the batch does not fit, it accumulates over the largest part that does."""
    torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    for clips in _even_splits(case.batch_size):
        gc.collect()  # frees the networks of the previous attempt
        try:
            with budget.enforced(pick_device(case.device), limit, limit):
                return measure_plain(case, clips)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
    raise tenuto.TenutoError("One clip at a time does not fit.")


def run_gpu_tests(timeout: float) -> Row:
    """Count the outcomes of tests/test_gpu.py. If time runs out, those that have finished still count."""
    workers = ["-n", str(min(6, len(os.sched_getaffinity(0)))), "--dist=worksteal"] if find_spec("xdist") else []
    command = [sys.executable, "-u", "-m", "pytest", "-v", "--tb=short", *workers, "tests/test_gpu.py"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    process = subprocess.Popen(command, cwd=common.ROOT, env=environment, stdout=subprocess.PIPE, text=True)
    try:
        output, problem = process.communicate(timeout=timeout)[0], "pytest ended with an error"
    except subprocess.TimeoutExpired:
        common.for_each_process(psutil.Process(process.pid), psutil.Process.kill)
        output, problem = process.communicate()[0], f"the tests were stopped after {timeout:.0f} s"
    print(output, flush=True)
    progress = re.split(r"^=+ (?:FAILURES|ERRORS|short test summary)", output, flags=re.MULTILINE)[0]
    outcomes = re.findall(r"\b(PASSED|FAILED|ERROR|SKIPPED)\b", progress)
    counts = ", ".join(f"{outcomes.count(each)} {each.lower()}" for each in sorted(set(outcomes))) or "none finished"
    notes = f"{FAILED}: {problem}; {counts}" if process.returncode else counts
    return {"Notes": notes, "_output": output.splitlines()}


def _try_on_gpu(function: Callable[[Case, float], Row], case: Case, cap: str, deadline: float) -> Row:
    """A run that fails is tried again under the next cap. One that hangs is not, since it would use up the time."""
    try:
        if (remaining := deadline - time.time()) <= 0:
            raise TimeoutError("no time was left")
        return in_new_process(function, case, size(cap), timeout=min(remaining, GPU_RUN_SECONDS))
    except (ChildProcessError, TimeoutError) as error:
        return {"Notes": f"{FAILED}: {error}", "_limited": isinstance(error, ChildProcessError)}


def gpu(
    cases: tuple[str, ...] = ("hifigan_v1:16", "vits:32"),
    caps: tuple[str, ...] = ("6GB", "16GB", "24GB"),
    minutes: float = 7.5,
    tests: float = 2,
    device: str = "cuda",
) -> Rows:
    """The GPU tests, and then steps a second and peak memory on a CUDA card under each cap. `make gpu` runs this.

    A case is RECIPE:BATCH. Every run has its own process and time limit, so a failure is recorded and stops nothing
    else. All of it ends within `--minutes`, of which the tests may take `--tests`.
    """
    deadline = psutil.Process().create_time() + 60 * minutes
    test_results = run_gpu_tests(60 * min(tests, minutes)) if tests else {"Notes": "not run"}
    columns = ("Recipe, batch", "Trainer", "Cap", MICRO_BATCH, MEMORY, "Steps a second", "Speed-up")
    yield dict.fromkeys(columns, "") | {"Trainer": "the GPU tests"} | test_results
    trainers = (
        (PLAIN, measure_plain_on_gpu, ()),
        ("**tenuto**", measure_tenuto, ()),
        ("**tenuto** with CUDA graphs", measure_tenuto, ("train.cuda_graphs=true",)),
    )
    final: dict[tuple[str, str], Row] = {}  # the results that a larger cap would not change
    for cap, name in product(sorted(caps, key=lambda each: size(each) or 0), cases):
        recipe, batch_size = name.split(":")
        rows: dict[str, Row] = {}
        for trainer, function, overrides in trainers:
            case = Case(recipe, int(batch_size), (ADVERSARIAL, *overrides), 3, device)
            rows[trainer] = final.get((name, trainer)) or _try_on_gpu(function, case, cap, deadline)
            if not rows[trainer]["_limited"]:
                notes = f"Not repeated after {cap}. {rows[trainer].get('Notes', '')}"
                final.setdefault((name, trainer), rows[trainer] | {"Notes": notes})
            row: Row = case.row(trainer) | {"Cap": cap} | _relative(rows[trainer], rows[PLAIN])
            if SECONDS in row:
                row["Steps a second"] = 1 / row.pop(SECONDS)
            yield row


def vocoding_seconds(recipe: str, seconds: float, plain: bool) -> float:
    """The median of three passes, after one to warm up."""
    config, times = load_recipe(recipe), []
    network = config.build_task().generator.requires_grad_(False)
    assert isinstance(network, Generator)
    vocoder = tenuto.Vocoder(network, config.audio)
    mel = torch.from_numpy(vocoder.mel(babble(0, seconds, vocoder.sample_rate)))
    if plain:
        for module in filter(parametrize.is_parametrized, list(network.modules())):
            parametrize.remove_parametrizations(module, "weight")
    else:
        use_cpu_convolutions(network)  # as `tenuto.load` does
    vocode = partial(network, mel[None]) if plain else partial(vocoder.vocode, mel)
    with baseline.plain_layers() if plain else nullcontext():
        for _ in range(4):
            start = time.perf_counter()
            vocode()
            times.append(time.perf_counter() - start)
    return median(times[1:])


def vocoding(recipe: str = "hifigan_v1", seconds: float = 40) -> Rows:
    """Vocoding in chunks, beside one pass over the whole clip with PyTorch's own layers."""
    plain, ours = (in_new_process(vocoding_seconds, recipe, seconds, plain) for plain in (True, False))
    row = {"Work": f"`{recipe}`, {seconds:g} s of audio", "Whole clip, seconds": plain, "tenuto, seconds": ours}
    yield row | {"Speed-up": target(plain / ours, at_least=2.3)}


def _speaking_speed(speak: Callable[[str], Iterable[Sized]], sample_rate: int) -> Row:
    """Time 16 sentences, one at a time."""
    sentences = SENTENCES[:16]
    list(speak(" ".join(sentences)))  # to warm up
    waits, samples, began = [], 0, time.perf_counter()
    for sentence in sentences:
        start, chunks = time.perf_counter(), iter(speak(sentence))
        samples += len(next(chunks))
        waits.append(time.perf_counter() - start)
        samples += sum(map(len, chunks))
    speed = samples / sample_rate / (time.perf_counter() - began)
    return {REAL_TIME: speed, "Median ms to the first audio": 1000 * median(waits)}


def _speed_in_piper(graph: Path, settings: Path | None = None) -> Row:
    from piper import PiperVoice

    voice = PiperVoice.load(graph, settings)
    return _speaking_speed(
        lambda text: (chunk.audio_float_array for chunk in voice.synthesize(text)), voice.config.sample_rate
    )


def piper(model: str = JOHN) -> Rows:
    """A Piper voice speaks in tenuto, and in piper-tts on onnxruntime."""
    voice = common.load_voice(model)
    yield {"Engine": "tenuto", **_speaking_speed(voice.stream, voice.sample_rate)}
    yield {"Engine": "piper-tts", **_speed_in_piper(*read_model(model).files)}


def exported(voice: Path, published: str = LJSPEECH) -> Rows:
    """A voice's exported .onnx file speaks in piper-tts. It should be as fast as a published medium voice."""
    theirs, ours = _speed_in_piper(*read_model(published).files), _speed_in_piper(voice)
    yield {"Voice": f"`{Path(published).stem}`", **theirs}
    yield {"Voice": "the export", **ours, REAL_TIME: target(ours[REAL_TIME], at_least=round(theirs[REAL_TIME], 1))}


def loader(data: Path, batches: int = 200) -> Rows:
    """How many crops of 8,192 samples one loader worker delivers in a second, from files in the system's cache."""
    corpus = scan([recordings(data)])
    for files, sample_rate in (("at their own sample rate", corpus[0].sample_rate), ("resampled to 24 kHz", 24000)):
        with closing(CropLoader(corpus, 32, 0, sample_rate, 8192).batches(0, 0, workers=1)) as stream:
            next(stream)
            start = time.perf_counter()
            speed = sum(len(batch.paths) for batch in islice(stream, batches)) / (time.perf_counter() - start)
        yield {"Files": files, "Crops a second": speed if "resampled" in files else target(speed, at_least=2000)}


if __name__ == "__main__":
    common.main(__doc__, training, bf16, coqui, gpu, vocoding, piper, exported, loader)
