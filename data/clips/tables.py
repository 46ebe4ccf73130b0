"""Parse a list file into records: delimited text with or without a header, JSON Lines, or a JSON array."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice, product, takewhile
from pathlib import Path
from typing import Any

from tenuto.runtime import limits
from tenuto.runtime.files import LINE_BREAK, TextReader
from tenuto.runtime.messages import TenutoError, note

NAMES = {  # the column names and JSON keys for each role, in order of preference
    "audio": "audio_filepath audio_file audio_path file_path filepath file_name filename path audio wav wav_path "
    "wav_filename file recording id utt_id clip",
    "text": "normalized_text normalised_text text_normalized normalized_transcription normalized normalised text "
    "transcript transcription sentence text_filepath text_path raw_text",
    "phonemes": "phonemes ipa",
    "speaker": "speaker speaker_name speaker_id spk spk_id sid client_id",
    "language": "language lang locale",
    "start": "start offset begin",
    "end": "end stop",
    "duration": "duration dur length",
}
TIME_NAME = re.compile(
    r"(?:audio_|segment_)?(start|offset|begin|end|stop|duration|dur|length)(?:_?time)?_?(ms|s|sec.*)?"
)
COLUMN_NAME = re.compile(r"\s*[^\W\d][\w ()]{0,24}\s*")
JSON_VALUE = re.compile(r"[^\s\[\],]")  # its first character
MAX_TITLE_LINES = 5
MAX_LINE_BREAKS = 20  # in one quoted cell
Record = dict[str, str]  # one row's cells by role. If the row is unusable, the key "problem" says why


def numbered_lines(text: str) -> dict[int, str]:
    return dict(enumerate(LINE_BREAK.split(text), 1))


class Table:
    """The rows of a list, by line number, without blank lines and comments, which start with #."""

    def __init__(self, path: Path, reader: TextReader | None = None) -> None:
        line_limit = None if path.suffix.lower() == ".json" else limits.LINE  # a JSON array is often one line
        text = (reader or TextReader()).read(path, line_limit=line_limit)
        all_lines = numbered_lines(text)
        filled = {number: line.strip(" ") for number, line in all_lines.items() if line.strip(' \t,;|"')}
        self.path = path
        self.lines = {number: line for number, line in filled.items() if not line.lstrip().startswith("#")}
        self.delimiter = self._find_delimiter()
        # An array, or objects that are spread over several lines.
        self._json_text = text if re.match(r"\s*(\[\s*\{|\{[ \t]*[\r\n])", text) else ""
        objects = sum(bool(re.match(r'\s*\{\s*"', line)) for line in self.lines.values())
        self.is_json = bool(self._json_text) or 2 * objects > len(self.lines)
        self._has_offsets = '"offset"' in text
        self.header: list[str] | None
        if self.is_json:
            self.header = next((list(row) for _, row in self._json_rows() if isinstance(row, dict)), [])
        else:
            self._refuse_if_padded()
            self.header = self._take_header(filled)
            self._join_quoted_lines(all_lines)

    def _find_delimiter(self) -> str:
        """A header shows it. Otherwise pipes and tabs, which are rare in sentences, win over commas and semicolons."""
        for line, delimiter in product(islice(self.lines.values(), MAX_TITLE_LINES + 1), "|\t,;"):
            roles = find_roles(line.split(delimiter))
            if "audio" in roles and len(roles) > 1:
                return delimiter
        for delimiters in ("[|\t]", "[,;]"):
            first = Counter(found[0] for line in self.lines.values() if (found := re.search(delimiters, line)))
            if 2 * first.total() >= len(self.lines) > 0:
                return first.most_common(1)[0][0]
        return "|"

    def _refuse_if_padded(self) -> None:
        """A spreadsheet that splits the lines at another mark than their delimiter pads them to one width."""
        for mark in {",", ";"} - {self.delimiter}:
            padded = [number for number, line in self.lines.items() if line.endswith(mark)]
            if not padded or len(padded) == len(self.lines):
                continue
            if len({len(next(csv.reader([line], delimiter=mark))) for line in self.lines.values()}) > 1:
                continue
            first = self.lines[padded[0]].rstrip(mark)
            if len(self.lines) > 2 or "audio" in find_roles(self.cells(first)):
                raise TenutoError(
                    f"{self.path}:{padded[0]}: a spreadsheet has split the lines at {mark!r} and padded their ends. "
                    f"Delete that padding in a text editor. Next time, open the list with {self.delimiter!r} as the "
                    "separator."
                )

    def _take_header(self, with_comments: dict[int, str]) -> list[str] | None:
        opening = list(self.lines)[: MAX_TITLE_LINES + 1]
        for index, number in enumerate(opening):
            header = self.lines[number]
            names = self.cells(header)
            roles = find_roles(names)
            # A clip may itself be called "audio" or "id", so the other cells must look like column names too.
            if "audio" in roles and (len(roles) > 1 or (index == 0 and all(map(COLUMN_NAME.fullmatch, names)))):
                for title in opening[:index]:
                    note(f"{self.path}:{title}: ignored, since it is above the header.")
                rows = {}
                for later, line in with_comments.items():
                    # A row may begin with a text such as "#1". If it has all its columns, it is not a comment.
                    is_row = later in self.lines or (roles["audio"] > 0 and len(self.cells(line)) >= len(names))
                    if is_row and later > number and line != header:  # joined lists repeat their header
                        rows[later] = line
                self.lines = rows
                return names
        return None

    def _join_quoted_lines(self, all_lines: dict[int, str]) -> None:
        """Join the lines of a quoted cell that has line breaks.

        Many transcripts open a quote that a later clip closes. So a line that looks like a row is never joined.
        """
        mark = re.escape(self.delimiter)
        row = re.compile(rf'(?:[^"{mark}]|"")*+{mark}' + (r"(?! |$|\d{3}\b)" if self.delimiter in ",;" else ""))
        for first in [number for number, line in self.lines.items() if '"' in line]:
            following = (all_lines.get(first + offset + 1, "") for offset in range(MAX_LINE_BREAKS))
            lines = chain([self.lines.get(first, "")], takewhile(lambda line: not row.match(line), following))
            reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True)
            with suppress(csv.Error):
                next(reader)
                for number in range(first + 1, first + reader.line_num):
                    self.lines[first] += "\n" + all_lines[number]
                    self.lines.pop(number, None)

    def cells(self, line: str) -> list[str]:
        """Split a line, dropping empty cells at the end. Quotes are removed only where a spreadsheet would add them."""
        cells = line.split(self.delimiter)
        # In LJSpeech's layout, quotes are part of the text.
        if '"' in line and (self.delimiter != "|" or line.startswith('"') or '""' in line or "\n" in line):
            with suppress(csv.Error):
                lines = [line.replace("\n", " ")]
                strict = self.delimiter in "|\t"
                cells = next(csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=strict))
        while cells and not cells[-1].strip():
            cells.pop()
        if len(cells) == 1 and self.delimiter in cells[0] and line == '"' + cells[0].replace('"', '""') + '"':
            return self.cells(cells[0])  # a spreadsheet took the whole line for one cell
        return cells

    def records(self, names: list[str]) -> Iterator[tuple[int, Record]]:
        """Yield each row's line number and record, given the columns' names."""
        if self.is_json:
            return ((number, _json_record(row, self._has_offsets)) for number, row in self._json_rows())
        return ((number, self._record_of(self.cells(line), tuple(names))) for number, line in self.lines.items())

    def _record_of(self, cells: list[str], names: tuple[str, ...]) -> Record:
        """Extra cells come from delimiters inside the text, unless they may be a second text or a column of labels."""
        extra = len(cells) - len(names)
        if extra <= 0 or (column := find_roles(names).get("text")) is None:
            return _record(names, cells)
        ends_in_label = self.delimiter in "|\t" and column == len(names) - 1 and re.fullmatch(r"[\w.-]*\w", cells[-1])
        if ends_in_label or "raw text" in names:
            problem = f"the line has {len(cells)} columns, and the list has {len(names)}; remove the extra delimiters"
            return _record(names, cells) | {"problem": problem}
        text = slice(column, column + extra + 1)
        cells[text] = [self.delimiter.join(cells[text])]
        return _record(names, cells)

    def _json_rows(self) -> Iterator[tuple[int, Any]]:
        """Yield each JSON value with its first line. A line of JSON Lines that cannot be parsed gives None."""
        text = self._json_text
        if not text:
            for number, line in self.lines.items():
                try:
                    yield number, json.loads(line)
                except (ValueError, RecursionError):
                    yield number, None
        number = 1
        start = end = 0
        while found := JSON_VALUE.search(text, end):
            number += text.count("\n", start, found.start())
            start = found.start()
            try:
                row, end = json.JSONDecoder().raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                raise TenutoError(f"{self.path} is not valid JSON: {error}.") from None
            yield number, row


def find_roles(names: Sequence[str]) -> dict[str, int]:
    """Map each role to the index of its preferred column."""
    return {role: column for role, column, _ in reversed(_columns(tuple(names)))}


@lru_cache(64)
def _columns(names: tuple[str, ...]) -> list[tuple[str, int, str]]:
    """Each role with its columns, best first, and the unit that a name gives, as in start_ms."""
    columns = {}
    for column, name in enumerate(names):
        name = re.sub(r"[\W_]+", "_", name.lower()).strip("_")
        time = TIME_NAME.fullmatch(name)
        columns[time[1] if time else name] = column, "ms" if time and time[2] == "ms" else ""
    found = {role: [columns[name] for name in known.split() if name in columns] for role, known in NAMES.items()}
    if not found["start"] or found["end"]:  # a duration is used only with a start
        del found["duration"]
    return [(role, column, unit) for role, matches in found.items() for column, unit in matches]


def _record(names: tuple[str, ...], cells: list[str]) -> Record:
    """A role takes the best of its cells that is not empty."""
    record: Record = {}
    for role, column, unit in _columns(names):
        if column < len(cells) and cells[column].strip():
            record.setdefault(role, cells[column].strip() + unit)
    return record


def _json_record(row: Any, has_offsets: bool) -> Record:
    if not isinstance(row, dict):
        return {"problem": "the line is not one JSON object"}
    cells = {key: cell for key, value in row.items() if (cell := _json_cell(value))}
    if has_offsets and "duration" in cells:  # NeMo leaves out an offset of 0
        cells.setdefault("offset", "0")
    return _record(tuple(cells), list(cells.values()))


def _json_cell(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):  # Piper's list of phonemes
        return "".join(value)
    if isinstance(value, dict):  # the audio column of a Hugging Face dataset
        value = value.get("path")
    return str(value) if isinstance(value, str | int | float) else ""
