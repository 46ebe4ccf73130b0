"""Where a run stands, and the metrics that it has logged so far."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tenuto.config.schema import Config
from tenuto.config.stages import Stage
from tenuto.gan.plan import Plan
from tenuto.runtime.messages import note


@dataclass
class Progress:
    """Checkpoints store these fields by name, so one that is renamed needs an entry in config/migration.py."""

    step: int = 0  # negative while a base is distilled
    epoch: int = 0  # completed epochs
    batch: int = 0  # completed batches of the current epoch
    validated: int | None = None  # the step of the last validation
    best: float | None = None  # the val/mel of best.pt. None if that is missing, or has to be scored again
    best_score: float | None = None  # its val/mos or val/score, if that chose it
    best_by: str = "val/mel"  # the metric that best.pt follows
    held_out: list[str] = field(default_factory=list)  # the names of the validation split
    training_data: str = ""  # fingerprints of the clips, to notice a change on resume
    validation_data: str = ""
    training_audio: str = ""  # fingerprints of their samples
    validation_audio: str = ""
    base: str | None = None  # the pretrained model of --from
    new_weights: list[str] = field(default_factory=list)  # the generator's tensors that the pretrained model lacked
    warm_up: bool = False  # whether the pretrained model lacked some of the discriminators
    on_gpu: bool = False  # whether the run began on a GPU, and so follows the `gpu` section of its recipe
    edits_takes: bool = False  # whether a voice's clips are trimmed, levelled and screened, as from format 5 on
    versions: dict[str, str] = field(default_factory=dict)  # of tenuto and PyTorch, and each plug-in's digest
    plan: Plan = field(default_factory=Plan)
    planned_for: str = ""  # the options under which the plan was chosen
    autosaved: int | None = None  # the step of a checkpoint that was saved only because ten minutes had passed
    # What the last command gave, so that the next one may leave it out. Formats up to 4 recorded none of these.
    recipe: dict[str, Any] | None = None  # the keys of the user's recipe files, and their built-in `base`
    validation: str | None = None  # --validation
    memory: dict[str, float] = field(default_factory=dict)  # --memory, by the type of the device

    def schedule(self, config: Config) -> list[Stage]:
        return config.schedule_from(self.new_weights, self.warm_up)

    def advance(self, steps_per_epoch: int) -> None:
        self.step += 1
        self.epoch, self.batch = divmod(self.epoch * steps_per_epoch + self.batch + 1, steps_per_epoch)

    def end_epoch(self) -> None:
        """Start a new epoch, since the saved position does not apply to a different order of clips."""
        if self.batch:
            note("A new epoch starts here.")
            self.epoch, self.batch = self.epoch + 1, 0

    def forget_scores(self) -> None:
        """Validation has changed. The next one comes at once, and first scores best.pt again."""
        self.best = self.best_score = self.validated = None

    @property
    def epoch_of_step(self) -> int:
        """The epoch that the last step belongs to, counted from 1."""
        return self.epoch + (self.batch > 0)


def read_metrics(folder: Path) -> Iterator[dict[str, Any]]:
    """The lines of a run's metrics.jsonl, without any that a kill or a full disk left incomplete."""
    path = folder / "metrics.jsonl"
    if path.exists():
        with path.open("rb") as file:
            for line in file:
                with suppress(ValueError):
                    yield json.loads(line)
