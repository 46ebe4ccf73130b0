"""The position and bookkeeping of a run. Checkpoints store these fields by name, so none may be renamed."""

from dataclasses import dataclass, field

from tenuto.gan.plan import Plan


@dataclass
class Progress:
    step: int = 0
    epoch: int = 0  # completed epochs
    batch: int = 0  # completed batches of the current epoch
    validated: int | None = None  # the step of the last validation
    best: float | None = None  # the lowest val/mel on the current validation clips
    held_out: list[str] = field(default_factory=list)  # the names of the validation split
    training_data: str = ""  # fingerprints of the clips, to notice a change on resume
    validation_data: str = ""
    base: str | None = None  # the pretrained model of --from
    new_weights: list[str] = field(default_factory=list)  # the generator's tensors that the pretrained model lacked
    warm_up: bool = False  # whether the pretrained model lacked some of the discriminators
    plan: Plan = field(default_factory=Plan)
    planned_for: str = ""  # the options under which the plan was chosen

    def advance(self, steps_per_epoch: int) -> None:
        self.step += 1
        self.epoch, self.batch = divmod(self.epoch * steps_per_epoch + self.batch + 1, steps_per_epoch)

    @property
    def epoch_of_step(self) -> int:
        """The epoch that the last step belongs to, counted from 1."""
        return self.epoch + (self.batch > 0)
