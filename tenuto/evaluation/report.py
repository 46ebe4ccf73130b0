"""An evaluation's results as a table in the terminal, and as one page that needs no other file."""

import io
from base64 import b64encode
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

import soundfile
from matplotlib import colormaps
from matplotlib.image import imsave
from rich import box
from rich.table import Table

from tenuto.evaluation.metrics import Pair
from tenuto.evaluation.results import Results, Sound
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
    "sample_rate": ("rate in Hz", "{:,}"),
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
PICTURE_RANGE = 12.0  # nats below full scale


def _caption(found: dict[str, Any]) -> str:
    heard = f" Error rates by {found['whisper']}." if found["whisper"] else ""
    return (
        f"{plural(found['clips'], 'clip')}, {duration(found['seconds'])}, scored at {found['sample_rate']:,} Hz. "
        f"Means, with 95% intervals over clips. Speed on {found['device']}.{heard}"
    )


def _cells(found: dict[str, Any]) -> list[list[str]]:
    """A column for each model, under a row of their names."""
    models = found["models"]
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
    found = results.to_dict()
    names, *rows = _cells(found)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for name in names:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*row)
    note(_caption(found) + "\n")
    stdout.print(table)


def page_in(folder: Path) -> Path:
    """Where the page will go. Only an earlier page of ours is replaced."""
    path = folder / "index.html"
    if folder.is_file() or (path.exists() and b"<title>tenuto eval</title>" not in path.read_bytes()[:200]):
        raise TenutoError(f"--report {folder} would overwrite something else. Name a new folder.")
    return path


def write_page(results: Results, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as scratch, scratch.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(_page(results))


def _page(results: Results) -> Iterator[str]:
    found = results.to_dict()
    yield f"{HEAD}<h1>tenuto eval</h1><p>{escape(_caption(found))}</p><table>"
    for number, cells in enumerate(_cells(found)):
        tag = "td" if number else "th"
        yield "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"
    yield "</table><ul>"
    for row in results.rows:
        for metric, scores in row.scores.items():
            for clip, reason in scores.failed.items():
                yield f"<li>{escape(f'{row.name} has no {metric} for {clip}: {reason}.')}</li>\n"
    yield "</ul>"
    for index in sorted({sound.clip for row in results.rows for sound in row.sounds}):
        shown = results.clips[index]
        yield f'<section><h2>{escape(shown.name)}</h2><p dir="auto">{escape(shown.text)}</p><div>'
        for row in results.rows:
            yield from (_figure(row.name, sound, results.rate) for sound in row.sounds if sound.clip == index)
        yield "</div></section>\n"


def _figure(name: str, sound: Sound, rate: int) -> str:
    wave, audio, picture = sound.wave.clip(-1, 1), io.BytesIO(), io.BytesIO()
    soundfile.write(audio, wave, rate, format="WAV")
    levels = 1 + (Pair(wave[None], rate).mels[0, ::-1] - 2) / PICTURE_RANGE
    imsave(picture, colormaps["magma"](levels, bytes=True), format="png")
    label = escape(name + ", from the text" * (sound.kind == "spoken"))
    return (
        f'<figure><img alt="log-mel spectrogram" src="data:image/png;base64,{b64encode(picture.getvalue()).decode()}">'
        f'<audio controls src="data:audio/wav;base64,{b64encode(audio.getvalue()).decode()}"></audio>'
        f"<figcaption>{label}</figcaption></figure>\n"
    )
