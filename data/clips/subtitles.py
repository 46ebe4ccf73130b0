"""Timed transcripts of a long recording: SubRip (.srt), WebVTT (.vtt) and Audacity's labels (.txt).

pysubs2 is not used. It puts a cue's name, a NOTE or a cue with broken times into the text before it, drops a last line
that is a number, and gives no line numbers.
"""

import html
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, pairwise
from pathlib import Path

from tenuto.data.clips.tables import Record, Table, numbered_lines
from tenuto.runtime.files import TextReader
from tenuto.runtime.messages import note, plural, shorten, warn
from tenuto.runtime.units import timestamp

SUBTITLE_SUFFIXES = (".srt", ".vtt")
SECONDS = r"\d+(?:[.,]\d+(?:[eE][-+]?\d+)?|[eE][-+]\d+)"  # 0.5, 5.0e-01 or 5e-01; a whole number may be a clip's id
LABEL = re.compile(rf'^ *"?{SECONDS}"?[\t;,]"?{SECONDS}', re.MULTILINE)
TIMING = re.compile(r"((?:\d+:)?\d+:\d+[.,]\d+|\d+:\d+:\d+)\s*--?>\s*(\S+)")
BREAK = re.compile(r"(?i)<br ?/?>|\\[nh]")
MARKUP = re.compile(r"<r[tp]>[^<>]*|</?\w[^<>]*>|\{\\[^{}]*\}")  # the first is a ruby annotation, with its text
VOICE_TAG = re.compile(r"<v(?:\.[^\s<>]+)?\s++([^<>]+)>")
BRACKETS = ("()", "[]", "（）", "［］", "【】", "〔〕", "〖〗", "﴾﴿", "༼༽")  # noqa: RUF001 (「」 and 《》 quote speech)
ENCLOSED = (rf"\{pair[0]}[^\{pair[0]}\{pair[1]}]+\{pair[1]}" for pair in BRACKETS)
SOUND = re.compile(rf"(?<!\[)(?:{'|'.join(ENCLOSED)})|[♪♫]")  # such as [Music] and (laughs), but not [[phonemes]]
DASH = re.compile(r"^[-\u2010-\u2015]\s*(?=\D)")
DASHED_ANSWER = re.compile(r"[.?!…。？！]\s*[-\u2010-\u2015]\s*\D")  # noqa: RUF001
NAME = re.compile(r"([^\W\d_][\w.'\u2019-]*(?: [\w.'\u2019-]+){0,3})(?:: +|：)")  # noqa: RUF001
NEW_SPEAKER = ">>"
MAX_OVERLAP = 0.25  # seconds by which the times of consecutive cues may be off
MAX_OPEN = 100  # earlier cues with which one is compared


def is_labels(path: Path) -> bool:
    """Whether a file begins like Audacity's labels. Their digits are ASCII in every encoding."""
    with suppress(OSError), path.open("rb", buffering=0) as file:
        return bool(LABEL.search(file.read(512).replace(b"\0", b"").replace(b"\r", b"\n").decode("ascii", "ignore")))
    return False


def read_timed(path: Path, reader: TextReader) -> list[tuple[int, Record]]:
    """Return each cue's record, with the number of the line that has its times."""
    is_subtitles = path.suffix.lower() in SUBTITLE_SUFFIXES
    records = _read_subtitles(path, reader.read(path)) if is_subtitles else _read_labels(Table(path, reader))
    return list(records) or [(1, {"problem": f"{path.name} has no cues"})]


def _read_labels(table: Table) -> Iterator[tuple[int, Record]]:
    """Read Audacity's export, which has the start, the end and the text of each label."""
    for number, line in table.lines.items():
        if not line.startswith("\\"):  # that is the frequency range of the label above
            cells = table.cells(line)
            start, end = [*cells, "?", "?"][:2]
            yield number, {"start": start, "end": end, "text": table.delimiter.join(cells[2:]).strip()}


def _read_subtitles(path: Path, text: str) -> list[tuple[int, Record]]:
    cues = list(_cues(text.replace("\r\r\n", "\n")))  # Windows doubles the CR if a script writes CR LF as text
    texts = [[html.unescape(MARKUP.sub("", BREAK.sub(" ", line))).strip() for line in lines] for _, _, lines in cues]
    # YouTube's automatic captions roll: each cue begins with the last line of the one before.
    repeats = sum(len(lines) > 1 and lines[:1] == previous[-1:] for previous, lines in pairwise(texts))
    if is_rolling := "><c>" in text or 4 * repeats > len(cues):
        texts = [lines[1:] if lines[:1] == previous[-1:] else lines for previous, lines in pairwise([[], *texts])]
    if sounds := dict.fromkeys(SOUND.findall(" ".join(line for lines in texts for line in lines))):
        warn(f"{path}: took {shorten(list(sounds), 5)} out of the texts. If they are spoken, drop their brackets.")
    spoken = [[words for line in lines if (words := " ".join(SOUND.sub(" ", line).split()))] for lines in texts]
    names = _speakers_names(spoken)

    records, speaker = [], ""
    for (number, timing, marked_up), written, lines in zip(cues, texts, spoken, strict=True):
        record = _speech_of(lines, names, VOICE_TAG.findall(" ".join(marked_up)))
        if not names or "problem" in record or "".join(lines).startswith(NEW_SPEAKER):
            speaker = ""
        speaker = record.get("speaker") or speaker  # a name holds until the speaker changes
        if not (times := TIMING.match(timing)):
            records.append((number, {"problem": "the cue has no times such as 00:01:02,500 --> 00:01:04,000"}))
        elif any(written) and record.get("text") == "":
            records.append((number, {"problem": f"the cue has no speech, only {' '.join(written)}"}))
        elif any(written) and names and not speaker and "problem" not in record:
            records.append((number, {"problem": "it names no speaker, though other cues do; begin it with NAME:"}))
        elif any(written) or not is_rolling:
            records.append((number, record | {"start": times[1], "end": times[2], "speaker": speaker}))
    _separate(path, [record for _, record in records if "start" in record])
    return records


def _speakers_names(cues: list[list[str]]) -> set[str]:
    """Words before a colon name a speaker if they recur, if several are in capitals, or if most cues have some."""
    starts = Counter(found[1] for lines in cues for line in lines if (found := NAME.match(_without_marks(line))))
    names = {name for name in starts if not any(word.islower() for word in (name.split()[0], name.split()[-1]))}
    capitals = {name for name in names if name.isupper()}
    named, in_capitals = (sum(starts[name] for name in group) for group in (names, capitals))
    if 2 * named > len(cues) > 1 and 2 * in_capitals <= named:
        return set(starts)
    recurring = {name for name in names if starts[name] > 2}
    return recurring | capitals if in_capitals > 1 else recurring  # one alone may be a word, as in "OK: let us go"


def _without_marks(line: str) -> str:
    """A dash or >> before a line marks a change of speaker, and is not spoken."""
    return DASH.sub("", line.removeprefix(NEW_SPEAKER).lstrip("> "))


def _speech_of(lines: list[str], names: set[str], tagged: list[str]) -> Record:
    """The text and the speaker of a cue, or else the problem that it has several speakers."""
    speakers, words = set(tagged), []
    changes = any(DASH.match(line) for line in lines[1:])
    for index, line in enumerate(lines):
        changes |= bool(DASH.match(line) and DASHED_ANSWER.search(line))
        line = line if index else _without_marks(line)
        if (found := NAME.match(line)) and found[1] in names:
            changes |= index > 0 and not speakers
            speakers.add(found[1])
            line = line[found.end() :]
        words.append(line)
    text = " ".join(words)
    if changes or len(speakers) > 1 or NEW_SPEAKER in text:
        return {"problem": "the cue has several speakers"}
    return {"text": text, "speaker": "".join(speakers)}


def _separate(path: Path, records: list[Record]) -> None:
    """Give each stretch of speech to one cue.

    YouTube keeps each cue on the screen while the next is spoken, so there a cue ends where the next begins. Where
    only a few cues overlap, two people speak at once.
    """
    timed = []
    for record in records:
        with suppress(ValueError):  # a wrong time is reported with its line later
            timed.append((timestamp(record["start"]), timestamp(record["end"]), record))
    overlapping, still_open = [], timed[:0]
    for start, end, following in timed:
        still_open = [cue for cue in still_open[-MAX_OPEN:] if cue[0] <= start < cue[1]]
        overlapping += [(record, following, min(until, end) - start) for _, until, record in still_open]
        still_open.append((start, end, following))
    neighbours = sum(start <= next_start < end for (start, end, _), (next_start, _, _) in pairwise(timed))
    lingers = 2 * neighbours >= len(records) > 2
    for record, following, seconds in reversed(overlapping):  # so that the nearest cue sets the end
        is_one_speaker = record["speaker"] == following["speaker"]
        if (lingers and is_one_speaker) or seconds <= MAX_OVERLAP:
            record["end"] = following["start"]
        else:
            record["problem"] = following["problem"] = f"the cue overlaps another by {seconds:.1f} s"
    if lingers:
        note(f"{path}: {plural(neighbours, 'cue')} overlap the next, so each ends where that begins.")


def _cues(text: str) -> Iterator[tuple[int, str, list[str]]]:
    """Yield each cue's line number, its line of times and its lines of text. Empty lines separate the cues."""
    for filled, group in groupby(numbered_lines(text).items(), key=lambda pair: bool(pair[1])):
        block = [(number, line.strip()) for number, line in group if filled and line.strip()]
        lines = [line for _, line in block]
        starts = [index for index, line in enumerate(lines) if TIMING.match(line)]
        if lines and not starts and not lines[0].startswith(("WEBVTT", "NOTE", "STYLE", "REGION")):
            yield block[0][0], "", lines
        for start, end in zip(starts, [*starts[1:], len(lines)], strict=False):
            next_is_numbered = end < len(lines) and lines[end - 1].isdigit()  # the empty line is missing
            yield block[start][0], lines[start], lines[start + 1 : end - next_is_numbered]
