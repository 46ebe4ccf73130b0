"""`tenuto train`: read the recipe and the data, choose a memory plan, build the networks and start the trainer."""

import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tenuto.checkpoints.progress import Progress
from tenuto.checkpoints.upstream.source import HUB
from tenuto.config import plugins
from tenuto.config.migration import moments_by_name
from tenuto.config.recipes import read_layers
from tenuto.config.schema import Config
from tenuto.data.batches.shape import Shape
from tenuto.data.clips.sources import Source
from tenuto.data.text.vocabulary import Vocabulary, language_family
from tenuto.data.text.warnings import check_languages
from tenuto.gan.state import GAN
from tenuto.memory import budget
from tenuto.memory.estimate import UntraceableError
from tenuto.memory.planner import Planner, worker_memory
from tenuto.memory.usage import resident
from tenuto.runtime import units
from tenuto.runtime.devices import HALVES, pick_device, pick_precision, send
from tenuto.runtime.distributed import Ranks, joined, local_ranks
from tenuto.runtime.messages import TenutoError, muted, note, warn
from tenuto.staging.hook import Staging, add_stage_losses
from tenuto.training import finetune, selection
from tenuto.training.dataset import TrainingData, load_data
from tenuto.training.logs import Logs
from tenuto.training.monitor import Monitor
from tenuto.training.pitch_range import fitted_to_speakers
from tenuto.training.plugin_checks import check_plugin_generator
from tenuto.training.resume import recipe_keys, resumed_config
from tenuto.training.run_folder import RunFolder
from tenuto.training.signals import StopRequest
from tenuto.training.stages import StageFollower
from tenuto.training.summary import summarise
from tenuto.training.trainer import Trainer
from tenuto.training.validation import Validator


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
    memory: str | float | None = None,
    device: str | None = None,
    overrides: Sequence[str] = (),
    plugin: plugins.PluginFiles = None,
) -> Path:
    """Train, or resume the run in `out`, as `tenuto train` does. `base` is --from. Returns the final checkpoint."""
    flags = {"train.steps": steps, "train.batch_size": batch_size}
    overrides = [*overrides, *(f"{key}={value}" for key, value in flags.items() if value is not None)]
    seconds, requested, target = units.seconds(time), units.size(memory), pick_device(device)
    sources = [data] if isinstance(data, str | Path) else data

    with plugins.loaded(plugin), joined(target) as ranks, RunFolder(Path(out), ranks.is_main) as run:
        with muted(not ranks.is_main):  # all ranks would give the same warnings
            launch = Launch(run, ranks, target, requested)
            launch.configure(recipe, overrides, base, base_config)
            training_data = launch.load_data(sources, validation)
            launch.check_languages(training_data, sources, overrides)
        return launch.fit(training_data, seconds)


class Launch:
    """Starts a run. All input is checked before anything is written."""

    def __init__(self, run: RunFolder, ranks: Ranks, device: torch.device, requested: float | None) -> None:
        self.run, self.ranks, self.device, self.requested = run, ranks, device, requested
        self.cuda = device.type == "cuda"
        self.free = min(ranks.gather(budget.free(device)))
        self.process = resident()  # the memory of this process without any networks

    def configure(
        self, recipe: str | Path, overrides: Sequence[str], base: str | Path | None, base_config: str | Path | None
    ) -> None:
        address = None if base is None else str(base if str(base).startswith(HUB) else os.path.realpath(base))
        self.saved = self.run.saved(address)
        self.base = None if base and self.saved else finetune.read_base(base, base_config)
        self.progress = (
            self.saved.progress if self.saved else Progress(base=address, on_gpu=self.cuda, edits_takes=True)
        )
        if self.saved:
            self.config = resumed_config(self.run, self.saved, recipe, overrides)
        else:
            self.config = finetune.configure(recipe, overrides, self.base, self.cuda)
            self.progress.recipe = recipe_keys(read_layers(recipe, (), self.cuda))
        self.is_half = pick_precision(self.config.train.precision, self.device) in HALVES
        check_plugin_generator(self.config)
        if self.requested:
            self.progress.memory[self.device.type] = self.requested
        self.requested = self.progress.memory.get(self.device.type)
        self.limit = min(self.requested or self.free, self.free)
        if self.requested and self.requested > self.free:
            note(
                f"--memory is {units.gib(self.requested)}, but only {units.gib(self.free)} is free. The run uses that."
            )

    def load_data(self, sources: Sequence[str | Path], validation: str | Path | None) -> TrainingData:
        origin, before = self.saved or self.base, resident()
        vocabulary = origin.vocabulary if origin else None
        held_out, resuming = self.progress.held_out, bool(self.saved)
        validation = self._validation_source(validation)
        training_data = load_data(
            self.config,
            sources,
            validation,
            self.run.folder,
            held_out,
            vocabulary,
            resuming,
            self.ranks,
            self.cuda,
            self.progress.edits_takes,
        )
        if not resuming:
            self.config = fitted_to_speakers(self.config, training_data.split.training, self.base is not None)
        digests = torch.tensor(np.frombuffer(training_data.split.training.digests, np.int64))
        earlier = [origin.trained_on] if origin and origin.trained_on is not None else []
        self.trained_on = torch.cat([digests, *earlier]).unique()
        self.process += resident() - before
        self.batch_bytes = training_data.batch_bytes
        return training_data

    def _validation_source(self, given: str | Path | None) -> str | None:
        """A resumed run keeps its --validation."""
        progress = self.progress
        if given:
            progress.validation = str(Path(given).absolute())
            return str(given)
        try:
            if progress.validation:
                Source.parse(progress.validation)
        except TenutoError:
            raise TenutoError(
                f"The run validates on {progress.validation}, which is gone. Give --validation."
            ) from None
        if progress.validation_data and not (progress.validation or progress.held_out):
            raise TenutoError("The run began with --validation, and did not record its path. Give it once more.")
        return progress.validation

    def check_languages(self, data: TrainingData, sources: Sequence[str | Path], overrides: Sequence[str]) -> None:
        """Refuse a language that looks like a mistake, unless the command line itself names it."""
        if self.saved or not data.vocabulary:
            return
        codes = [Source.parse(source).language for source in sources]
        if any(override.strip().startswith("text.language") for override in overrides):
            codes.append(self.config.text.language or "")
        named = {language_family(code) for code in codes if code}
        if self.config.text.symbols != "phonemes":
            check_languages(data.split.training, named)
        if self.base and self.base.vocabulary:
            finetune.check_new_languages(self.config, self.base.vocabulary, data.vocabulary, named)

    def fit(self, training_data: TrainingData, seconds: float) -> Path:
        config, progress, (split, loader, vocabulary, mels) = self.config, self.progress, training_data
        position = progress.step, bool(self.saved)
        self.ranks.agree(configuration=config.to_dict(), clips=split.training.fingerprint, checkpoint=position)
        workers = _workers(config, self.device)
        peak = self._plan(vocabulary, loader.shapes, workers)
        worker_bytes = workers * worker_memory(self.batch_bytes) * (self.device.type == "cpu")
        starts_from_base, follower = self.base is not None, self._follower(training_data)
        gan = follower.gan

        with budget.enforced(self.device, (peak or self.limit) - worker_bytes, self.limit - worker_bytes):
            validator = Validator(gan.eval_generator, config, split, vocabulary, mels, gan.plan.window, self.ranks)
            selection.choose_metric(progress, validator.metric, config)
            summarise(config, training_data, follower, workers, seconds, peak, self.limit)
            if starts_from_base and follower.staging:
                follower.staging.compare_with_recordings()
            if progress.step < config.train.steps:
                worst = loader.worst_batches(gan.plan.micro_batch_shape)
                follower.dry_run((send(batch.arrays, self.device) for batch in worst), progress.step)
            self.run.begin(config, progress, split)

            logs = Logs(self.run.folder, config, progress) if self.ranks.is_main else None
            monitor = Monitor(logs, config.train, progress, gan, seconds)
            with (
                StopRequest() as stop,
                closing(loader.batches(progress.epoch, progress.batch, workers)) as batches,
                monitor.bar,
            ):
                trainer = Trainer(
                    config, vocabulary, progress, gan, follower, validator, self.run, monitor, stop, self.trained_on
                )
                return trainer.fit(batches, loader.steps_per_epoch)

    def _plan(self, vocabulary: Vocabulary | None, shapes: list[Shape], workers: int) -> float | None:
        """Choose the memory plan, and return its estimated peak.

        Without an estimate, the plan is what the recipe sets, and the dry run shrinks it if memory runs out.
        """
        train, progress = self.config.train, self.progress
        if train.estimate_memory:
            try:
                return self._plan_by_estimate(vocabulary, shapes, workers)
            except UntraceableError as error:
                warn(
                    f"{error} Only the dry run before the first step will check that a batch fits. If it does not, "
                    "set train.micro_batch. Set train.estimate_memory=false to skip the estimate."
                )
        progress.plan = train.plan
        progress.planned_for = ""
        return None

    def _plan_by_estimate(self, vocabulary: Vocabulary | None, shapes: list[Shape], workers: int) -> float:
        """A resumed run keeps its plan while that fits and the settings are the same, so that it stays exact."""
        train, progress, world_size = self.config.train, self.progress, self.ranks.world_size
        process = max(self.ranks.gather(self.process)) if self.device.type == "cpu" else None
        planner = Planner(
            self.config,
            vocabulary,
            shapes,
            self.is_half,
            process,
            workers,
            world_size,
            finetune.lacks_posterior(self.base) or progress.step < 0,
            self.cuda,
            self.batch_bytes,
        )
        settings = f"{self.requested} {world_size} {self.device.type} {self.is_half}"
        settings += f" {train.batch_size} {train.micro_batch} {train.micro_batch_frames} {train.checkpointing}"
        if settings != progress.planned_for or planner.peak(progress.plan) > self.limit:
            progress.plan, progress.planned_for = planner.choose(self.limit), settings
        return planner.peak(progress.plan)

    def _follower(self, data: TrainingData) -> StageFollower:
        config, progress = self.config, self.progress
        gan = config.build_step(self.device, data.vocabulary, self.ranks)
        gan.plan = progress.plan
        if self.saved:
            self._load_saved(gan, self.saved.state)
        elif self.base:
            finetune.start_from(self.base, gan, config, data.vocabulary, progress)
        if config.written_stages or progress.step < 0:
            add_stage_losses(gan, config)
        staging = None
        if "base" in self.saved.state if self.saved else self.base and (config.written_stages or progress.step < 0):
            staging = Staging(gan, config, data.split.training, data.vocabulary)
            if self.saved:
                staging.load_state_dict(self.saved.state)
        self.saved = self.base = None  # frees a second copy of every weight
        return StageFollower(gan, progress.schedule(config), config.optimizer, staging)

    def _load_saved(self, gan: GAN, state: dict[str, Any]) -> None:
        try:
            for optimizer, weights in zip(gan.optimizers, ("generator", "discriminators"), strict=False):
                key = f"{optimizer.name}_optimizer"
                state[key] = moments_by_name(state[key], state[weights], optimizer.named)
            gan.load_state_dict(state)
        except (RuntimeError, IndexError) as error:
            if not plugins.named_in(self.config.to_dict()):
                raise
            raise TenutoError(
                f"The plug-in's networks have changed since {self.run.folder} was saved. Give the version that it "
                f"was trained with, or name a new --out. PyTorch said: {' '.join(str(error).split())[:300]}"
            ) from None


def _workers(config: Config, device: torch.device) -> int:
    if config.data.workers is not None:
        return config.data.workers
    # On a CPU, reading takes far less time than the step, and a worker would take a core away from the step.
    return 0 if device.type == "cpu" else max(0, min(4, (os.cpu_count() or 1) // local_ranks().world_size - 1))
