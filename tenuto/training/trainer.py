"""The training loop."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from tenuto.checkpoints.format import Checkpoint
from tenuto.checkpoints.progress import Progress
from tenuto.config.schema import Config
from tenuto.data.loader import Batch
from tenuto.data.text import Vocabulary
from tenuto.gan.runner import StepRunner
from tenuto.runtime.devices import send
from tenuto.runtime.distributed import RankLostError
from tenuto.runtime.messages import RunError, note
from tenuto.training.monitor import Monitor
from tenuto.training.run_folder import RunFolder
from tenuto.training.signals import StopRequest
from tenuto.training.validation import Validator


@dataclass
class Trainer:
    config: Config
    vocabulary: Vocabulary | None
    progress: Progress
    gan: StepRunner
    validator: Validator
    run: RunFolder
    monitor: Monitor
    stop: StopRequest

    def fit(self, batches: Iterator[Batch], steps_per_epoch: int) -> Path:
        settings, progress, monitor = self.config.train, self.progress, self.monitor
        first_step = progress.step
        while self._goes_on():
            best = progress.step % settings.validate_every == 0 and self._validate()
            if best or (progress.step % settings.save_every == 0 and progress.step > first_step):
                with monitor.paused():
                    if best or not monitor.streak:  # a streak must not push out the checkpoints from before it
                        self._save(best)

            start, rate = monotonic(), self.config.optimizer.lr_at(progress.step, progress.epoch)
            try:
                batch, waited = next(batches), monotonic() - start
                figures = self.gan(send(batch.arrays, self.gan.device), progress.step, rate)
            except RunError as error:
                if not isinstance(error, RankLostError):  # half a step would spoil an exact resume
                    self._save()
                raise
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
        self.gan.ranks.gather(None)  # no rank leaves before the save is done, or torchrun would end the first
        return path

    def _goes_on(self) -> bool:
        """A signal to any rank, or the end of its time, stops all of them at the same step."""
        signals, shares = zip(*self.gan.ranks.gather((self.stop.signal, self.monitor.completed)), strict=True)
        if any(signals) and not self.stop():
            self.stop.request(next(filter(None, signals)))
        return not any(signals) and max(shares) < 1

    def _validate(self) -> bool:
        """Validate this step unless that has been done. Returns whether it is the best so far."""
        progress = self.progress
        if progress.validated == progress.step:
            return False
        with self.monitor.paused():
            error = self.validator(self.monitor.show, self.stop)
        if error is None:
            return False
        progress.validated = progress.step
        best = error < (math.inf if progress.best is None else progress.best)
        if best:
            progress.best = error
        self.monitor.validated(error, best)
        return best

    def _save(self, best: bool = False, final: bool = False) -> Path:
        current = Checkpoint(self.config, self.progress, self.gan.state_dict(), self.vocabulary)
        return self.run.save(current, best, final)
