"""An evaluation's results as a table in the terminal, and as a self-contained HTML page."""

import io
from base64 import b64encode
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

import soundfile
from matplotlib.image import imsave
from rich import box
from rich.table import Table

from tenuto.evaluation.metrics import Pair
from tenuto.evaluation.results import Excerpt, Results
from tenuto.pictures import spectrogram_picture
from tenuto.runtime.files import atomic
from tenuto.runtime.messages import TenutoError, duration, note, plural, stdout

METRICS = {  # heading and decimals
    "mel_l1": ("mel L1, lower", 3),
    "stft_error": ("STFT error, lower", 3),
    "mcd": ("MCD in dB, lower", 2),
    "pitch_error": ("pitch in cents, lower", 0),
    "voicing_f1": ("voicing F1, higher", 3),
    "stoi": ("STOI, higher", 3),
    "pesq": ("PESQ, higher", 2),
    "wer": ("word errors, lower", 3),
    "cer": ("character errors, lower", 3),
}
COSTS = {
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
table { border-collapse: collapse }
th, td { border-bottom: 1px solid #ccc; padding: .4em .8em; text-align: left; white-space: pre-line }
section > div { display: flex; gap: 1em; overflow-x: auto }
figure { flex: 0 0 320px; margin: 0; overflow-wrap: anywhere }
img, audio { display: block; width: 320px } img { height: 160px }
</style>
"""
FULL_SCALE = 2.0  # about the largest log-mel value of speech at full scale


def _caption(summary: dict[str, Any]) -> str:
    whisper = f" Error rates by {summary['whisper']}." if summary["whisper"] else ""
    return (
        f"{plural(summary['clips'], 'clip')}, {duration(summary['seconds'])}, scored at {summary['sample_rate']:,} Hz. "
        f"Means, with 95% intervals over clips. Speed on {summary['device']}.{whisper}"
    )


def _cells(summary: dict[str, Any]) -> list[list[str]]:
    """The table's text: a header of names, then a line for each metric, with a column for each model."""
    models = summary["models"]
    rows = [["which is better", *(model["name"] for model in models)]]
    for name, (heading, decimals) in METRICS.items():
        if any(name in model["metrics"] for model in models):
            rows.append([heading, *(_cell(model["metrics"].get(name), decimals) for model in models)])
    for name, (heading, pattern) in COSTS.items():
        rows.append([heading, *(pattern.format(model[name]) if model[name] else "" for model in models)])
    return rows


def _cell(scores: dict[str, Any] | None, decimals: int) -> str:
    if scores is None:
        return ""
    lines = [] if scores["mean"] is None else [f"{scores['mean']:.{decimals}f}"]
    if scores["interval"]:
        lines.append("({:.{n}f} to {:.{n}f})".format(*scores["interval"], n=decimals))
    if scores["failed"]:
        lines.append(f"{len(scores['failed']):,} failed")
    return "\n".join(lines)


def print_table(results: Results) -> None:
    summary = results.to_dict()
    names, *rows = _cells(summary)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for name in names:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*row)
    note(_caption(summary) + "\n")
    stdout.print(table)


def page_in(folder: Path) -> Path:
    """The path of the page. An existing file is replaced only if it is an earlier report."""
    path = folder / "index.html"
    if folder.is_file() or (path.exists() and b"<title>tenuto eval</title>" not in path.read_bytes()[:200]):
        raise TenutoError(f"--report {folder} would overwrite something else. Name a new folder.")
    return path


def write_page(results: Results, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as scratch, scratch.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(_page(results))


def _page(results: Results) -> Iterator[str]:
    summary = results.to_dict()
    yield f"{HEAD}<h1>tenuto eval</h1><p>{escape(_caption(summary))}</p><table>"
    for number, cells in enumerate(_cells(summary)):
        tag = "td" if number else "th"
        yield "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"
    yield "</table><ul>"
    for row in results.rows:
        for metric, scores in row.scores.items():
            for clip, reason in scores.failed.items():
                yield f"<li>{escape(f'{row.name} has no {metric} for {clip}: {reason}.')}</li>\n"
    yield "</ul>"
    for index in sorted({excerpt.clip for row in results.rows for excerpt in row.excerpts}):
        shown = results.clips[index]
        yield f'<section><h2>{escape(shown.name)}</h2><p dir="auto">{escape(shown.text)}</p><div>'
        for row in results.rows:
            yield from (
                _figure(row.name, excerpt, results.sample_rate) for excerpt in row.excerpts if excerpt.clip == index
            )
        yield "</div></section>\n"


def _figure(name: str, excerpt: Excerpt, sample_rate: int) -> str:
    wave, audio, picture = excerpt.wave.clip(-1, 1), io.BytesIO(), io.BytesIO()
    soundfile.write(audio, wave, sample_rate, format="WAV")
    imsave(picture, spectrogram_picture(Pair(wave[None], sample_rate).mels[0], FULL_SCALE), format="png")
    label = escape(name + ", from the text" * (excerpt.kind == "text-to-speech"))
    return (
        f'<figure><img alt="log-mel spectrogram" src="data:image/png;base64,{b64encode(picture.getvalue()).decode()}">'
        f'<audio controls src="data:audio/wav;base64,{b64encode(audio.getvalue()).decode()}"></audio>'
        f"<figcaption>{label}</figcaption></figure>\n"
    )
