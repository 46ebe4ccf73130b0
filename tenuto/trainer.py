"""Setting a run up, and its loop."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

import torch

from tenuto import finetune
from tenuto.checkpoint import Checkpoint, Progress
from tenuto.config import Config
from tenuto.data.loader import Batch
from tenuto.data.text import Vocabulary
from tenuto.devices import pick_device, pick_precision, send
from tenuto.loading import open_model
from tenuto.logs import Logs
from tenuto.material import gather
from tenuto.messages import RunError, TenutoError, note
from tenuto.monitor import Monitor
from tenuto.run import Run
from tenuto.signals import StopRequest
from tenuto.step import GANStep
from tenuto.summary import summarise
from tenuto.upstream.place import HUB
from tenuto.validation import Validator


def train(
    recipe: str | Path,
    data: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    base: str | Path | None = None,
    base_config: str | Path | None = None,
    validation: str | Path | None = None,
    steps: int | None = None,
    time: str | float | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    overrides: Sequence[str] = (),
) -> Path:
    """Train, or resume the run in `out`, as `tenuto train` does. `base` is --from. Returns the final checkpoint."""
    flags = {"train.steps": steps, "train.batch_size": batch_size}
    overrides = [*overrides, *(f"{key}={value}" for key, value in flags.items() if value is not None)]
    limit, target = _seconds(time), pick_device(device)
    sources = [data] if isinstance(data, str | Path) else data
    if base_config and not base:
        raise TenutoError("--config describes the model of --from. Give both, or neither.")

    with Run(Path(out)) as run:
        address = None if base is None else str(base if str(base).startswith(HUB) else Path(base).resolve())
        saved = run.saved(address)
        trained = open_model(base, base_config, with_critics=True) if base and not saved else None
        config = finetune.configure(recipe, overrides, trained, saved)
        pick_precision(config.train.precision, target)  # refuse it before the scan, which can be long
        if saved:
            run.resume(saved, config)
        progress, origin = saved.progress if saved else Progress(base=address), saved or trained
        known = origin.vocabulary if origin else None
        material = gather(config, sources, validation, run.folder, progress.held_out, known, resuming=bool(saved))
        split, feed, vocabulary, mels = material
        gan = config.build_step(target, vocabulary)
        validator = Validator(gan.result, config, split.validation, vocabulary, mels)
        if saved:
            gan.load_state_dict(saved.state)
        elif trained:
            finetune.start_from(trained, gan, vocabulary, progress)
        if progress.warm_up:
            gan.plan_warm_up(progress.new_weights)
        fresh = trained is not None
        del saved, trained, origin  # a second copy of every weight
        workers = _workers(config, target)
        summarise(config, material, gan, workers, limit)
        if progress.step < config.train.steps:
            for batch in feed.worst_batches(config.train.micro_batch, config.train.micro_batch_frames):
                with _naming_the_cure("The largest batch", config):
                    gan.rehearse(send(batch.arrays, target))
        if fresh:
            finetune.complete(gan, config, material, progress.new_weights)
        run.begin(config, progress, split)

        with (
            StopRequest() as stop,
            closing(feed.batches(progress.epoch, progress.batch, workers)) as batches,
            Monitor(Logs(run.folder, config.audio, progress), config.train, progress, gan, limit) as monitor,
        ):
            trainer = Trainer(config, vocabulary, progress, gan, validator, run, monitor, stop)
            return trainer.fit(batches, feed.steps_per_epoch)


@dataclass
class Trainer:
    config: Config
    vocabulary: Vocabulary | None
    progress: Progress
    gan: GANStep
    validator: Validator
    run: Run
    monitor: Monitor
    stop: StopRequest

    def fit(self, batches: Iterator[Batch], steps_per_epoch: int) -> Path:
        settings, progress, monitor = self.config.train, self.progress, self.monitor
        first_step = progress.step
        while monitor.completed < 1 and not self.stop():
            best = progress.step % settings.validate_every == 0 and self._validate()
            if best or (progress.step % settings.save_every == 0 and progress.step > first_step):
                with monitor.paused():
                    if best or not monitor.streak:  # a streak must not push out the checkpoints from before it
                        self._save(best)

            start = monotonic()
            try:
                batch = next(batches)
            except RunError:
                if self.stop():  # the signal reached the workers too
                    break
                self._save()
                raise
            waited = monotonic() - start

            rate = self.config.optimizer.rate(progress.step, progress.epoch)
            with _naming_the_cure(f"Step {progress.step + 1:,}", self.config):
                figures = self.gan(send(batch.arrays, self.gan.device), progress.step, rate)
            progress.advance(steps_per_epoch)
            monitor.record(figures, batch.paths, rate, waited)

        monitor.log()
        best = self._validate()
        finished = not self.stop()
        path = self._save(best, final=finished)
        if finished and progress.step >= settings.steps:
            note(f"Finished at step {progress.step:,}: {path}. A larger --steps goes on from there.")
        else:
            note(f"Stopped at step {progress.step:,}: {path}. Repeat the command to go on.")
        return path

    def _validate(self) -> bool:
        """Validate this step unless that has been done. Returns whether it is the best so far."""
        progress = self.progress
        if progress.validated == progress.step or self.stop():
            return False
        with self.monitor.paused():
            error = self.validator(self.monitor.logs.show, self.stop)
        if error is None:
            return False
        progress.validated = progress.step
        best = error < (math.inf if progress.best is None else progress.best)
        if best:
            progress.best = error
        self.monitor.validated(error, best)
        return best

    def _save(self, best: bool = False, final: bool = False) -> Path:
        return self.run.save(
            Checkpoint(self.config, self.progress, self.gan.state_dict(), self.vocabulary), best, final
        )


@contextmanager
def _naming_the_cure(what: str, config: Config) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        smaller = "train.micro_batch" + " or train.micro_batch_frames" * config.is_voice
        raise RunError(
            f"{what} did not fit on the device. Repeat the command with train.checkpointing=true or a smaller "
            f"{smaller}; the batch and the update stay the same."
        ) from None


def _workers(config: Config, device: torch.device) -> int:
    if config.data.workers is not None:
        return config.data.workers
    # On a CPU, reading is a sliver of the step and a worker would take a core from it.
    return 0 if device.type == "cpu" else min(4, (os.cpu_count() or 1) - 1)


def _seconds(time: str | float | None) -> float:
    """A number of seconds, or text such as 90s, 10m, 1h30m or 2 days."""
    if time is None:
        return math.inf
    if isinstance(time, str):
        part = r"\s*(\d+(?:\.\d*)?|\.\d+)\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?)\s*"
        parts = re.findall(part, time.lower()) if re.fullmatch(f"(?:{part})+", time.lower()) else []
        seconds = sum(float(number) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[unit[0]] for number, unit in parts)
    else:
        seconds = time
    if not seconds > 0:
        raise TenutoError(f"--time {time} is not a duration. Give it a unit, as in 90s, 10m, 8h or 1h30m.")
    return seconds
