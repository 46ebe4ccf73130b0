"""Parse a list file into rows and columns. Each line is one record, even if it has an unclosed quote."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tenuto.runtime import limits
from tenuto.runtime.files import read_text
from tenuto.runtime.messages import TenutoError, note

NAMES = {  # the column names and JSON keys for each role, in order of preference
    "audio": "audio_filepath audio_file audio_path file_path filepath file_name filename path audio wav wav_path "
    "wav_filename file id utt_id clip",
    "text": "normalized_text normalised_text text_normalized normalized_transcription normalized normalised text "
    "transcript transcription sentence",
    "phonemes": "phonemes ipa",
    "speaker": "speaker speaker_name speaker_id spk sid client_id",
    "language": "language lang locale",
}
MAX_TITLE_LINES = 5
Record = dict[str, str]
"""One row, as a mapping from role to cell. If the row is unusable, the key "problem" says why."""


class Table:
    """The lines of a list, by line number, without blank lines and comments, which start with #."""

    def __init__(self, path: Path) -> None:
        text = read_text(path, limits.LIST, limits.LINE)
        if "\0" in text:
            raise TenutoError(f"{path} is neither audio nor a text file. Give a folder, or a list with a clip a line.")
        self.path = path
        self.lines = {
            number: line.strip(" ")
            for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1)
            if line.strip(' \t,;|"')
        }
        comments = {
            number: self.lines.pop(number) for number, line in list(self.lines.items()) if line.lstrip()[:1] == "#"
        }
        self.is_json = 2 * sum(bool(re.match(r'\s*\{\s*"', line)) for line in self.lines.values()) > len(self.lines)
        self.delimiter = self._find_delimiter()
        self.header = None if self.is_json else self._take_header()
        if self.header and find_roles(self.header)["audio"] > 0:
            # A line may then begin with a text such as "#1". If it has all its columns, it is not a comment.
            for number, line in comments.items():
                if number > self._header_line and len(self.cells(line)) >= len(self.header):
                    self.lines[number] = line
            self.lines = dict(sorted(self.lines.items()))

    def _find_delimiter(self) -> str:
        """Pipes and tabs are rare in sentences, so they are tried before commas and semicolons."""
        for delimiters in ("[|\t]", "[,;]"):
            first = Counter(found[0] for line in self.lines.values() if (found := re.search(delimiters, line)))
            if 2 * first.total() >= len(self.lines) > 0:
                return first.most_common(1)[0][0]
        return "|"

    def _take_header(self) -> list[str] | None:
        opening = list(self.lines)[: MAX_TITLE_LINES + 1]
        for index, number in enumerate(opening):
            cells = self.cells(self.lines[number])
            roles = find_roles(cells)
            # A clip may itself be called "audio" or "id", so the other cells must look like column names too.
            if "audio" in roles and (len(roles) > 1 or (index == 0 and all(map(_could_be_a_name, cells)))):
                for title in opening[:index]:
                    note(f"{self.path}:{title}: ignored, since it is above the header.")
                self.lines = {later: line for later, line in self.lines.items() if later > number}
                self._header_line = number
                return cells
        return None

    def cells(self, line: str) -> list[str]:
        """Split a line, dropping empty cells at the end. Quotes are removed only where a spreadsheet would add them."""
        cells = line.split(self.delimiter)
        if '"' in line and self.delimiter in ",;" and len(line) < csv.field_size_limit():
            cells = next(csv.reader([line], delimiter=self.delimiter, skipinitialspace=True))
        elif '"' in line:
            spreadsheet = self.delimiter == "\t" or line.startswith('"')
            cells = [_unquote(cell) if spreadsheet or '""' in cell else cell for cell in cells]
        while cells and not cells[-1].strip():
            cells.pop()
        return cells

    def records(self, roles: dict[str, int], width: int) -> Iterator[tuple[int, Record]]:
        """Yield each line's record. Cells beyond `width` come from delimiters inside the text, and are rejoined."""
        for number, line in self.lines.items():
            cells = self.cells(line)
            if (surplus := len(cells) - width) > 0 and (at := roles.get("text")) is not None:
                cells[at : at + surplus + 1] = [self.delimiter.join(cells[at : at + surplus + 1])]
            yield number, {role: cells[column].strip() for role, column in roles.items() if column < len(cells)}

    def named_records(self) -> Iterator[tuple[int, Record]] | None:
        """The rows of JSON Lines or of a list with a header; None for any other list."""
        if self.is_json:
            return ((number, _json_record(line)) for number, line in self.lines.items())
        return self.records(find_roles(self.header), len(self.header)) if self.header else None


def find_roles(names: list[str]) -> dict[str, int]:
    columns = {re.sub(r"[\W_]+", "_", name.strip().lower()): column for column, name in enumerate(names)}
    found = {role: [columns[name] for name in known.split() if name in columns] for role, known in NAMES.items()}
    return {role: places[0] for role, places in found.items() if places}


def _could_be_a_name(cell: str) -> bool:
    return re.fullmatch(r"[^\W\d][\w ()]{0,24}", cell.strip()) is not None


def _unquote(cell: str) -> str:
    return cell.strip()[1:-1].replace('""', '"') if re.fullmatch(r'"(?:[^"]|"")*"', cell.strip()) else cell


def _json_record(line: str) -> Record:
    try:
        row = {key: value for key, value in json.loads(line).items() if isinstance(value, str | int) and value != ""}
    except (ValueError, AttributeError, RecursionError):
        return {"problem": "the line is not one JSON object"}
    values = list(row.values())
    return {role: str(values[column]).strip() for role, column in find_roles(list(row)).items()}
