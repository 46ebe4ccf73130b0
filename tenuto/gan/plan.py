"""How much of a batch is in memory at once. No plan changes the batch size or the update."""

from dataclasses import dataclass, replace

from tenuto.chunking import WINDOW
from tenuto.data.buckets import Shape


@dataclass(frozen=True)
class Plan:
    rows: int | None = None  # clips at a time; None is all of them
    frames: int | None = None  # a voice's frames at a time
    checkpointing: bool = False
    window: int = WINDOW  # frames at a time in validation

    def part(self, group: Shape) -> Shape:
        """The micro-batch of a group. A vocoder's has no frames or tokens to count."""
        if group.frames:
            return group.micro_batch(self.rows, self.frames)
        return group._replace(rows=min(self.rows or group.rows, group.rows))

    def leaner(self, rows: int) -> "Plan | None":
        """The next to try when this one ran out of memory on a batch of that many clips, if there is one."""
        if (rows := min(self.rows or rows, rows)) > 1:
            return replace(self, rows=-(-rows // 2), frames=self.frames and -(-self.frames // 2))
        return None if self.checkpointing else replace(self, checkpointing=True)

    def __str__(self) -> str:
        limits = [f"{self.rows:,} clip{'s' * (self.rows > 1)}"] if self.rows else []
        limits += [f"{self.frames:,} frames"] if self.frames else []
        text = f"at most {' and '.join(limits)} at a time" if limits else "the whole batch at once"
        text += ", with checkpointing" * self.checkpointing
        return text + f", validating {self.window} frames at a time" * (self.window != WINDOW)
