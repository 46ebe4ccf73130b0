"""Find each recording's transcript, speaker and language."""

import re
from collections import Counter
from collections.abc import Iterator
from difflib import SequenceMatcher
from pathlib import Path
from typing import NamedTuple

from tenuto.data.lists import Entry, Finder, find_recordings, is_list
from tenuto.data.tables import Record, Table, find_roles
from tenuto.runtime import limits
from tenuto.runtime.files import read_text
from tenuto.runtime.messages import TenutoError, note

LISTS = ("metadata.csv", "metadata.tsv", "metadata.txt", "metadata.jsonl")
SIDECAR_SUFFIXES = (".normalized.txt", ".txt", ".lab", ".TXT")
BY_FOLDER = "FOLDER"
SAMPLE_LINES = 500  # used to guess the columns of a list without a header


class Source(NamedTuple):
    path: Path
    speaker: str = ""
    language: str = ""

    @staticmethod
    def parse(argument: str | Path) -> "Source":
        """PATH, optionally followed by ,speaker=NAME and ,language=CODE."""
        path, options = str(argument), {}
        while not Path(path).exists() and (found := re.fullmatch(r"(.+),\s*(\w+)\s*=([^,]*)", path)):
            path, key, value = found.groups()
            if key not in ("speaker", "language") or key in options or not value.strip():
                raise TenutoError(f"{argument}: write PATH,speaker=NAME,language=CODE, with either part or both.")
            options[key] = value.strip()
        return Source(Path(path), **options)


def find_utterances(source: Source, phonemes: bool) -> Iterator[Entry]:
    """Read a list, a folder's metadata file, or recordings that each have a transcript file next to them.

    With `phonemes`, a column of that name is read instead of the text.
    """
    path = source.path
    if path.is_dir() and (lists := sorted(file for file in path.iterdir() if file.name.lower() in LISTS)):
        if len(lists) > 1:
            raise TenutoError(f"{path} holds {' and '.join(file.name for file in lists)}. Name the one to use.")
        path = lists[0]
    for entry in _read_list(path, phonemes) if is_list(path) else map(_read_sidecar, find_recordings(path)):
        speaker = entry.path.absolute().parent.name if source.speaker == BY_FOLDER else source.speaker
        yield entry._replace(speaker=speaker or entry.speaker, language=source.language or entry.language)


def has_transcripts(source: Source) -> bool:
    path = source.path
    if is_list(path):
        table = Table(path)
        if (records := table.named_records()) is not None:
            return any("text" in record or "phonemes" in record for _, record in records)
        return 2 * sum(len(table.cells(line)) > 1 for line in table.lines.values()) > len(table.lines)
    if path.is_dir() and any(file.name.lower() in LISTS for file in path.iterdir()):
        return True
    return any(_read_sidecar(entry).text for entry in find_recordings(path))


def _read_sidecar(entry: Entry) -> Entry:
    for suffix in SIDECAR_SUFFIXES:
        if (path := entry.path.with_suffix(suffix)).is_file():
            if path.stat().st_size > limits.LINE:
                return entry._replace(problem=f"{path.name} is over {limits.LINE:,} bytes; split the clip and its text")
            return entry._replace(text=read_text(path, limits.LINE))
    return entry._replace(
        problem=entry.problem or f"it has no {entry.path.stem}.txt beside it, and no metadata.csv above"
    )


def _read_list(path: Path, phonemes: bool) -> Iterator[Entry]:
    table, finder = Table(path), Finder(path)
    if table.header:
        roles = {column: role for role, column in find_roles(table.header).items()}
        if not {"text", "phonemes" if phonemes else "text"} & set(roles.values()):
            raise TenutoError(f"{path}: the header, {table.delimiter.join(table.header)}, has no column named text.")
        _report(table, [roles.get(column, f"({name} is not used)") for column, name in enumerate(table.header)])
    for number, record in table.named_records() or _read_without_header(table):
        text = (phonemes and record.get("phonemes")) or record.get("text", "")
        speaker, language = record.get("speaker", ""), record.get("language", "")
        yield finder.from_record(number, record)._replace(text=text, speaker=speaker, language=language)


def _report(table: Table, columns: list[str]) -> None:
    note(f"{table.path}: the columns are read as {' | '.join(columns)}")


def _read_without_header(table: Table) -> Iterator[tuple[int, Record]]:
    lines = list(table.lines.values())
    rows = [[cell.strip() for cell in table.cells(line)] for line in lines[:: len(lines) // SAMPLE_LINES + 1]]
    wide = [row for row in rows if len(row) > 2]
    if table.delimiter not in ",;":  # so the columns cannot come from a sentence's commas
        repeated = sum(not row[1] or _similar(row[1], _second_half(row, table.delimiter)) for row in wide)
    else:
        repeated = sum(len(row) == 3 and (not row[1] or _similar(row[1], row[2])) for row in wide)
    if 2 * repeated > len(wide):
        _report(table, ["audio", "(the raw text is not used)", "text"])
        return ((number, _with_second_text(table.cells(line), table.delimiter)) for number, line in table.lines.items())

    counts = Counter(len(row) for row in rows if len(row) > 1)
    if rows and not counts:
        raise TenutoError(f"{table.path} has no transcripts. A voice needs lines such as clip.wav|What it says.")
    width = min((count for count, times in counts.items() if 4 * times > counts.total()), default=min(counts or [2]))
    columns = _guess_columns(list(zip(*(row[1:] for row in rows if len(row) == width), strict=True)))
    if columns is None:
        number = next(number for number, line in table.lines.items() if len(table.cells(line)) == width)
        example = table.delimiter.join(["audio", "speaker", "text"])
        raise TenutoError(
            f"{table.path}:{number}: it is not clear what these {width} columns are. Put a header such as {example} on "
            "the first line; its names are audio, text, speaker, language and phonemes, and others are not used."
        )
    _report(table, ["audio", *columns])
    return table.records({role: column for column, role in enumerate(["audio", *columns])}, width)


def _guess_columns(columns: list[tuple[str, ...]]) -> list[str] | None:
    """Guess the roles of the columns after the first. Returns None if they are ambiguous."""
    if len(columns) <= 1:
        return ["text"]
    first, second = columns[:2]
    if len(columns) == 2 and _are_labels(first):
        # Numbers that always come with the same words could be speakers, or those words written as digits.
        pairs = len(set(zip(first, second, strict=True)))
        spelt_out = all(map(str.isdigit, first)) and 2 < len(set(first)) == len(set(second)) == pairs < len(first)
        return None if spelt_out else ["speaker", "text"]
    if len(columns) == 2 and _are_labels(second):
        return ["text", "speaker"]
    if len(columns) == 3 and _are_labels(first) and all(re.fullmatch(r"(?i)[a-z]{2,3}([-_]\w+)?", c) for c in second):
        return ["speaker", "language", "text"]
    return None


def _are_labels(cells: tuple[str, ...]) -> bool:
    """Whether a column looks like speaker names: short, without punctuation, and repeated unless the list is tiny."""
    if any(len(cell) > 64 or re.search(r"[!?,。؟]|\w{3}\.$", cell) for cell in cells):
        return False
    return 2 * len(set(cells)) <= len(cells) or all(re.fullmatch(r"[\w.-]*", cell, re.ASCII) for cell in cells)


def _similar(first: str, second: str) -> bool:
    return SequenceMatcher(None, first[:200].lower(), second[:200].lower(), autojunk=False).ratio() > 0.75


def _second_half(cells: list[str], delimiter: str) -> str:
    return delimiter.join(cells[(len(cells) + 1) // 2 :])


def _with_second_text(cells: list[str], delimiter: str) -> Record:
    """Read LJSpeech's layout: raw text, then normalised text. A delimiter inside the text appears in both."""
    printed, spoken = delimiter.join(cells[1 : (len(cells) + 1) // 2]), _second_half(cells, delimiter)
    if len(cells) > 3 and not (len(cells) % 2 and _similar(printed, spoken)):
        remedy = f"take the {delimiter!r} out of its text, or give the list a header"
        return {"audio": cells[0], "problem": f"the line has {len(cells)} columns; {remedy}"}
    return {"audio": cells[0], "text": spoken.strip()}
