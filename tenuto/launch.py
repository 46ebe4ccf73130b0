"""`tenuto train`: setting a run up, from its recipe and its data to its first step."""

import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import torch

from tenuto import budget, finetune, units
from tenuto.checkpoint import Progress
from tenuto.config import Config
from tenuto.devices import HALVES, pick_device, pick_precision, send
from tenuto.loading import open_model
from tenuto.logs import Logs
from tenuto.material import gather
from tenuto.memory import resident
from tenuto.messages import TenutoError, muted, warn
from tenuto.monitor import Monitor
from tenuto.planner import WORKER, Planner
from tenuto.portions import Plan
from tenuto.ranks import Ranks, joined, on_this_machine
from tenuto.run import Run
from tenuto.signals import StopRequest
from tenuto.summary import summarise
from tenuto.trainer import Trainer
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
    memory: str | float | None = None,
    device: str | None = None,
    overrides: Sequence[str] = (),
) -> Path:
    """Train, or resume the run in `out`, as `tenuto train` does. `base` is --from. Returns the final checkpoint."""
    flags = {"train.steps": steps, "train.batch_size": batch_size}
    overrides = [*overrides, *(f"{key}={value}" for key, value in flags.items() if value is not None)]
    seconds, asked, target = units.seconds(time), units.size(memory), pick_device(device)
    sources = [data] if isinstance(data, str | Path) else data
    address = None if base is None else str(base if str(base).startswith(HUB) else Path(base).resolve())
    if base_config and not base:
        raise TenutoError("--config describes the model of --from. Give both, or neither.")

    with joined(target) as ranks, Run(Path(out), ranks.leads) as run:
        with muted(not ranks.leads):  # every rank would say the same
            limit, process = _budget(asked, target, ranks), resident()
            saved = run.saved(address)
            trained = open_model(base, base_config, with_critics=True) if base and not saved else None
            config = finetune.configure(recipe, overrides, trained, saved)
            half = pick_precision(config.train.precision, target) in HALVES  # refuse it before the scan
            if saved:
                run.resume(saved, config)
            progress, origin = saved.progress if saved else Progress(base=address), saved or trained
            known, process = origin.vocabulary if origin else None, process - resident()
            material = gather(config, sources, validation, run.folder, progress.held_out, known, bool(saved), ranks)
            (split, feed, vocabulary, mels), process = material, process + resident()  # without those weights
        ranks.agree(configuration=config, clips=split.training.fingerprint, checkpoint=(progress.step, bool(saved)))

        workers, on_host = _workers(config, target), max(ranks.gather(process)) if target.type == "cpu" else None
        planner = Planner(
            config, vocabulary, feed.shapes, half, on_host, workers, ranks.count, finetune.rebuilds(trained)
        )
        plan = _plan(planner, limit, progress, f"{asked} {ranks.count} {target.type} {half}")
        expected, others = planner.peak(plan), WORKER * workers * (target.type == "cpu")

        with budget.held(target, expected - others, limit - others):
            gan, fresh = config.build_step(target, vocabulary, ranks), trained is not None
            gan.plan, validator = plan, Validator(gan, config, split.validation, vocabulary, mels)
            if saved:
                gan.load_state_dict(saved.state)
            elif trained:
                finetune.start_from(trained, gan, vocabulary, progress)
            if progress.warm_up:
                gan.plan_warm_up(progress.new_weights)
            del saved, trained, origin  # a second copy of every weight
            summarise(config, material, gan, workers, seconds, expected, limit)
            if fresh:
                finetune.complete(gan, config, material, progress.new_weights)
            for batch in feed.worst_batches(plan.part) if progress.step < config.train.steps else ():
                gan.rehearse(send(batch.arrays, target))
            run.begin(config, progress, split)

            logs = Logs(run.folder, config.audio, progress) if ranks.leads else None
            with (
                StopRequest() as stop,
                closing(feed.batches(progress.epoch, progress.batch, workers)) as batches,
                Monitor(logs, config.train, progress, gan, seconds) as monitor,
            ):
                trainer = Trainer(config, vocabulary, progress, gan, validator, run, monitor, stop)
                return trainer.fit(batches, feed.steps_per_epoch)


def _budget(asked: float | None, device: torch.device, ranks: Ranks) -> float:
    free = min(ranks.gather(budget.free(device)))
    if asked and asked > free:
        warn(f"--memory is {units.gib(asked)}, but only {units.gib(free)} is free, so the run is planned for that.")
    return min(asked or free, free)


def _plan(planner: Planner, limit: float, progress: Progress, setting: str) -> Plan:
    """A resumed run keeps its plan, and so its rounding, while that fits and nothing that chose it has changed."""
    train = planner.config.train
    setting += f" {train.batch_size} {train.micro_batch} {train.micro_batch_frames} {train.checkpointing}"
    if setting != progress.planned_for or planner.peak(progress.plan) > limit:
        progress.plan, progress.planned_for = planner.choose(limit), setting
    return progress.plan


def _workers(config: Config, device: torch.device) -> int:
    if config.data.workers is not None:
        return config.data.workers
    # On a CPU, reading is a sliver of the step and a worker would take a core from it.
    return 0 if device.type == "cpu" else max(0, min(4, (os.cpu_count() or 1) // on_this_machine().count - 1))
