"""The size of a batch, which the memory plan divides into micro-batches."""

import math
from typing import NamedTuple

TOKEN_PAIRS_PER_FRAME = 1500  # this many entries of an attention matrix take as much memory as one frame


class Shape(NamedTuple):
    """The padded size of a group of clips. `rows` is the number of clips."""

    rows: int
    frames: int
    tokens: int

    @property
    def size(self) -> int:
        """The group's memory cost, in frames."""
        return self.rows * (self.frames + self.tokens**2 // TOKEN_PAIRS_PER_FRAME)

    def micro_batch(self, max_rows: int | None, max_frames: int | None) -> "Shape":
        """The largest micro-batch within both limits, with at least one clip.

        A size that divides the group evenly is preferred, unless it is under two thirds of the largest.
        """
        limit = min(self.rows, max_rows or self.rows)
        if max_frames:
            limit = max(1, min(limit, max_frames * self.rows // self.size))
        rows = max(divisor for divisor in range(1, limit + 1) if self.rows % divisor == 0)
        if 3 * rows < 2 * limit:
            pieces = math.ceil(self.rows / limit)
            rows = math.ceil(self.rows / pieces)
        return self._replace(rows=rows)
