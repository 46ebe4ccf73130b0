"""What a run leaves to look at: metrics.jsonl, TensorBoard and samples/. A failure here never ends the run."""

import json
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.image import imsave
from numpy.typing import NDArray
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from tenuto.checkpoints.progress import Progress
from tenuto.data.audio import Wave, write_pieces
from tenuto.dsp import AudioSpec
from tenuto.runtime.files import atomic
from tenuto.runtime.messages import warn
from tenuto.training.validation import Sample, Spoken

PICTURE_RANGE = 12.0  # nats below the recording's peak


class Logs:
    def __init__(self, folder: Path, audio: AudioSpec, progress: Progress) -> None:
        self.folder, self.audio, self.progress = folder, audio, progress
        self._failed: set[str] = set()
        self._board: TensorBoardWriter | None = None
        # A killed run has logged steps that its checkpoint lacks. They are about to be taken again.
        first_new = progress.step + 1 if progress.step or progress.validated is not None else 0
        with self._guard("metrics.jsonl"):
            kept = (json.dumps(line) + "\n" for line in read_metrics(folder) if line["step"] < first_new)
            with atomic(folder / "metrics.jsonl") as scratch, scratch.open("w", encoding="utf-8") as file:
                file.writelines(kept)
        with self._guard("TensorBoard"):
            self._board = TensorBoardWriter(folder / "tensorboard", first_new)

    def scalars(self, values: dict[str, float]) -> None:
        step = self.progress.step
        line = {name: value if math.isfinite(value) else None for name, value in values.items()}
        with self._guard("metrics.jsonl"), (self.folder / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, "epoch": self.progress.epoch_of_step, **line}) + "\n")
        if self._board:
            with self._guard("TensorBoard"):
                for name, value in values.items():
                    self._board.scalar(name, value, step)

    def show(self, sample: Sample | Spoken) -> None:
        if isinstance(sample, Spoken):
            self._sentence(sample)
        else:
            self._copy(sample)

    def _sentence(self, spoken: Spoken) -> None:
        step, rate, picture = self.progress.step, self.audio.sample_rate, _alignment(spoken.frames)
        path = self.folder / "samples" / f"step_{step:08d}" / f"{spoken.name}.wav"
        with self._guard("samples/"):
            write_pieces(path, [spoken.wave], rate)
            imsave(path.with_suffix(".png"), picture)
        if self._board:
            with self._guard("TensorBoard"):
                self._board.sound(f"{spoken.name}/spoken", spoken.wave, rate, step)
                self._board.picture(f"{spoken.name}/alignment", picture, step)

    def _copy(self, sample: Sample) -> None:
        step, rate = self.progress.step, self.audio.sample_rate
        real, fake = sample.waves
        recording = self.folder / "samples" / "real" / f"{sample.name}.wav"
        new = not recording.exists()
        with self._guard("samples/"):
            if new:
                write_pieces(recording, [real], rate)
            write_pieces(self.folder / "samples" / f"step_{step:08d}" / recording.name, [fake], rate)
        if self._board:
            with self._guard("TensorBoard"):
                if new:
                    self._board.sound(f"{sample.name}/real", real, rate, step)
                self._board.sound(f"{sample.name}/generated", fake, rate, step)
                levels = 1 + (np.concatenate(sample.mels[:, ::-1]) - sample.mels[0].max()) / PICTURE_RANGE
                picture = colormaps["magma"](levels, bytes=True)[..., :3]
                self._board.picture(f"{sample.name}/real_over_generated", picture, step)

    @contextmanager
    def _guard(self, target: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if target not in self._failed:
                self._failed.add(target)
                warn(f"could not write to {target}: {error}. Training goes on, and this is not reported again.")


def _alignment(frames: list[int], height: int = 240, width: int = 480) -> NDArray[np.uint8]:
    """Time runs to the right and tokens upwards. Each token is a bar as long as it lasts."""
    ends = np.cumsum([0, *frames]) * width // sum(frames)
    rows = np.arange(len(frames) + 1) * height // len(frames)
    levels = np.zeros((height, width))
    for (left, right), (low, high) in zip(pairwise(ends), pairwise(rows), strict=True):
        levels[low : max(high, low + 1), left : max(right, left + 1)] = 1
    picture: NDArray[np.uint8] = colormaps["magma"](levels[::-1], bytes=True)[..., :3].copy()
    return picture


def read_metrics(folder: Path) -> Iterator[dict[str, Any]]:
    """The lines of a run's metrics.jsonl, less any that a kill or a full disk tore."""
    path = folder / "metrics.jsonl"
    if path.exists():
        with path.open("rb") as file:
            for line in file:
                with suppress(ValueError):
                    yield json.loads(line)


class TensorBoardWriter:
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
