"""An evaluation's results as a table in the terminal, and as a self-contained HTML page."""

import csv
import io
import json
import re
from base64 import b64encode
from collections import Counter, defaultdict
from collections.abc import Iterator
from html import escape
from itertools import product
from pathlib import Path
from typing import Any

import soundfile
from librosa.display import specshow
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from rich import box
from rich.table import Column, Table

from tenuto.checkpoints.progress import read_metrics
from tenuto.data.audio import Wave
from tenuto.data.limiter import Limiter
from tenuto.evaluation.metrics import Pair, measuring_spec
from tenuto.evaluation.results import METRICS, Results, Row, mean
from tenuto.evaluation.systems import shortest_names
from tenuto.evaluation.verdict import MIN_CLIPS, Difference, differences, winner
from tenuto.runtime.files import atomic
from tenuto.runtime.messages import TenutoError, duration, note, plural, shorten, stdout

FACTS = {  # the lines below the metrics: heading and format
    "steps": ("training steps", "{:,}"),
    "base": ("fine-tuned from", "{}"),
    "sample_rate": ("sample rate in Hz", "{:,}"),
    "parameters": ("parameters", "{:,}"),
    "speed": ("times real time", "{:,.1f}"),
    "peak_mib": ("peak tensors in MiB", "{:,.0f}"),
}
HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>tenuto eval</title>
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px system-ui, sans-serif; margin: 2em }
table { border-collapse: collapse; margin-bottom: 2em }
th, td { border-bottom: 1px solid #ccc; padding: .4em .8em; text-align: left; white-space: pre-line }
section > div { display: flex; flex-wrap: wrap; gap: 1em }
figure { width: 600px; margin: 0; overflow-wrap: anywhere }
figure img, audio { display: block; width: 600px }
#curves { max-width: 100% }
</style>
"""
CSV_COLUMNS = ("model", "clip", "text")
CURVES = ("val/mos", "val/mel", "loss/discriminator", "loss/adversarial")


def _caption(results: Results) -> str:
    clips = f"{plural(len(results.clips), 'clip')}, {duration(results.clips.seconds)}"
    whisper = f" Error rates by {results.whisper}." if results.whisper else ""
    return (
        f"{clips}, scored at {results.sample_rate:,} Hz. "
        f"Means, with 95% intervals over clips. Speed on {results.device}.{whisper}"
    )


def _cells(results: Results) -> list[list[str]]:
    """The table's text: a header of names, then a line for each metric, with a column for each model."""
    models = [row.to_dict() for row in results.rows if row.outcomes]
    lines = [["which is better", *(model["label"] for model in models)]]
    for key, (title, better, decimals) in METRICS.items():
        heading = f"{title}, {better}" if better else title
        lines.append([heading, *(_cell(model["metrics"].get(key), decimals) for model in models)])
    for key, (heading, pattern) in FACTS.items():
        lines.append([heading, *(_fact(model, key, pattern) for model in models)])
    return [line for line in lines if any(line[1:])]


def _speaker_means(results: Results) -> dict[str, dict[str, dict[str, float]]]:
    """By speaker, then by model, then by metric."""
    clips = defaultdict(list)
    for speaker, clip in zip(results.clips.speakers(), results.clips, strict=True):
        clips[speaker].append(clip.label)
    means: dict[str, dict[str, dict[str, float]]] = {}
    for speaker, labels in zip(shortest_names(list(clips)), clips.values(), strict=True):
        means[speaker] = {row.label: {} for row in results.rows if row.outcomes}
        for row, key in product(results.rows, METRICS):
            scores = row.scores(key)
            if own := [scores[label] for label in labels if label in scores]:
                means[speaker][row.label][key] = mean(own)
    return means


def _speaker_cells(results: Results) -> list[list[str]]:
    """A table with a line for each speaker and model, and a column for each metric."""
    keys = [key for key in METRICS if any(row.scores(key) for row in results.rows)]
    lines = [["speaker", "model", *keys]]
    for speaker, models in _speaker_means(results).items():
        for label, means in models.items():
            cells = [f"{means[key]:.{METRICS[key].decimals}f}" if key in means else "" for key in keys]
            lines.append([speaker, label, *cells])
    return lines


def _differences(results: Results) -> dict[str, list[Difference]]:
    return {key: found for key in METRICS if (found := differences(results.rows, key))}


def _difference_cells(by_metric: dict[str, list[Difference]]) -> list[list[str]]:
    """A table with a line for each metric, and a column for each pair of systems."""
    pairs = list(dict.fromkeys(each[:2] for found in by_metric.values() for each in found))
    lines = [["difference", *(f"{system} minus {other}" for system, other in pairs)]]
    for key, found in by_metric.items():
        title, better, decimals = METRICS[key]
        pattern = "{:+.{n}f} ({:+.{n}f} to {:+.{n}f}) on {:,} clips"
        cells = {each[:2]: pattern.format(each.mean, *each.interval, each.clips, n=decimals) for each in found}
        lines.append([f"{title}, {better}", *(cells.get(pair, "") for pair in pairs)])
    return lines if pairs else []


def _verdicts(results: Results, by_metric: dict[str, list[Difference]]) -> list[str]:
    """Sentences that say which system is best on which metrics."""
    runs = Counter(row.system for row in results.rows if row.system)
    if len(runs) < 2:
        return []
    if not by_metric:
        return [f"No winner is named from fewer than {MIN_CLIPS} clips that all systems have scores for."]
    titles: dict[str, list[str]] = {}
    for key, found in by_metric.items():
        best = winner(found, key)
        claim = f"{best.system} is best" if best.is_clear else "There is no clear winner"
        titles.setdefault(claim, []).append(METRICS[key].title)
    sentences = [f"{claim} on: {', '.join(won)}." for claim, won in titles.items()]
    if max(runs.values()) == 1 and any(row.steps is not None for row in results.rows):
        sentences.append("That holds for these runs. To cover other seeds, give each one the label of its system.")
    return sentences


def _differing_settings(results: Results) -> list[list[str]]:
    """A table of the keys and versions in which the runs differ."""
    runs = [row for row in results.rows if row.settings and not row.refinements]
    lines = []
    for key in dict.fromkeys(key for row in runs for key in row.settings):
        values = [json.dumps(row.settings.get(key), ensure_ascii=False) for row in runs]
        lines += [[key, *values]] if len(set(values)) > 1 else []
    return [["setting", *(row.label for row in runs)], *lines] if lines else []


def to_json(results: Results) -> dict[str, Any]:
    """What --json prints."""
    recordings, *models = (row.to_dict() for row in results.rows if row.outcomes)
    by_metric, names = _differences(results), {row.system: row.name for row in reversed(results.rows)}
    best = {key: winner(found, key) for key, found in by_metric.items()}
    return {
        "clips": len(results.clips),
        "seconds": results.clips.seconds,
        "sample_rate": results.sample_rate,
        "device": results.device,
        "whisper": results.whisper,
        "models": models,
        "differences": {key: [each._asdict() for each in found] for key, found in by_metric.items()},
        "winners": {key: {"name": names[each.system], "clear": each.is_clear} for key, each in best.items()},
        "recordings": recordings,
        "speakers": _speaker_means(results),
    }


def _fact(model: dict[str, Any], key: str, pattern: str) -> str:
    if model[key] is None:
        return "unknown" if key == "steps" and model["parameters"] else ""
    return pattern.format(model[key])


def _cell(scores: dict[str, Any] | None, decimals: int) -> str:
    if scores is None:
        return ""
    lines = [] if scores["mean"] is None else [f"{scores['mean']:.{decimals}f}"]
    if scores["interval"]:
        lines.append("({:.{n}f} to {:.{n}f})".format(*scores["interval"], n=decimals))
    if scores["failed"]:
        lines.append(f"{len(scores['failed']):,} failed")
    return "\n".join(lines)


def print_table(results: Results, by_speaker: bool) -> None:
    note(_caption(results) + "\n")
    by_metric = _differences(results)
    speakers = _speaker_cells(results) if by_speaker else []
    for names, *lines in filter(None, (_cells(results), speakers, _difference_cells(by_metric))):
        table = Table(*(Column(name, overflow="fold") for name in names), box=box.SIMPLE_HEAD, show_edge=False)
        for line in lines:
            table.add_row(*line)
        stdout.print(table, "")
    if keys := [key for key, *_ in _differing_settings(results)[1:]]:
        note(f"The runs differ in {shorten(keys)}.")
    note("\n".join(_verdicts(results, by_metric)))


def write_csv(results: Results, path: Path) -> None:
    """One line for each model and clip. A spreadsheet would run a text that starts with = as a formula."""
    metrics = [key for key in METRICS if any(row.scores(key) for row in results.rows)]
    names = set(results.clips.names())
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as scratch, scratch.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        table = csv.writer(file)
        table.writerow([*CSV_COLUMNS, *metrics])
        for row in results.rows:
            columns = [row.scores(key) for key in metrics]
            for clip in results.clips:
                name = clip.name if len(names) == len(results.clips) else clip.label
                texts = [re.sub(r"^(?=\s*[-=+@])", "'", text) for text in (row.label, name, clip.text)]
                table.writerow([*texts, *(each[clip.label].value if clip.label in each else "" for each in columns)])
    note(f"Wrote {path}.")


def check_csv(path: Path) -> None:
    """An existing file is replaced only if it is an earlier result."""
    if path.is_dir() or (path.exists() and ",".join(CSV_COLUMNS).encode() not in path.read_bytes()[:30]):
        raise TenutoError(f"--csv {path} would overwrite something else. Name a new file.")


def page_in(folder: Path) -> Path:
    """The path of the page. An existing file is replaced only if it is an earlier report."""
    path = folder / "index.html"
    if folder.is_file() or (path.exists() and b"<title>tenuto eval</title>" not in path.read_bytes()[:200]):
        raise TenutoError(f"--report {folder} would overwrite something else. Name a new folder.")
    return path


def write_page(results: Results, path: Path, by_speaker: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as scratch, scratch.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(_page(results, by_speaker))
    note(f"Wrote {path}.")


def _page(results: Results, by_speaker: bool) -> Iterator[str]:
    yield f"{HEAD}<h1>tenuto eval</h1><p>{escape(_caption(results))}</p>"
    by_metric = _differences(results)
    yield from _html_table(_cells(results))
    if by_speaker:
        yield from _html_table(_speaker_cells(results))
    yield from _html_table(_difference_cells(by_metric))
    yield from (f"<p>{escape(sentence)}</p>\n" for sentence in _verdicts(results, by_metric))
    yield from _html_table(_differing_settings(results))
    yield from _curves([row for row in results.rows if row.run_folder])
    yield "<ul>"
    for row in results.rows:
        yield from (f"<li>{escape(failure)}</li>\n" for failure in row.failures)
    yield "</ul>"
    for index in sorted(set().union(*(row.excerpts for row in results.rows))):
        shown = results.clips[index]
        yield f'<section><h2>{escape(shown.name)}</h2><p dir="auto">{escape(shown.text)}</p><div>'
        for row in results.rows:
            for caption, wave in row.excerpts.get(index, {}).items():
                yield _figure(caption, Limiter(results.sample_rate).whole(wave), results.sample_rate)
        yield "</div></section>\n"


def _html_table(lines: list[list[str]]) -> Iterator[str]:
    yield "<table>"
    for number, cells in enumerate(lines):
        tag = "td" if number else "th"
        yield "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"
    yield "</table>"


def _curves(rows: list[Row]) -> Iterator[str]:
    """The training curves of the runs. The legend is HTML, because matplotlib's font cannot show every name."""
    logs = [list(read_metrics(row.run_folder)) for row in rows if row.run_folder]
    keys = [key for key in CURVES if any(key in line for lines in logs for line in lines)]
    if not keys:
        return
    figure = Figure(figsize=(4 * len(keys), 3), layout="constrained")
    for key, axes in zip(keys, figure.subplots(1, len(keys), sharex=True, squeeze=False)[0], strict=True):
        axes.set(title=key, xlabel="step")
        for number, (row, lines) in enumerate(zip(rows, logs, strict=True)):
            if points := {line["step"]: line[key] for line in lines if line.get(key) is not None}:
                axes.plot(list(points), list(points.values()), f"C{number}", marker="." if len(points) < 50 else "")
                axes.axvline(row.steps, color=f"C{number}", linestyle=":")
    yield f'<h2>Training</h2><img id="curves" alt="training curves" src="{_picture_url(figure)}"><p>'
    for number, row in enumerate(rows):
        yield f'<span style="color: {to_hex(f"C{number}")}">■</span> {escape(row.label)}<br>'
    yield "A dotted line marks the step that was scored. Each run was validated on its own clips.</p>\n"


def _data_url(media_type: str, content: io.BytesIO) -> str:
    return f"data:{media_type};base64,{b64encode(content.getvalue()).decode()}"


def _picture_url(figure: Figure) -> str:
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return _data_url("image/png", picture)


def _figure(caption: str, wave: Wave, sample_rate: int) -> str:
    audio = io.BytesIO()
    soundfile.write(audio, wave, sample_rate, format="WAV")
    figure = Figure(figsize=(6, 2.8), dpi=100, layout="constrained")
    mel = Pair(wave[None], sample_rate).mels[0]
    hop = measuring_spec(sample_rate).hop
    levels = (-10, 2)  # all pictures get the same colours. The log-mel of speech at full scale reaches about 2
    specshow(mel, sr=sample_rate, hop_length=hop, x_axis="s", y_axis="mel", cmap="magma", clim=levels, ax=figure.gca())
    return (
        f"<figure><figcaption>{escape(caption)}</figcaption>"
        f'<img alt="log-mel spectrogram" src="{_picture_url(figure)}">'
        f'<audio controls src="{_data_url("audio/wav", audio)}"></audio></figure>\n'
    )
