"""Find the clips of a --data source: a list, a folder as it was published, or one recording."""

import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Literal, NamedTuple

from tenuto.data.audio import SUFFIXES
from tenuto.data.clips.columns import guess_columns
from tenuto.data.clips.entries import AUDIO_FOLDERS, Entry, Finder, annotated, entry_of
from tenuto.data.clips.kaldi import kaldi_folder, read_kaldi, read_keyed
from tenuto.data.clips.sidecars import sidecars_in, timed_transcripts, transcript
from tenuto.data.clips.subtitles import SUBTITLE_SUFFIXES, is_labels, read_timed
from tenuto.data.clips.tables import Table, find_roles
from tenuto.data.folders import walk_folders
from tenuto.runtime import limits
from tenuto.runtime.files import TextReader
from tenuto.runtime.messages import TenutoError, note, plural, quietly, warn

METADATA = ("metadata.csv", "metadata.tsv", "metadata.txt", "metadata.jsonl")
LIST_NAME = re.compile(r"(?i)(?!\.)(.*(metadata|manifest|dataset|transcript).*\.(csv|tsv|txt|jsonl?)|.*\.trans\.txt)")
TEXT_FILE = re.compile(r"(?i)(\S+|.*[/\\].*)\.(txt|lab)")
NO_TRANSCRIPTS = "the list has no transcripts; a voice needs lines such as clip.wav|Its words, or a column named text"
BY_FOLDER = "FOLDER"
Column = Literal["text", "phonemes"] | None


class Source(NamedTuple):
    path: Path
    speaker: str = ""
    language: str = ""
    encoding: str | None = None

    @staticmethod
    def parse(argument: str | Path) -> "Source":
        """Parse PATH, optionally followed by ,speaker=NAME ,language=CODE and ,encoding=NAME."""
        path = str(argument)
        options: dict[str, str] = {}
        while not Path(path).exists() and (found := re.fullmatch(r"(.+),\s*(\w+)\s*=([^,]*)", path)):
            path, key, value = found.groups()
            if key not in ("speaker", "language", "encoding") or key in options or not value.strip():
                raise TenutoError(f"{argument}: write PATH,speaker=NAME,language=CODE,encoding=NAME. Each is optional.")
            options[key] = value.strip()
        try:
            "a".encode(options.get("encoding", "utf-8"))
        except (LookupError, UnicodeError):
            raise TenutoError(f"{argument}: unknown encoding. Give a name such as utf-8, cp1251 or gbk.") from None
        if not Path(path).exists():
            raise TenutoError(f"{path} does not exist. Give a folder of recordings or a list of files.")
        return Source(Path(path), **options)


def find_clips(source: Source, column: Column = None) -> Iterator[Entry]:
    """Yield the clips of a source. A voice names the `column` that it prefers; for a vocoder, no text is looked for."""
    entry = None
    for entry in _Reader(source, column).read(source.path):
        speaker = _speaker_folder(entry.path, source.path) if source.speaker == BY_FOLDER else source.speaker
        if speaker or source.language:
            entry = entry._replace(speaker=speaker or entry.speaker, language=source.language or entry.language)
        yield entry
    if entry is None:
        raise TenutoError(f"{source.path} holds no recording, such as a WAV, FLAC, MP3, M4A or WebM file.")


def has_transcripts(source: Source) -> bool:
    """Whether `tenuto check` should read a source as a voice's data. A list with ambiguous columns counts."""
    with quietly(), suppress(TenutoError):
        return any(entry.text for entry in find_clips(source, "phonemes"))
    return True


class _Reader:
    def __init__(self, source: Source, column: Column) -> None:
        self.source = source
        self.column = column
        self.texts = TextReader(source.encoding)
        self.sidecars = lru_cache(16)(sidecars_in)
        self._reported: set[str] = set()
        self._second_microphones = 0

    def read(self, path: Path) -> Iterator[Entry]:
        if folder := kaldi_folder(path):
            return read_kaldi(folder, self.texts)
        if path.is_dir():
            return self._read_folder(path)
        if _is_list(path):
            return self._read_list(path)
        if path.suffix.lower() in SUFFIXES or not path.is_file():
            return self._read_recording(entry_of(path, path.parent))
        for recording in sorted(path.parent.iterdir()):
            files = self.sidecars(path.parent).get(recording.stem, {})
            if recording.suffix.lower() in SUFFIXES and path in map(Path, files.values()):
                return self._read_timed(entry_of(recording, path.parent), path)
        raise TenutoError(f"{path} has no recording next to it. Give them the same name, as in talk.wav and talk.srt.")

    def _read_folder(self, root: Path) -> Iterator[Entry]:
        """A folder that has a list is read by that list. Any other is searched for recordings and for subfolders."""
        unnamed: set[str] = set()  # the subfolders with clips that have no speaker
        for folder, subfolders, files in walk_folders(root):
            if self.column and kaldi_folder(folder):
                subfolders.clear()
                yield from read_kaldi(folder, self.texts)
                continue
            lists = self._lists_in(folder, files)
            if lists:
                subfolders.clear()
            below = Path(unicodedata.normalize("NFC", str(folder.relative_to(root))))
            recordings = (folder / name for name in files if name[name.rfind(".") :].lower() in SUFFIXES)
            for path in lists or recordings:
                for entry in self._read_list(path) if lists else self._read_recording(entry_of(path, root)):
                    if below.parts and not entry.speaker:
                        unnamed.add(below.parts[0])
                    yield entry._replace(name=(below / entry.name).as_posix()) if lists and self.column else entry
        if self.column and len(unnamed) > 1 and not self.source.speaker:
            note(f"{root}: no speakers are named. If each folder is one speaker, write {root},speaker={BY_FOLDER}.")
        if self._second_microphones:
            note(f"{root}: left out {plural(self._second_microphones, '_mic2 file')}, which repeat the _mic1 files.")

    def _lists_in(self, folder: Path, files: list[str]) -> list[Path]:
        """A voice follows the folder's one list. A vocoder takes every recording, unless lists give spans."""
        names = [name for name in files if name[-4:].lower() not in SUFFIXES and LIST_NAME.fullmatch(name)]
        found = [folder / name for name in names if self.column and name.lower() in METADATA]
        others = [folder / name for name in names if folder / name not in found and self._is_wanted(folder / name)]
        for other in others if found else ():
            warn(f"{other} is not read, since the folder has {found[0].name}. To use both, give each to --data.")
        found = found or others
        if self.column and len(found) > 1:
            raise TenutoError(f"{folder} holds {' and '.join(path.name for path in found)}. Name the one to use.")
        if found and not self.column:
            note(f"{folder}: only the spans in {' and '.join(path.name for path in found)} are used.")
        return found

    def _is_wanted(self, path: Path) -> bool:
        """Look at a file's first lines, since manifest.json or transcript.txt may be something other than a list."""
        with quietly(), suppress(TenutoError, OSError):
            entries = islice(_Reader(self.source, None)._read_list(path), 100 if _is_list(path) else 0)
            if self.column:
                return any(entry.path != path and entry.path.is_file() for entry in entries)
            return next((bool(entry.times) for entry in entries if not entry.problem), False)
        return False

    def _read_list(self, path: Path) -> Iterator[Entry]:
        finder = Finder(path)
        if path.name.endswith(".trans.txt"):  # LibriSpeech
            for name, (number, text) in read_keyed(path, self.texts).items():
                entry = finder.locate(number, [name])
                yield entry._replace(text=text, speaker=_libri_speaker(entry.path) if self.column else "")
            return
        table = Table(path, self.texts)
        if table.header is None:
            # A file's name may contain the delimiter, so the whole line is tried before its first cell.
            named = (finder.locate(number, [line, *table.cells(line)[:1]]) for number, line in table.lines.items())
            first = list(islice(named, 20))
            if first and not any(os.path.isfile(entry.path) for entry in first):  # noqa: PTH113
                warn(f"{path}: its first column names no recording. If another does, add a header that calls it audio.")
            if not self.column:
                yield from chain(first, named)
                return
        names = guess_columns(table, finder.seconds) if table.header is None else table.header
        roles = find_roles(names)
        if self.column:
            self._report(path, names, roles)
        for number, record in table.records(names):
            if self.column and not (table.is_json or "text" in roles or self.column in roles):
                record["problem"] = NO_TRANSCRIPTS
            if self.column == "phonemes" and "phonemes" in record:
                record["text"] = record["phonemes"]
            entry = finder.from_record(number, record)
            if self.column and entry.text[-4:].lower() in (".txt", ".lab") and TEXT_FILE.fullmatch(entry.text):
                entry = self._with_text_of(finder.locate(number, [entry.text]).path, entry)
            yield entry

    def _report(self, path: Path, names: list[str], roles: dict[str, int]) -> None:
        """Say how the columns were understood. Further lists of this source are named only if they differ."""
        role_of = {column: role for role, column in roles.items()}
        columns = " | ".join(role_of.get(column, f"({name} is not used)") for column, name in enumerate(names))
        if columns not in self._reported:
            self._reported.add(columns)
            note(f"{path}: the columns are read as {columns}")

    def _read_recording(self, entry: Entry) -> Iterator[Entry]:
        """Yield the spans of a recording that has subtitles or labels, or else the whole of it."""
        path = entry.path
        files = self.sidecars(path.parent).get(path.stem, {})
        timed = timed_transcripts(files) if files and not entry.problem else []
        if len(timed) > 1:
            yield entry._replace(problem=f"it has {timed[0].name} and {timed[1].name}; give --data the one to use")
        elif timed:
            yield from self._read_timed(entry, timed[0])
        elif entry.problem or not self.column:
            yield entry
        elif text := transcript(files):
            yield self._with_text_of(text, entry._replace(speaker=_libri_speaker(path)))
        elif not os.path.isfile(text := _vctk_text(path)):  # noqa: PTH113 (pathlib raises on a long name)
            yield entry._replace(problem=f"it has no {path.stem}.txt beside it, and no metadata.csv above")
        elif path.stem.endswith("_mic2") and path.with_stem(path.stem[:-1] + "1").exists():
            self._second_microphones += 1
        else:
            yield self._with_text_of(text, entry._replace(speaker=text.parent.name))

    def _read_timed(self, recording: Entry, path: Path) -> Iterator[Entry]:
        try:
            for number, record in read_timed(path, self.texts):
                yield annotated(recording._replace(origin=(path, number)), record)
        except TenutoError as error:
            yield recording._replace(problem=str(error).rstrip("."))

    def _with_text_of(self, path: Path, entry: Entry) -> Entry:
        try:
            return entry._replace(text=self.texts.read(path, limits.LINE))
        except TenutoError as error:
            return entry._replace(problem=str(error).rstrip("."))


def _is_list(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() not in (*SUFFIXES, *SUBTITLE_SUFFIXES) and not is_labels(path)


def _vctk_text(recording: Path) -> Path:
    """VCTK has the text of AUDIO/p225/p225_001_mic1.flac in txt/p225/p225_001.txt."""
    speaker = recording.absolute().parent
    return speaker.parent.parent / "txt" / speaker.name / (re.sub(r"_mic[12]$", "", recording.stem) + ".txt")


def _libri_speaker(recording: Path) -> str:
    """LibriTTS and LibriSpeech have SPEAKER/CHAPTER/SPEAKER_CHAPTER_..., with numbers for both."""
    found = re.match(r"(\d+)[_-](\d+)[_-]", recording.name)
    return found[1] if found and recording.absolute().parts[-3:-1] == found.groups() else ""


def _speaker_folder(recording: Path, root: Path) -> str:
    """The name of the recording's folder. In ROOT/anna/wavs/, it is anna."""
    folder = recording.absolute().parent
    generic = folder.name in AUDIO_FOLDERS and folder.parent != root.absolute()
    return _libri_speaker(recording) or (folder.parent if generic else folder).name
