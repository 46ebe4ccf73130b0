"""TensorBoard's event file. PyTorch's own writer has a thread, whose failure on a full disk cannot be caught."""

import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from tenuto.data.audio import Wave


class Board:
    def __init__(self, folder: Path, first_step: int) -> None:
        """What earlier files hold from `first_step` on is hidden."""
        folder.mkdir(exist_ok=True)
        self.path = folder / f"events.out.tfevents.{time.time():.6f}"
        self._write(file_version="brain.Event:2")
        self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def scalar(self, tag: str, value: float, step: int) -> None:
        self._write(step=step, summary=summary.scalar(tag, value))

    def sound(self, tag: str, wave: Wave, rate: int, step: int) -> None:
        self._write(step=step, summary=summary.audio(tag, np.nan_to_num(wave).clip(-1, 1), rate))

    def picture(self, tag: str, pixels: NDArray[np.uint8], step: int) -> None:
        self._write(step=step, summary=summary.image(tag, pixels, dataformats="HWC"))

    def _write(self, **fields: Any) -> None:
        with self.path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
