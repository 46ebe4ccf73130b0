"""Lists that were opened and saved in a spreadsheet, and folders with more than one list."""

import csv

import pytest

from tenuto.cli.check import check
from tenuto.data.clips.corpus import Clip
from tenuto.data.clips.matching import MatchedFiles
from tenuto.data.synthetic import write_corpus
from tenuto.runtime.messages import TenutoError


def saved(folder, texts, separator):
    write_corpus(folder, len(texts), 0.5, 8000)
    rows = list(csv.reader((f"babble_{index:03d}|{text}" for index, text in enumerate(texts)), delimiter=separator))
    width = max(map(len, rows))
    with (folder / "metadata.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(row + [""] * (width - len(row)) for row in rows)
    return [folder]


@pytest.mark.parametrize("mark", ",;")
def test_padded_lines_are_refused(tmp_path, mark):
    texts = [f"Well{mark} yes{mark} he came.", "No.", f"It rained{mark} all day."]
    with pytest.raises(TenutoError, match=rf"metadata\.csv:2: a spreadsheet has split the lines at '{mark}'"):
        check(saved(tmp_path, texts, mark), None, [])


def test_a_line_that_was_quoted_whole_keeps_its_text(tmp_path):
    texts = ['He said "no" twice.', "It ended with a comma,", "Then, it rained."]
    assert [item["text"] for item in check(saved(tmp_path, texts, ";"), None, [])["items"]] == texts


def test_a_second_list_is_named(tmp_path, capsys):
    saved(tmp_path, ["Yes.", "No."], ",")
    (tmp_path / "metadata2.csv").write_text("babble_001|Maybe.\n", encoding="utf-8")
    assert len(check([tmp_path], None, [])["items"]) == 2
    assert "metadata2.csv is not read" in capsys.readouterr().err


def test_files_of_one_name_are_told_apart_by_all_their_folders(tmp_path):
    for name in ("anna", "ben"):
        (tmp_path / "mels" / name / "wavs").mkdir(parents=True)
        (tmp_path / "mels" / name / "wavs" / "1.npy").touch()
    mels = MatchedFiles(tmp_path / "mels", {".npy"}, [])
    assert mels.of(Clip(tmp_path / "in/ben/wavs/1.wav", "", 1, 1)) == tmp_path / "mels/ben/wavs/1.npy"
    with pytest.raises(TenutoError, match="several files of that name"):
        mels.of(Clip(tmp_path / "in/cyrus/wavs/1.wav", "", 1, 1))


@pytest.mark.parametrize(
    ("files", "clips", "reason"),
    [
        (["anna/1", "ben/2"], ["ben"], "no file of that name"),
        (["anna/1"], ["ben", "anna"], "other clips have its name"),
        (["1"], ["ben", "anna"], "other clips have its name"),
    ],
)
def test_another_speakers_file_never_stands_in(tmp_path, files, clips, reason):
    for name in files:
        (tmp_path / "mels" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "mels" / f"{name}.npy").touch()
    clips = [Clip(tmp_path / "in" / name / "1.wav", "", 1, 1) for name in clips]
    with pytest.raises(TenutoError, match=reason):
        MatchedFiles(tmp_path / "mels", {".npy"}, clips).of(clips[0])
