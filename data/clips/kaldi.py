"""Kaldi's data folders: wav.scp, and optionally segments, text, utt2spk and utt2lang."""

from collections.abc import Iterator
from pathlib import Path

from tenuto.data.clips.entries import Entry, Finder
from tenuto.data.clips.tables import Record, numbered_lines
from tenuto.runtime.files import TextReader
from tenuto.runtime.messages import TenutoError, plural, warn

RECORDINGS = "wav.scp"
ANNOTATIONS = {"text": "text", "speaker": "utt2spk", "language": "utt2lang"}
CHANNELS = {"A": "0", "B": "1"}  # as NIST's corpora name them


def kaldi_folder(source: Path) -> Path | None:
    """The Kaldi folder that `source` is, or of which it is one of the main files."""
    folder = source.parent if source.name in (RECORDINGS, "segments", "text") and source.is_file() else source
    return folder if (folder / RECORDINGS).is_file() else None


def read_keyed(path: Path, reader: TextReader) -> dict[str, tuple[int, str]]:
    """Map the first word of each line to the line's number and the rest of it."""
    table: dict[str, tuple[int, str]] = {}
    for number, line in numbered_lines(reader.read(path) if path.is_file() else "").items():
        if words := line.split(maxsplit=1):
            if (key := words[0]) in table:
                raise TenutoError(f"{path}:{number}: {key} is also on line {table[key][0]}. Keep one of them.")
            table[key] = number, "".join(words[1:]).strip()
    return table


def read_kaldi(folder: Path, reader: TextReader) -> Iterator[Entry]:
    recordings = read_keyed(folder / RECORDINGS, reader)
    segments = read_keyed(folder / "segments", reader)
    annotations = {role: read_keyed(folder / name, reader) for role, name in ANNOTATIONS.items()}
    listing = folder / ("segments" if segments else RECORDINGS)
    if unknown := sorted(annotations["text"].keys() - (segments or recordings).keys()):
        lines = plural(len(unknown), "line")
        warn(f"left out {lines} of {folder / 'text'} that {listing.name} lacks, such as {unknown[0]}.")
    finder = Finder(listing, folder.resolve().parents)  # a recipe's paths start at a folder above its data
    for utterance, (number, value) in (segments or recordings).items():
        record = _segment(value.split(), recordings) if segments else {"audio": value}
        if record.get("audio", "").endswith("|"):
            record = {"problem": f"{RECORDINGS} gives a command, and tenuto runs none; give the path of the audio file"}
        record |= {role: table[utterance][1] for role, table in annotations.items() if utterance in table}
        yield finder.from_record(number, record)


def _segment(fields: list[str], recordings: dict[str, tuple[int, str]]) -> Record:
    if len(fields) < 3 or fields[0] not in recordings:
        return {"problem": f"a segment needs an id, a recording that is in {RECORDINGS}, a start and an end"}
    recording, start, end, *channel = fields
    record = {"audio": recordings[recording][1], "start": start, "end": "" if end in ("-1", "-1.0") else end}
    if channel and not (number := CHANNELS.get(channel[0], channel[0])).isdecimal():
        return {"problem": f"{channel[0]!r} is not a channel; write 0 for the left one and 1 for the right"}
    return record | {"channel": number} if channel else record
