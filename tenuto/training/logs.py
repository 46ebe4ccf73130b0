"""A run's logs: metrics.jsonl, TensorBoard and samples/. A failure to write them never ends the run."""

import json
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.image import imsave
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from tenuto.checkpoints.progress import Progress, read_metrics
from tenuto.config.schema import Config, flatten
from tenuto.data.audio import Wave, write_pieces
from tenuto.pictures import Picture, alignment_picture, spectrogram_picture
from tenuto.runtime.files import atomic
from tenuto.runtime.messages import warn
from tenuto.training.validation import Sample, Spoken


class Logs:
    def __init__(self, folder: Path, config: Config, progress: Progress) -> None:
        self.folder, self.audio, self.progress = folder, config.audio, progress
        self._failed: set[str] = set()
        self._board: TensorBoardWriter | None = None
        # A killed run may have logged steps after its last checkpoint. Drop them, because they will be repeated.
        first_new = progress.step + 1 if progress.step or progress.validated is not None else 0
        with self._guard("metrics.jsonl"):
            kept = (json.dumps(line) + "\n" for line in read_metrics(folder) if line["step"] < first_new)
            with (
                atomic(folder / "metrics.jsonl", skip_if_in_use=True) as scratch,
                scratch.open("w", encoding="utf-8") as file,
            ):
                file.writelines(kept)
        with self._guard("TensorBoard"):
            self._board = TensorBoardWriter(folder / "tensorboard", first_new)
            self._board.hyperparameters(config, progress.step)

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
            self._copy_synthesis(sample)

    def _sentence(self, spoken: Spoken) -> None:
        step, sample_rate, picture = self.progress.step, self.audio.sample_rate, alignment_picture(spoken.frames)
        path = self.folder / "samples" / f"step_{step:08d}" / f"{spoken.name}.wav"
        with self._guard("samples/"):
            write_pieces(path, [spoken.wave], sample_rate)
            imsave(path.with_suffix(".png"), picture)
        if self._board:
            with self._guard("TensorBoard"):
                self._board.audio(f"{spoken.name}/spoken", spoken.wave, sample_rate, step)
                self._board.image(f"{spoken.name}/alignment", picture, step)

    def _copy_synthesis(self, sample: Sample) -> None:
        step, sample_rate = self.progress.step, self.audio.sample_rate
        real, fake = sample.waves
        recording = self.folder / "samples" / "real" / f"{sample.name}.wav"
        new = not recording.exists()
        with self._guard("samples/"):
            if new:
                write_pieces(recording, [real], sample_rate)
            write_pieces(self.folder / "samples" / f"step_{step:08d}" / recording.name, [fake], sample_rate)
        if self._board:
            with self._guard("TensorBoard"):
                if new:
                    self._board.audio(f"{sample.name}/real", real, sample_rate, step)
                self._board.audio(f"{sample.name}/generated", fake, sample_rate, step)
                picture = np.concatenate([spectrogram_picture(mel, sample.mels[0].max()) for mel in sample.mels])
                self._board.image(f"{sample.name}/real_over_generated", picture, step)

    @contextmanager
    def _guard(self, target: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if target not in self._failed:
                self._failed.add(target)
                warn(f"could not write to {target}: {error}. Training goes on, and this is not reported again.")


class TensorBoardWriter:
    """Writes events synchronously. SummaryWriter uses a thread, in which a full disk's error cannot be caught."""

    def __init__(self, folder: Path, first_step: int) -> None:
        """TensorBoard will hide the events of earlier files from `first_step` on."""
        folder.mkdir(exist_ok=True)
        self.path = folder / f"events.out.tfevents.{time.time():.6f}"
        self._write(file_version="brain.Event:2")
        self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def hyperparameters(self, config: Config, step: int) -> None:
        """Every config key, for the HParams tab. It takes only numbers and strings, so other values go as JSON."""
        values = {
            key: value if isinstance(value, int | float | str) else json.dumps(value)
            for key, value in flatten(config.to_dict())
        }
        experiment, session_start, _ = summary.hparams(values, dict.fromkeys(["val/mel", "val/mos"]))
        self._write(step=step, summary=experiment)
        self._write(step=step, summary=session_start)

    def scalar(self, tag: str, value: float, step: int) -> None:
        self._write(step=step, summary=summary.scalar(tag, value))

    def audio(self, tag: str, wave: Wave, sample_rate: int, step: int) -> None:
        self._write(step=step, summary=summary.audio(tag, np.nan_to_num(wave).clip(-1, 1), sample_rate))

    def image(self, tag: str, pixels: Picture, step: int) -> None:
        self._write(step=step, summary=summary.image(tag, pixels, dataformats="HWC"))

    def _write(self, **fields: Any) -> None:
        with self.path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
