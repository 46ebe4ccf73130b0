"""Which checkpoint a run folder gives: best.pt if it leads clearly, and otherwise the last."""

from pathlib import Path

from tenuto.checkpoints import format as checkpoint
from tenuto.checkpoints.format import Checkpoint
from tenuto.checkpoints.progress import Progress, read_metrics
from tenuto.checkpoints.safe_load import UnreadableError, read_tensors
from tenuto.runtime.messages import warn

MOS_FLOOR = 2.5  # lower predictions are no ranking: silence gets 2.0, and diverged generators up to 2.4
MARGINS = {"val/mos": 0.1, "val/score": 0.2}  # a smaller lead is taken for noise
MEL_MARGIN = 1.1  # the same, as a ratio


def best_path(run: Path) -> Path:
    return run / "checkpoints" / "best.pt"


def read_best(run: Path) -> Checkpoint | None:
    path = best_path(run)
    try:
        return checkpoint.parse(path, read_tensors(path)) if path.is_file() else None
    except UnreadableError:
        warn(f"{path} is damaged, and is not used.")
        return None


def lead_of_best(run: Path, progress: Progress, is_voice: bool) -> str | None:
    """Describe the lead of best.pt over the run's last validation, if it is clear."""
    validations = [line for line in read_metrics(run) if "val/mel" in line and line["step"] <= progress.step]
    if progress.best is None or not validations:
        return None
    last, name = validations[-1], progress.best_by
    if None in last.values():
        return f"the validation at step {last['step']:,} was not finite"
    # A voice's val/mos is that of copy synthesis, which says little of how it speaks.
    has_mos = name in last and (name == "val/score" or not is_voice)
    if progress.best_score is not None and has_mos and max(progress.best_score, last[name]) > MOS_FLOOR:
        best, is_clear = progress.best_score, progress.best_score > last[name] + MARGINS[name]
    else:
        name = "val/mel"
        best, is_clear = progress.best, last[name] > MEL_MARGIN * progress.best
    return f"its {name} is {best:.2f}, against {last[name]:.2f} at step {last['step']:,}" if is_clear else None


def choose(run: Path) -> tuple[Checkpoint, str] | None:
    """The checkpoint that the folder gives, and a sentence that says which it is. None if it has no checkpoint."""
    if not (newest := checkpoint.newest(run, lazy=True)):
        return None
    path, last = newest
    lead = lead_of_best(run, last.progress, last.config.is_voice)
    if not lead or not (best := read_best(run)):
        return last, f"{run} gives its last checkpoint, from step {last.progress.step:,}."
    origin = "before any training" if best.progress.step == 0 else f"step {best.progress.step:,}"
    return best, f"{run} gives best.pt, from {origin}: {lead}. For the last checkpoint, name {path}."
