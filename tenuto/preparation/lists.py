"""Turn long recordings into a list of clips, and let Whisper write or check the clips' transcripts.

The results of the detector and of Whisper are cached as they come, so a command that was killed resumes when it is
repeated. The list is written only at the end.
"""

import csv
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tenuto.data.audio import SUFFIXES, AudioError
from tenuto.data.cache import Cache
from tenuto.data.clips.corpus import Clip
from tenuto.data.clips.entries import Entry, Times
from tenuto.data.clips.inspection import inspect
from tenuto.data.clips.report import Clips
from tenuto.data.clips.scanning import clip_of
from tenuto.data.folders import files_in
from tenuto.evaluation.asr import Transcriber
from tenuto.evaluation.metrics import MetricError
from tenuto.preparation.vad import SpeechDetector
from tenuto.runtime.files import atomic
from tenuto.runtime.messages import TenutoError, duration, note, plural, warn
from tenuto.runtime.progress_bar import counted

DELIMITERS = {".csv": ",", ".txt": "|", ".tsv": "\t", ".jsonl": None, ".json": None}
MIN_CONFIDENCE = 0.25  # the probability of a transcript's least likely token
MAX_CHARACTERS_PER_SECOND = 30  # more is Whisper repeating itself
MAX_CER = 0.2  # a transcript that differs more from Whisper's is suspect


@dataclass
class Line:
    path: Path
    start: float
    end: float
    remarks: list[str]  # why the line should be checked
    text: str = ""


def prepare(sources: list[Path], output: Path, transcriber: Transcriber | None, language: str) -> None:
    """Write a new list of the speech in `sources`, which are recordings or folders."""
    _require_new_list(output)
    if missing := [source for source in sources if not source.exists()]:
        raise TenutoError(f"{missing[0]} does not exist. Give audio files, or folders of them.")
    paths = {os.path.realpath(path): path for source in sources for path in files_in(source, SUFFIXES)}
    if transcriber:
        try:
            transcriber.prompt(language)
        except MetricError as error:
            raise TenutoError(f"{error}. Give --language a code such as en or pt_BR.") from None
    output.parent.mkdir(parents=True, exist_ok=True)
    note("The list is written at the end. If this is interrupted, repeat the command to resume.")
    lines = list(_find_speech(list(paths.values())))
    if not lines:
        raise TenutoError(f"No speech was found in {', '.join(map(str, sources))}.")
    if transcriber:
        _transcribe(lines, transcriber, language)
    _write_list(output, lines, language)
    seconds = sum(line.end - line.start for line in lines)
    advice = "Correct its transcripts before you train a voice" if transcriber else "Fill in its texts to train a voice"
    note(f"{output}: {plural(len(lines), 'clip')}, {duration(seconds)}. {advice}.")


def _find_speech(paths: list[Path]) -> Iterator[Line]:
    detector = SpeechDetector()
    with Cache("prepare", save_every=1) as cache:
        for path in paths:
            try:
                if re.search("[\ud800-\udfff]", str(path.resolve())):  # Python reads stray bytes as these
                    raise AudioError(path, "its path is not UTF-8, so a list cannot hold it; rename it")
                cuts = detector.cuts(path, cache)
                if not cuts:
                    raise AudioError(path, "no speech was found in it")
            except AudioError as error:
                warn(f"left out {error}.")
                continue
            note(f"{path}: found {plural(len(cuts), 'clip')}.")
            for start, end, in_speech in cuts:
                yield Line(path, start, end, ["it is cut where there is no pause"] if in_speech else [])


def _transcribe(lines: list[Line], transcriber: Transcriber, language: str) -> None:
    """Fill in each line's text, and remark on those that look wrong."""
    with Cache("whisper", save_every=1) as cache:
        for line in counted(lines, f"Transcribing {plural(len(lines), 'clip')}"):
            stats = inspect(line.path, Times(line.start, line.end))
            if stats.problem:
                line.remarks.append(stats.problem)
                continue
            clip = clip_of(Entry(line.path, "", language=language), stats)
            line.text, confidence = transcriber.transcribe_clip(clip, cache)
            remarks = {
                "Whisper heard no words": not any(map(str.isalnum, line.text)),
                "Whisper is unsure of a word": confidence < MIN_CONFIDENCE,
                "the text is too long for the audio": len(line.text) > MAX_CHARACTERS_PER_SECOND * clip.seconds,
                "write the digits as words": any(map(str.isdigit, line.text)),
            }
            line.remarks += [remark for remark, applies in remarks.items() if applies]


def find_mismatches(transcriber: Transcriber, clips: Clips) -> list[tuple[Clip, str]]:
    """Add Whisper's transcript and its error rate to each item. Returns the clips that differ much, worst first."""
    ranked = []
    with Cache("whisper", save_every=1) as cache:
        for clip, item in counted(clips, "Transcribing"):
            item.update(heard=None, cer=None)
            try:
                item["heard"] = transcriber.transcribe_clip(clip, cache).text
                item["cer"] = transcriber.error_rates(clip.text, item["heard"], clip.language)["cer"][0]
            except (MetricError, AudioError) as error:
                ranked.append((0, clip, f"it could not be compared with its text: {error}"))
                continue
            if item["cer"] > MAX_CER:
                reason = f"its audio does not match its text ({item['cer']:.0%} of the characters differ)"
                ranked.append((item["cer"], clip, f"{reason}; Whisper hears {item['heard']!r}"))
    return [(clip, reason) for _, clip, reason in sorted(ranked, key=lambda each: -each[0])]


def _require_new_list(output: Path) -> None:
    if output.suffix.lower() not in DELIMITERS:
        raise TenutoError(f"-o {output} must name a list that ends in one of {', '.join(DELIMITERS)}.")
    if output.exists():
        raise TenutoError(f"{output} exists and may hold your corrections. Give -o another name, or delete it.")


def _write_list(output: Path, lines: list[Line], language: str) -> None:
    """Write the list, with a remark at each line that should be checked."""
    delimiter = DELIMITERS[output.suffix.lower()]
    encoding = "utf-8-sig" if delimiter == "," else "utf-8"  # Excel needs the byte-order mark to read UTF-8
    with atomic(output) as temporary, temporary.open("w", encoding=encoding, newline="") as file:
        table = csv.writer(file, delimiter=delimiter or ",", lineterminator="\n")
        for line in lines:
            row, remark = _row(line, output.parent, language), " and ".join(line.remarks)
            if not delimiter:
                file.write(json.dumps(row | ({"check": remark} if remark else {}), ensure_ascii=False) + "\n")
                continue
            if line is lines[0]:
                table.writerow(row.keys())
            if remark:
                file.write(f"# check the next line: {remark}\n")
            table.writerow(row.values())
        _require_new_list(output)  # it may have been made meanwhile
    if doubtful := sum(bool(line.remarks) for line in lines):
        warn(f'{output}: check {plural(doubtful, "doubtful line")} first. Search the list for the word "check".')


def _row(line: Line, folder: Path, language: str) -> dict[str, object]:
    """Its path is relative, so that the list can move together with the recordings."""
    audio = Path(os.path.relpath(line.path.parent.resolve() / line.path.name, folder.resolve())).as_posix()
    # A spreadsheet takes a cell that starts with =, +, - or @ for a formula, and a list takes # for a comment.
    row: dict[str, object] = {"audio": f"./{audio}" if audio.startswith(tuple("#=+-@")) else audio}
    row |= {"start": round(line.start, 3), "end": round(line.end, 3)}
    row |= {"language": language} if language else {}
    return row | {"text": " ".join(line.text.replace("|", " ").split()).lstrip("=+-@ ")}
