"""Monitoring a run: fetch each step's metrics from the device, log them, show progress and warn of trouble."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

import torch

from tenuto.checkpoints.progress import Progress
from tenuto.config import plugins
from tenuto.config.train import TrainConfig
from tenuto.gan.optimizer import Metrics
from tenuto.gan.state import GAN
from tenuto.memory.usage import held, memory_metrics
from tenuto.runtime.messages import RunError, note, stdout, warn
from tenuto.runtime.progress_bar import ProgressBar
from tenuto.runtime.units import MIB
from tenuto.training.logs import Logs
from tenuto.training.validation import Sample, Spoken

MAX_UNREAD = 16  # steps that an accelerator may run ahead before the host waits for their metrics
MIN_LOSS_SCALE = 2.0**-8  # an overflow at this fp16 loss scale is a divergence, which no smaller scale will cure
GROWTH_EPOCHS, GROWTH = 3, 1.2  # warn when this many epochs in a row use this multiple of the first epochs' memory
CHANCE_STEPS, NEAR_CHANCE = 500, 0.6  # warn when no discriminator averages this accuracy over this many steps
REPORT_SECONDS = 10  # the shortest time between two end-of-epoch lines
SHOWN = {  # the losses on the progress line, and their labels. With a plug-in, any others are shown too
    "loss/mel": "mel",
    "loss/multiscale_mel": "mels",
    "loss/stft": "stft",
    "loss/harmonicity": "harm",
    "loss/posterior": "posterior",
    "loss/alignment": "align",
    "loss/prior_mel": "prior",
    "loss/kl": "kl",
    "loss/duration": "dur",
    "loss/rate": "rate",
    "loss/adversarial": "adv",
    "loss/discriminator": "dis",
}


class Monitor:
    def __init__(self, logs: Logs | None, config: TrainConfig, progress: Progress, gan: GAN, seconds: float) -> None:
        self.logs, self.config, self.progress, self.time_limit = logs, config, progress, seconds
        self.device, self.fp16 = gan.device, gan.precision == "fp16"
        self.consecutive_skips = 0  # steps in a row that were not finite
        self._unread: list[tuple[int, list[Path], Metrics]] = []
        self._window: dict[str, list[float]] = defaultdict(list)
        self.last_validation: dict[str, float] = {}
        self._accuracies: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=CHANCE_STEPS))
        self._warned_of_chance = False
        self._first_step = progress.step
        self._started = self._window_started = time.monotonic()
        self._reported, self._metric_names = -math.inf, set[str]()
        self._baseline_memory, self._epoch_memory = 0.0, deque[float](maxlen=GROWTH_EPOCHS)
        self.bar = ProgressBar(1, wanted=bool(logs) and stdout.is_terminal)

    @property
    def fraction_done(self) -> float:
        """The fraction of this command's steps or of its time that has passed, whichever is larger."""
        steps = self.config.steps - self._first_step
        by_steps = (self.progress.step - self._first_step) / steps if steps > 0 else 1
        return max(by_steps, (time.monotonic() - self._started) / self.time_limit)

    def record(self, metrics: Metrics, clips: list[Path], lr: float, loader_seconds: float) -> None:
        self._unread.append((self.progress.step, clips, metrics))
        self._window["learning_rate"] = [lr]
        self._window["time/loader"].append(loader_seconds)
        if self.progress.step % self.config.log_every == 0:
            self.log()
        elif self.device.type == "cpu" or len(self._unread) >= MAX_UNREAD:
            self.read()
        if self.progress.batch == 0:
            self._end_epoch(set(metrics))

    def _end_epoch(self, metric_names: set[str]) -> None:
        """Report memory, and warn when it stays well above that of the first epochs."""
        memory, now = held(self.device) / MIB, time.monotonic()
        if now > self._reported + REPORT_SECONDS:
            self._reported = now
            note(f"{self._status({})}  memory {memory:,.0f} MiB")
        if metric_names != self._metric_names:  # the discriminators have joined or warmed up: measure anew
            self._metric_names, self._baseline_memory = metric_names, 0.0
            self._epoch_memory.clear()
        self._epoch_memory.append(memory)
        if len(self._epoch_memory) == GROWTH_EPOCHS and not self._baseline_memory:
            self._baseline_memory = max(self._epoch_memory)
        if self._baseline_memory and min(self._epoch_memory) > GROWTH * self._baseline_memory:
            warn(f"memory has grown from {self._baseline_memory:,.0f} to {memory:,.0f} MiB. It should stay level.")
            self._baseline_memory = memory

    def show(self, sample: Sample | Spoken) -> None:
        if self.logs:
            self.logs.show(sample)

    def _write(self, line: dict[str, float]) -> None:
        if self.logs:
            self.logs.scalars(line | memory_metrics(self.device))

    def read(self) -> None:
        """Fetch all unread metrics in one transfer. This is the only place where training waits for the device."""
        unread, self._unread = self._unread, []
        if not unread:
            return
        values = iter(torch.stack([value for _, _, metrics in unread for value in metrics.values()]).tolist())
        for step, clips, metrics in unread:
            numbers = {name: next(values) for name in metrics}
            self._check(step, clips, numbers)
            for name, number in numbers.items():
                if math.isfinite(number):
                    self._window[name].append(number)
                    if name.startswith("accuracy/"):
                        self._accuracies[name].append(number)
        self.bar.update(self.fraction_done, self._status(numbers))

    def _check(self, step: int, clips: list[Path], numbers: dict[str, float]) -> None:
        non_finite = [name for name, number in numbers.items() if not math.isfinite(number)]
        scale = numbers["loss_scale"]
        if not numbers["skipped"]:
            self.consecutive_skips = 0
        elif self.fp16 and scale > MIN_LOSS_SCALE and not any(name.startswith("loss/") for name in non_finite):
            note(f"Step {step:,} overflowed fp16 and was skipped; the loss scale falls to {scale / 2:g}.")
        else:
            self.consecutive_skips += 1
            names = ", ".join(str(clip) for clip in dict.fromkeys(clips))
            warn(f"step {step:,} was skipped: {', '.join(non_finite)} not finite. Its clips: {names}")
            if self.consecutive_skips >= self.config.max_skipped_steps:
                raise RunError(
                    f"{self.consecutive_skips} steps in a row were not finite. The checkpoints from before them are "
                    "intact. Check the clips named, or lower optimizer.learning_rate, set optimizer.clip_norm or "
                    "use train.precision=fp32, and repeat the command."
                )

    def log(self) -> None:
        """Log one line, with the means over the steps since the last line."""
        self.read()
        window, self._window = self._window, defaultdict(list)
        if not window:
            return
        now = time.monotonic()
        line = {name: fmean(numbers) for name, numbers in sorted(window.items())}
        line["skipped"], line["loss_scale"] = sum(window["skipped"]), window["loss_scale"][-1]
        line["time/step"], self._window_started = (now - self._window_started) / len(window["skipped"]), now
        self._write(line)
        if not self.bar.visible:
            note(f"{self._status(line)}  {line['time/step']:.2f} s/step")
        self._check_accuracies()

    def _check_accuracies(self) -> None:
        """Warn, once, if no discriminator can tell real audio from generated audio."""
        means = [fmean(recent) for recent in self._accuracies.values() if len(recent) == CHANCE_STEPS]
        if means and max(means) < NEAR_CHANCE and self.logs and not self._warned_of_chance:
            self._warned_of_chance = True
            warn(
                f"the discriminators have stayed near chance for {CHANCE_STEPS} steps: the best has an accuracy of "
                f"{max(means):.2f}, where 0.5 is chance. They are teaching the generator little. Unless the samples "
                "already sound real, give the discriminators a larger width or add discriminators.log_stft."
            )

    def validated(self, metrics: dict[str, float], best: bool) -> None:
        self.last_validation = metrics
        self._write(metrics)
        scores = "".join(f"  {name} {value:.4f}" for name, value in metrics.items())
        note(f"{self._status({})}{scores}{' (best)' if best else ''}  memory {held(self.device) / MIB:,.0f} MiB")

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keep validation and saving out of the time per step."""
        self.read()
        start = time.monotonic()
        yield
        self._window_started += time.monotonic() - start

    def _status(self, numbers: dict[str, float]) -> str:
        own = [name for name in numbers if name.startswith("loss/") and name != "loss/feature_matching"]
        shown = SHOWN | {name: name.removeprefix("loss/") for name in own if name not in SHOWN and plugins.available()}
        losses = "".join(f"  {label} {numbers[name]:.2f}" for name, label in shown.items() if name in numbers)
        return f"step {self.progress.step:,}  epoch {self.progress.epoch_of_step:,}{losses}"
