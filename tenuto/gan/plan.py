"""The memory plan: how much of a batch is in memory at once. memory/planner.py chooses it.

A plan trades time for memory. It never changes the batch size. Given the same noise and dropout, it changes the update
only by rounding.
"""

import math
from dataclasses import dataclass, replace

from tenuto.chunking import WINDOW
from tenuto.data.batches.shape import Shape
from tenuto.runtime.messages import plural


@dataclass(frozen=True)
class Plan:
    rows: int | None = None  # the most clips in a micro-batch; None is the whole batch
    frames: int | None = None  # for a voice, the most frames in a micro-batch
    checkpointing: bool = False  # gradient checkpointing
    window: int = WINDOW  # the frames that validation generates at once
    joint_backward: bool = False  # one backward pass for all sub-discriminators, which is faster on a GPU

    def micro_batch_shape(self, group: Shape) -> Shape:
        """The shape of the micro-batches into which a group of clips is split."""
        if group.frames:  # a vocoder's shapes have none, since its crops are all alike
            return group.micro_batch(self.rows, self.frames)
        return group._replace(rows=min(self.rows or group.rows, group.rows))

    def smaller(self, batch_size: int) -> "Plan | None":
        """The next plan to try after running out of memory, or None if no plan needs less."""
        if self.joint_backward:
            return replace(self, joint_backward=False)
        if (clips := min(self.rows or batch_size, batch_size)) > 1:
            return replace(self, rows=math.ceil(clips / 2), frames=self.frames and math.ceil(self.frames / 2))
        return None if self.checkpointing else replace(self, checkpointing=True)

    def __str__(self) -> str:
        limits = [plural(count, unit) for count, unit in ((self.rows, "clip"), (self.frames, "frame")) if count]
        parts = [f"at most {' and '.join(limits)} at a time" if limits else "the whole batch at once"]
        if self.checkpointing:
            parts.append("with gradient checkpointing")
        if self.joint_backward:
            parts.append("all discriminators in one backward pass")
        if self.window != WINDOW:
            parts.append(f"validating {self.window} frames at a time")
        return ", ".join(parts)
