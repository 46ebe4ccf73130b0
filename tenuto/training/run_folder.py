"""The run folder: its lock, its configuration file and its checkpoints."""

import re
from pathlib import Path
from typing import Self

import torch
import yaml
from filelock import FileLock, Timeout

import tenuto
from tenuto.checkpoints import format as checkpoint
from tenuto.checkpoints.format import Checkpoint
from tenuto.checkpoints.progress import Progress
from tenuto.config import plugins
from tenuto.config.migration import HEADER
from tenuto.config.schema import Config
from tenuto.data.clips.scanning import Split
from tenuto.runtime.files import PARTIAL, atomic, unless_in_use
from tenuto.runtime.messages import TenutoError, note, warn

LEFT_OUT = "left_out.txt"
LOG_SUFFIXES = {".log", ".txt", ".out", ".err"}  # the user's shell may create a log there before the run starts


class RunFolder:
    """Holds the folder's lock. Nothing is written until `begin`, so refused input leaves no trace."""

    def __init__(self, folder: Path, writes: bool = True) -> None:
        self.folder, self.writes = folder, writes  # only the main rank writes
        self._lock = FileLock(folder / ".lock", timeout=0)

    def __enter__(self) -> Self:
        if self.folder.exists() and not self.folder.is_dir():
            raise TenutoError(f"--out {self.folder} is a file. Name a folder.")
        names = [path.stem for path in checkpoint.numbered(self.folder).values()]
        if self.config_file or any(re.fullmatch(r"step_[-\d]\d{7}", name) for name in names):
            self._acquire()
        elif any(path.suffix not in LOG_SUFFIXES and path.name[0] != "." for path in self.folder.glob("*")):
            raise TenutoError(f"--out {self.folder} holds files that are not a tenuto run. Name a new or empty folder.")
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release(force=True)

    def _acquire(self) -> None:
        try:
            if self.writes:
                self._lock.acquire()
        except Timeout:
            raise TenutoError(
                f"Another process is training in {self.folder}. Stop it, or name another --out."
            ) from None

    def saved(self, base: str | None) -> Checkpoint | None:
        """The checkpoint to resume from, if there is one. `base` is the model that --from names."""
        found = checkpoint.newest(self.folder)
        if found is None:
            if self._lock.is_locked:
                note(f"{self.folder} has no checkpoint yet, so the run starts again at step 0.")
            return None
        saved = found[1]
        if base and base != saved.progress.base:
            raise TenutoError(
                f"{self.folder} already holds a run, which started from {saved.progress.base or 'scratch'}. Leave out "
                "--from to resume it, or name a new --out."
            )
        return saved

    @property
    def config_file(self) -> Path | None:
        """The config.yaml that the run wrote, which the user may have edited."""
        path = self.folder / "config.yaml"
        return path if _is_ours(path) else None

    def begin(self, config: Config, progress: Progress, split: Split) -> None:
        """Lock the folder and write the configuration. Update `progress` if the data has changed."""
        _note_changed_data(progress, split)
        _record_versions(progress)
        if not self.writes:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        if not self._lock.is_locked and checkpoint.numbered(self.folder):
            raise TenutoError(f"Another run has begun in {self.folder} meanwhile. Name another --out.")
        self._acquire()
        with atomic(self.folder / "config.yaml", skip_if_in_use=True) as scratch:
            values = config.to_dict()
            if config.train.steps == config.schedule[-1].steps.stop:  # so that a longer stage makes a longer run
                del values["train"]["steps"]
            text = yaml.safe_dump(values, sort_keys=False, default_flow_style=False)
            versions = ", ".join(f"{name} {version}" for name, version in progress.versions.items())
            scratch.write_text(f"{HEADER}# It last ran with {versions}.\n{text}", encoding="utf-8")
        if split.left_out or (self.folder / LEFT_OUT).exists():
            with atomic(self.folder / LEFT_OUT, skip_if_in_use=True) as scratch:
                scratch.write_text("".join(f"{line}\n" for line in split.left_out), "utf-8", "backslashreplace")
        (self.folder / "checkpoints").mkdir(exist_ok=True)
        for leftover in (self.folder / "checkpoints").glob(f".*{PARTIAL}"):
            leftover.unlink()
        for step, path in checkpoint.numbered(self.folder).items():
            if step > progress.step:  # it could not be read, and must not count towards train.keep_checkpoints
                with unless_in_use(path):
                    path.replace(path.with_suffix(".damaged"))

    def save(self, current: Checkpoint, best: bool, final: bool, by_time: bool) -> Path:
        """Older checkpoints are deleted only after the new one is completely written.

        One that is saved `by_time` lasts only until the next, and does not count towards train.keep_checkpoints.
        """
        progress = current.progress
        path = self._numbered(progress.step)
        aliases = [path.with_name(name) for name, wanted in (("best.pt", best), ("final.pt", final)) if wanted]
        if not self.writes:
            return aliases[-1] if final else path
        outdated = [] if progress.autosaved in (None, progress.step) else [self._numbered(progress.autosaved or 0)]
        progress.autosaved = progress.step if by_time else None
        replaced = checkpoint.write(current, path, aliases)
        if best and aliases[0] not in replaced:  # best.pt still holds the earlier weights
            progress.best = progress.best_score = None
            replaced = checkpoint.write(current, path, aliases[1:])
        if not by_time:
            kept = [each for each in checkpoint.numbered(self.folder).values() if each not in outdated]
            outdated += kept[: -current.config.train.keep_checkpoints]
        for old in outdated:
            with unless_in_use(old):
                old.unlink(missing_ok=True)
        return aliases[-1] if final and aliases[-1] in replaced else path

    def _numbered(self, step: int) -> Path:
        return self.folder / "checkpoints" / f"step_{step:08d}.pt"


def _is_ours(config: Path) -> bool:
    if not config.is_file():
        return False
    with config.open("rb") as file:
        return HEADER.strip().encode() in file.read(200)


def _record_versions(progress: Progress) -> None:
    versions = {"tenuto": tenuto.__version__, "PyTorch": str(torch.__version__), **plugins.digests()}
    for name, before in progress.versions.items():
        if name in plugins.digests() and before != versions[name]:
            warn(f"the plug-in {name} has changed since the checkpoint, from {before} to {versions[name]}.")
        elif before != versions.get(name, before):
            note(f"The checkpoint was made with {name} {before}, and the run goes on with {versions[name]}.")
    progress.versions = versions


def _note_changed_data(progress: Progress, split: Split) -> None:
    if progress.training_data not in ("", split.training.fingerprint):
        note("The training clips have changed since the checkpoint.")
        progress.end_epoch()
    elif progress.training_audio not in ("", split.training.audio_fingerprint):
        note("The audio of some training clips has changed since the checkpoint.")
    same_audio = progress.validation_audio in ("", split.validation.audio_fingerprint)
    if progress.validation_data not in ("", split.validation.fingerprint) or not same_audio:
        note("The validation clips have changed, so best.pt will be scored again on the new ones.")
        progress.forget_scores()
    progress.training_data, progress.validation_data = split.training.fingerprint, split.validation.fingerprint
    progress.training_audio = split.training.audio_fingerprint
    progress.validation_audio = split.validation.audio_fingerprint
    progress.held_out = split.held_out or progress.held_out
