"""What `tenuto eval` is given to compare: models, and folders of other systems' audio. Each becomes a row."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tenuto.checkpoints.reader import read_model
from tenuto.checkpoints.upstream.source import model_files
from tenuto.config.schema import flatten
from tenuto.data.audio import SUFFIXES, AudioError, probe
from tenuto.data.clips.corpus import Corpus
from tenuto.data.clips.matching import MatchedFiles
from tenuto.evaluation.results import Row
from tenuto.runtime.messages import TenutoError, note, plural, shorten, warn

LENGTH_TOLERANCE = 0.05  # seconds by which copy synthesis may differ from its recording
PRIVATE_KEYS = ("data.mels", "text.test_sentences", "train.whisper")  # a report is shared, and these may hold paths


def rows_of(names: Sequence[str], config: Path | None, labels: str | None) -> list[Row]:
    """The rows, still without scores. A bad model is refused here, before any work."""
    names = list(dict.fromkeys(names))
    headings = [label.strip() for label in labels.split(",")] if labels else shortest_names(names)
    if not all(headings) or len(headings) != len(names):
        raise TenutoError(f"--labels needs {plural(len(names), 'label')}, separated by commas.")
    rows = [_row_of(name, config) for name in names]
    for row, heading, short in zip(rows, headings, shortest_names(names), strict=True):
        row.system, row.label = heading, heading if headings.count(heading) == 1 else f"{heading} ({short})"
    return rows


def shortest_names(names: list[str]) -> list[str]:
    """As few of the paths' last parts as tell them apart. A checkpoint keeps the name of its run."""
    parts = [[part for part in Path(name).parts if part != "checkpoints"] for name in names]
    first = 2 if any("checkpoints" in Path(name).parts for name in names) else 1
    for count in range(first, max(map(len, parts)) + 1):
        short = ["/".join(each[-count:]) for each in parts]
        if len(set(short)) == len(names) and all(short):
            return short
    return names


def _row_of(name: str, config: Path | None) -> Row:
    path = Path(name).resolve()
    if path.is_dir() and not (path / "checkpoints").is_dir() and not model_files(path):
        return Row(name, is_audio=True)
    pretrained = read_model(name, config)
    network, _ = pretrained.network()
    parameters = sum(weight.numel() for weight in network.parameters())
    row = Row(name, pretrained.config.audio.sample_rate, parameters, is_voice=pretrained.config.is_voice)
    if pretrained.progress:
        row.steps = pretrained.progress.step
        row.base = pretrained.progress.base and re.split(r"[/\\]", pretrained.progress.base)[-1]  # a report is shared
        row.trained_on = pretrained.trained_on
        settings = dict(flatten(pretrained.config.to_dict())) | pretrained.progress.versions
        row.settings = {key: value for key, value in settings.items() if key not in PRIVATE_KEYS}
        if path.is_dir() or path.parent.name == "checkpoints":
            row.run_folder = path if path.is_dir() else path.parents[1]
    return row


def without_training_clips(rows: list[Row], clips: Corpus) -> Corpus:
    """Leave out, for all models, the clips that any of them was trained on."""
    digests = np.frombuffer(clips.digests, np.int64)
    is_unseen = np.ones(len(clips), bool)
    for row in rows:
        if row.trained_on is not None and (seen := np.isin(digests, row.trained_on.numpy())).any():
            is_unseen &= ~seen
            if not is_unseen.any():
                raise TenutoError(f"{row.name} was trained on these clips. Give --data clips that no model has seen.")
            labels = [clips[index].label for index in np.flatnonzero(seen).tolist()]
            warn(f"left out {plural(len(labels), 'clip')} that {row.name} was trained on: {shorten(labels)}.")
    if unknown := [row.label for row in rows if row.trained_on is None]:
        note(f"The training clips of {shorten(unknown)} are not recorded, so make sure that --data has none of them.")
    if tuned := [row.label for row in rows if row.base and row.trained_on is not None]:
        note(f"If the base of {shorten(tuned)} was not a tenuto run, make sure that --data has none of its clips.")
    return clips.select(is_unseen.tolist())


def match_audio(row: Row, clips: Corpus) -> MatchedFiles:
    """Find the folder's sample rate, and whether it is text-to-speech, which is not aligned with the recordings."""
    files, rates, aligned, problem = MatchedFiles(Path(row.name), SUFFIXES, clips), [], 0, ""
    for clip in clips:
        try:
            samples, sample_rate = probe(files.of(clip))
            rates.append(sample_rate)
            aligned += abs(samples / sample_rate - clip.seconds) < LENGTH_TOLERANCE
        except AudioError as error:  # it is named when its clip is scored
            problem = problem or str(error)
    if not rates:
        raise TenutoError(f"{row.name} holds no model, and no clip of --data can be matched with its audio. {problem}.")
    row.sample_rate, row.is_voice = min(rates), 2 * aligned < len(rates)
    if row.is_voice:
        note(f"{row.name} is scored as text-to-speech, since its files differ in length from the recordings.")
    return files
