"""The training loop: take steps, and validate and save at intervals. launch.py sets it up."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from torch import Tensor

from tenuto.checkpoints.best import lead_of_best, read_best
from tenuto.checkpoints.format import Checkpoint
from tenuto.checkpoints.progress import Progress
from tenuto.config.schema import Config
from tenuto.data.batches.loader import Batch
from tenuto.data.text.vocabulary import Vocabulary
from tenuto.runtime.devices import send
from tenuto.runtime.messages import IncompleteStepError, RunError, note, row
from tenuto.speedups.gan import FastGAN
from tenuto.training import selection
from tenuto.training.monitor import Monitor
from tenuto.training.run_folder import RunFolder
from tenuto.training.signals import StopRequest
from tenuto.training.stages import StageFollower
from tenuto.training.validation import Validator

SAVE_SECONDS = 600  # the most work that a kill can lose


@dataclass
class Trainer:
    config: Config
    vocabulary: Vocabulary | None  # a text-to-speech model's symbols, speakers and languages
    progress: Progress  # the step, the epoch and the best validation score
    gan: FastGAN  # calling it takes a step
    follower: StageFollower  # says what trains at each step, and at what learning rate
    validator: Validator
    run: RunFolder
    monitor: Monitor  # logs the metrics and shows progress
    stop: StopRequest  # true after Ctrl-C or another signal
    trained_on: Tensor  # the digests of the training clips, by which `tenuto eval` recognises them

    def fit(self, batches: Iterator[Batch], steps_per_epoch: int) -> Path:
        """Train until the step limit, the time limit or a signal. Return the last checkpoint."""
        settings, progress, monitor = self.config.train, self.progress, self.monitor
        first_step = progress.step
        self._saved_at = monotonic()
        while self._should_continue():
            validation_is_due = self.follower.validates_at(progress.step, settings.validate_every)
            validation_is_due |= 0 < first_step == progress.step and progress.validated is None  # it has changed
            is_best = validation_is_due and self._validate()
            save_is_due = is_best or (progress.step % settings.save_every == 0 and progress.step > first_step)
            if save_is_due or (monotonic() > self._saved_at + SAVE_SECONDS and progress.step > first_step):
                with monitor.paused():
                    # Weights that give NaN may have diverged. Do not rotate the older checkpoints away for them.
                    if is_best or not monitor.consecutive_skips:
                        self._save(is_best, by_time=not save_is_due)
            if validation_is_due and any(self.gan.ranks.gather(self.stop())):
                continue  # stop at this step, so that a resumed run repeats a validation that was cut short

            start, lr = monotonic(), self.follower.lr_at(progress.step, progress.epoch)
            try:
                batch, loader_seconds = next(batches), monotonic() - start
                arrays = self.follower.before_step(send(batch.arrays, self.gan.device), progress.step)
                metrics = self.gan(arrays, progress.step, lr)
                self.follower.after_step(progress.step)
            except RunError as error:
                # Save, unless the step failed after some of the weights had changed.
                if not isinstance(error, IncompleteStepError):
                    self._save()
                raise
            progress.advance(steps_per_epoch)
            monitor.record(metrics, batch.paths, lr, loader_seconds)
        return self._finish()

    def _finish(self) -> Path:
        self.monitor.log()
        is_best = self._validate()
        interrupted, step = self.stop(), self.progress.step
        path = self._save(is_best, final=not interrupted)
        if not interrupted and self.gan.ranks.is_main:
            if self.monitor.last_validation:
                row("verdict", selection.verdict(self.monitor.last_validation, self.config.is_voice))
            if lead := lead_of_best(self.run.folder, self.progress, self.config.is_voice):
                note(f"An earlier checkpoint is clearly better, so {self.run.folder} gives best.pt: {lead}.")
        if step >= self.follower.stages[-1].steps.stop and not interrupted:
            note(f"Finished at step {step:,}: {path}.")
        elif step >= self.config.train.steps and not interrupted:
            note(f"Finished at step {step:,}: {path}. To train further, repeat the command with a larger --steps.")
        else:
            reason = "" if interrupted else ", since --time has run out"
            note(f"Stopped at step {step:,}{reason}: {path}. Repeat the command to resume.")
        self.gan.ranks.barrier()  # all wait for the save: torchrun ends all processes once one has exited
        return path

    def _should_continue(self) -> bool:
        """With several processes, all stop at the same step when any gets a signal or reaches its limit."""
        states = self.gan.ranks.gather((self.stop.signal, self.monitor.fraction_done))
        signals = [signal for signal, _ in states if signal]
        if signals and not self.stop():
            self.stop.request(signals[0])
        return not signals and all(fraction_done < 1 for _, fraction_done in states)

    def _validate(self) -> bool:
        """Validate, unless this step was validated before. Return whether its score is the best so far."""
        progress = self.progress
        if progress.validated == progress.step:
            return False
        self.gan.release_graphs()
        with self.monitor.paused():
            if not self._score_best_again():
                return False
            metrics = self.validator(self.monitor.show, self.stop)
        if not metrics:
            return False
        progress.validated = progress.step
        is_best = selection.record_scores(progress, metrics, progress.step, self.config.is_voice)
        self.monitor.validated(metrics, is_best)
        return is_best

    def _score_best_again(self) -> bool:
        """Score best.pt if its recorded score no longer holds. Return false if that was cut short."""
        is_needed = self.gan.ranks.gather(self.progress.best is None)[0]  # only the main rank knows
        if not is_needed or not (best := read_best(self.run.folder)):
            return True
        if metrics := self.validator.score_weights(best.eval_weights, self.stop):
            self.progress.best = None
            selection.record_scores(self.progress, metrics, best.progress.step, self.config.is_voice)
            name = self.progress.best_by
            note(f"best.pt, from step {best.progress.step:,}, now has a {name} of {metrics.get(name, math.nan):.4f}.")
        return bool(metrics)

    def _save(self, best: bool = False, final: bool = False, by_time: bool = False) -> Path:
        current = Checkpoint(self.config, self.progress, self.follower.state_dict(), self.vocabulary, self.trained_on)
        path = self.run.save(current, best, final, by_time)
        self._saved_at = monotonic()
        return path
