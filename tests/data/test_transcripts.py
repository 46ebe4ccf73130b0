"""Reading transcripts, speakers and languages from lists and folders."""

import json
import re
from contextlib import suppress

import pytest

from helpers import TINY_VOICE, write_voices
from tenuto.config.recipes import load_recipe
from tenuto.data.audio import write_pieces
from tenuto.data.clips.sources import Source, find_clips
from tenuto.data.synthetic import babble
from tenuto.runtime.messages import TenutoError
from tenuto.training.dataset import load_data

TEXTS = ["Grüße aus Köln, sagte er.", '"An open quote, never closed', "It was late; we left.", "The last one."]
SPEAKERS = ["anna", "ben", "anna", "ben"]
ROWS = list(zip("abcd", SPEAKERS, TEXTS, strict=True))


def quoted(text):
    return '"' + text.replace('"', '""') + '"'


LAYOUTS = {  # the lines, and the speakers that they name
    "two columns": ([f"{id}|{text}" for id, _, text in ROWS], None),
    "ljspeech": ([f"{id}|{text.replace('one', '1')}|{text}" for id, _, text in ROWS], None),
    "piper": ([f"{id}.wav|{who}|{text}" for id, who, text in ROWS], SPEAKERS),
    "vits": ([f"wavs/{id}.wav|{int(who == 'ben')}|{text}" for id, who, text in ROWS], list("0101")),
    "speaker last": ([f"wavs\\{id}.wav|{text}|{who}" for id, who, text in ROWS], SPEAKERS),
    "tabs": ([f"{id}\t{text}" for id, _, text in ROWS], None),
    "header": (["Text|Speaker ID|File", *(f"{text}|{who}|{id}" for id, who, text in ROWS)], SPEAKERS),
    "title": (["My corpus", "", "path;text", *(f"{id};{quoted(text)}" for id, _, text in ROWS), ";"], None),
    "spreadsheet": (["file,speaker,text", *(f"{id},{who},{quoted(text)}" for id, who, text in ROWS)], SPEAKERS),
    "jsonl": ([json.dumps({"audio_filepath": id, "text": text, "speaker": who}) for id, who, text in ROWS], SPEAKERS),
}


@pytest.fixture
def folder(tmp_path):
    for index, name in enumerate("abcd"):
        write_pieces(tmp_path / "clips" / "wavs" / f"{name}.wav", [babble(index, 0.5, 8000)], 8000)
    return tmp_path / "clips"


def read(source, phonemes=False):
    return list(find_clips(Source.parse(source), "phonemes" if phonemes else "text"))


def listing(folder, lines, name="metadata.csv"):
    (folder / name).write_text("\n".join(lines), encoding="utf-8")
    return folder / name


def training_data(sources, *overrides):
    return load_data(load_recipe(TINY_VOICE, overrides), sources, None, TINY_VOICE / "no run")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_every_layout_gives_the_same_utterances(folder, layout, encoding, end):
    lines, speakers = LAYOUTS[layout]
    (folder / "metadata.csv").write_bytes((end.join(lines) + end).encode(encoding))
    found = [(entry.path, entry.text, entry.speaker, entry.problem) for entry in read(folder)]
    paths = [folder / "wavs" / f"{name}.wav" for name in "abcd"]
    assert found == list(zip(paths, TEXTS, speakers or [""] * 4, [""] * 4, strict=True))


def test_a_pipe_inside_the_text_stays_in_it(folder):
    listing(folder, ["a|One thing.", "b|This | or that.", "c|A third thing.", "d|The last."])
    assert read(folder)[1].text == "This | or that."


def test_quotes_that_a_csv_writer_doubled_are_undone_and_others_stay(folder):
    texts = ['He said "go" and left.', '"A whole quotation."', "Plain."]
    listing(folder, [f"a|{quoted(texts[0])}", f"b|{texts[1]}", f"c|{texts[2]}"])
    assert [entry.text for entry in read(folder)] == texts


def test_a_column_after_ljspeechs_is_not_taken_for_text(folder):
    listing(folder, [f"{id}|{text}|{text}" + "|ok" * (id == "a") for id, _, text in ROWS])
    assert ["4 columns" in entry.problem for entry in read(folder)] == [True, False, False, False]


def test_ambiguous_columns_are_refused(folder):
    path = listing(folder, ["a|It was late.|Es war spät.", "b|We went home.|Wir gingen heim."])
    with pytest.raises(TenutoError, match=r"metadata\.csv:1: it is not clear .* header"):
        read(path)


@pytest.mark.parametrize("line", ["{text}|{id}", "{who}\t{id}.wav\t{text}", "{who}|{text}|wavs/{id}.wav"])
@pytest.mark.parametrize("reader", [read, lambda path: list(find_clips(Source(path)))], ids=["voice", "vocoder"])
def test_recordings_in_a_later_column_need_a_header(folder, capsys, line, reader):
    path = listing(folder, [line.format(id=id, who=who, text=text) for id, who, text in ROWS])
    with suppress(TenutoError):  # its other columns may be ambiguous too
        reader(path)
    assert re.search(r"metadata\.csv: its first column names no recording\. .* header", capsys.readouterr().err)


def test_a_transcript_beside_each_clip(folder):
    for name, suffix in zip("abc", (".txt", ".lab", ".normalized.txt"), strict=True):
        (folder / "wavs" / f"{name}{suffix}").write_text(f"This is {name}.", encoding="utf-8")
    *found, lone = read(f"{folder},speaker=FOLDER")
    assert [(entry.text, entry.speaker) for entry in found] == [(f"This is {name}.", "wavs") for name in "abc"]
    assert "no d.txt beside it" in lone.problem


def test_ready_made_phonemes_have_their_own_column(folder):
    path = listing(folder, ["audio|text|phonemes", "a|Hi.|haɪ."])  # noqa: RUF001
    assert [read(path, phonemes)[0].text for phonemes in (False, True)] == ["Hi.", "haɪ."]  # noqa: RUF001


def test_each_source_has_its_own_speaker_and_language(folder):
    first, second = listing(folder, ["a|One.", "b|Two."], "1.txt"), listing(folder, ["c|Drei.", "d|Vier."], "2.txt")
    split = training_data([f"{first},speaker=Ann,language=en_US", f"{second},language=de,speaker=Bo"]).split
    found = {clip.path.stem: (clip.speaker, clip.language) for clip in [*split.training, *split.validation]}
    assert found == {"a": ("Ann", "en-us"), "b": ("Ann", "en-us"), "c": ("Bo", "de"), "d": ("Bo", "de")}
    with pytest.raises(TenutoError, match="has no speaker, though other clips do"):
        training_data([f"{first},speaker=Ann", second])
    with pytest.raises(TenutoError, match="write PATH,speaker=NAME"):
        training_data([f"{first},voice=Ann"])


def test_skipped_clips_are_reported_with_line_and_reason(tmp_path, capsys):
    folder = write_voices(tmp_path, clips=12, speakers=["anna"], seconds=(0.3, 3))
    lines = (folder / "metadata.csv").read_text(encoding="utf-8").split("\n")
    lines[1], lines[2] = "0|anna|en-us|" + "far too many words " * 5, "1|anna|en-us|..."
    split = training_data([listing(folder, [*lines, "gone|anna|en-us|Hello.", lines[5]])], "data.max_seconds=2.9").split
    assert len(split.training) + len(split.validation) == 9
    reasons = {2: "need a frame each", 3: "no words", 13: "data.max_seconds", 14: "gone", 15: "already named"}
    warnings = capsys.readouterr().err.splitlines()
    assert len(warnings) == len(reasons)
    for warning, (line, reason) in zip(warnings, reasons.items(), strict=True):
        assert f"metadata.csv:{line}: " in warning
        assert reason in warning
