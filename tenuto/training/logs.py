"""A run's logs: metrics.jsonl, TensorBoard and samples/. A failure to write them never ends the run."""

import json
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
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

from tenuto.checkpoints.progress import Progress, read_metrics
from tenuto.config.schema import Config, flatten
from tenuto.data.audio import Wave, write_pieces
from tenuto.data.limiter import Limiter
from tenuto.runtime.files import atomic
from tenuto.runtime.messages import warn
from tenuto.training.validation import Sample, Spoken

DYNAMIC_RANGE = 12.0  # of the spectrograms, in natural-log units: 104 dB


class Logs:
    def __init__(self, folder: Path, config: Config, progress: Progress) -> None:
        self.folder, self.sample_rate, self.progress = folder, config.audio.sample_rate, progress
        self._failed: set[str] = set()
        self._events = folder / "tensorboard" / f"events.out.tfevents.{time.time():.6f}"
        # A killed run may have logged steps after its last checkpoint. Drop them, because they will be repeated.
        first_new = progress.step + (progress.step != 0 or progress.validated == 0)
        with self._guard("metrics.jsonl"):
            kept = (json.dumps(line) + "\n" for line in read_metrics(folder) if line["step"] < first_new)
            path = folder / "metrics.jsonl"
            with atomic(path, skip_if_in_use=True) as scratch, scratch.open("w", encoding="utf-8") as file:
                file.writelines(kept)
        with self._guard("TensorBoard"):
            self._events.parent.mkdir(exist_ok=True)
            self._event(file_version="brain.Event:2")
            self._event(step=first_new, session_log=SessionLog(status=SessionLog.START))  # hides the same steps
            self._summaries(*_hyperparameters(config))

    def scalars(self, values: dict[str, float]) -> None:
        position = {"step": self.progress.step, "epoch": self.progress.epoch_of_step}
        line = {name: value if math.isfinite(value) else None for name, value in values.items()}
        with self._guard("metrics.jsonl"), (self.folder / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(position | line) + "\n")
        with self._guard("TensorBoard"):
            self._summaries(*(summary.scalar(name, value) for name, value in values.items()))

    def show(self, sample: Sample | Spoken) -> None:
        path = self.folder / "samples" / f"step_{self.progress.step:08d}" / f"{sample.name}.wav"
        if isinstance(sample, Spoken):
            tag = "alignment"
            picture = _coloured(_alignment(sample.frames))
            self._audio(path, f"{sample.name}/spoken", sample.wave)
            with self._guard("samples/"):
                imsave(path.with_suffix(".png"), picture)
        else:
            real, fake = sample.waves
            if not (recording := self.folder / "samples" / "real" / path.name).exists():
                self._audio(recording, f"{sample.name}/real", real)
            self._audio(path, f"{sample.name}/generated", fake)
            tag = "real_over_generated"
            picture = _coloured(1 + (np.concatenate(sample.mels[::-1]) - sample.mels[0].max()) / DYNAMIC_RANGE)
        with self._guard("TensorBoard"):
            self._summaries(summary.image(f"{sample.name}/{tag}", picture, dataformats="HWC"))

    def _audio(self, path: Path, tag: str, wave: Wave) -> None:
        with self._guard("samples/"):
            write_pieces(path, [wave], self.sample_rate)
        with self._guard("TensorBoard"):
            limited = Limiter(self.sample_rate).whole(np.nan_to_num(wave))
            self._summaries(summary.audio(tag, limited, self.sample_rate))

    def _summaries(self, *summaries: Any) -> None:
        for each in summaries:
            self._event(step=self.progress.step, summary=each)

    def _event(self, **fields: Any) -> None:
        """SummaryWriter is not used, since it writes in a thread, where a full disk's error cannot be caught."""
        with self._events.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())

    @contextmanager
    def _guard(self, target: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if target not in self._failed:
                self._failed.add(target)
                warn(f"could not write to {target}: {error}. Training goes on, and this is not reported again.")


def _alignment(durations: list[int], height: int = 240, width: int = 480) -> NDArray[np.floating]:
    """Time runs to the right and tokens upwards. Each token is a bar as long as its duration."""
    columns = np.cumsum([0, *durations]) * width // sum(durations)
    rows = np.arange(len(durations) + 1) * height // len(durations)
    levels = np.zeros((height, width))
    for (left, right), (low, high) in zip(pairwise(columns), pairwise(rows), strict=True):
        levels[low : max(high, low + 1), left : max(right, left + 1)] = 1
    return levels


def _coloured(levels: NDArray[np.floating]) -> NDArray[np.uint8]:
    """An RGB picture (height, width, 3) of levels from 0 to 1. Their first row goes at the bottom."""
    return np.ascontiguousarray(colormaps["magma"](levels[::-1], bytes=True)[..., :3])


def _hyperparameters(config: Config) -> tuple[Any, Any]:
    """Every config key, for the HParams tab. It takes only numbers and strings, so other values go as JSON."""
    values = {
        key: value if isinstance(value, int | float | str) else json.dumps(value)
        for key, value in flatten(config.to_dict())
    }
    experiment, session_start, _ = summary.hparams(values, dict.fromkeys(["val/mel", "val/mos"]))
    return experiment, session_start
