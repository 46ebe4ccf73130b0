"""`tenuto check`, and which audio files it and training accept."""

import json
import os

import numpy as np
import pytest
import soundfile

from helpers import TINY_VOICE, scan, train_voice
from tenuto.cli import main
from tenuto.data.clips import inspection
from tenuto.data.synthetic import babble


def checked(capsys, *arguments, status=0):
    capsys.readouterr()
    assert main(["check", *map(str, arguments), "--json"]) == status
    return json.loads(capsys.readouterr().out)


def reasons(rows):
    return {os.path.basename(row["path"]): row["reason"] for row in rows}  # noqa: PTH119


def test_every_unusable_file_is_named_with_its_reason_and_training_agrees(corpus, capsys):
    wave = babble(0, 3, 16000)
    for suffix in ("wav", "flac", "mp3"):
        soundfile.write(path := corpus / f"cut.{suffix}", wave, 16000)
        os.truncate(path, path.stat().st_size // 2)
    soundfile.write(corpus / "silent.wav", 0 * wave, 16000)
    soundfile.write(corpus / "header.wav", wave[:0], 16000)
    soundfile.write(corpus / "nan.wav", np.append(wave, np.nan), 16000, "FLOAT")
    soundfile.write(corpus / "slow.wav", wave, 1)
    (corpus / "empty.wav").touch()
    (corpus / "._a.wav").write_bytes(b"\0\5\26\7" * 100)
    (corpus / "talk.m4a").write_bytes(b"....")
    expected = {
        "cut.wav": "truncated",
        "cut.flac": "",
        "cut.mp3": "truncated",
        "silent.wav": "silent",
        "nan.wav": "NaN",
    }
    expected |= {"header.wav": "no samples", "slow.wav": "1 Hz", "empty.wav": "decoded", "._a.wav": "decoded"}
    expected |= {"talk.m4a": "decoded"}
    if hasattr(os, "mkfifo"):
        os.mkfifo(corpus / "pipe.wav")  # opening it would never return
        expected["pipe.wav"] = "not a file, but a folder, a pipe"

    report = checked(capsys, corpus)
    found = reasons(report["skipped"])
    assert found.keys() == expected.keys()
    assert all(word in found[name] for name, word in expected.items()), found
    assert [item["path"] for item in report["items"]] == [str(clip.path) for clip in scan([corpus])]
    assert [(item["seconds"], item["text"]) for item in report["items"]] == [(0.5, None)] * 11


def test_a_wav_that_was_written_to_a_pipe_is_not_called_truncated(corpus, capsys):
    raw = bytearray((corpus / "babble_000.wav").read_bytes())
    raw[4:8] = raw[40:44] = b"\xff" * 4
    (corpus / "babble_000.wav").write_bytes(raw)
    assert checked(capsys, corpus)["skipped"] == []


def test_a_list_is_reported_by_line_and_a_recipe_filters_as_training_does(voices, tmp_path, capsys):
    listing = voices / "metadata.csv"
    lines = listing.read_text(encoding="utf-8").split("\n")
    lines[1] = "0|anna|en-us|" + "much too long " * 9
    listing.write_text("\n".join([*lines, "absent|anna|en-us|Hello.", lines[2]]), encoding="utf-8")
    loose, strict = checked(capsys, voices), checked(capsys, voices, "--recipe", TINY_VOICE, "data.max_seconds=1.15")
    assert [(row["line"], row["list"]) for row in loose["skipped"]] == [
        (14, str(listing)),
        (15, str(listing)),
        (None, None),
    ]
    assert "repeats itself" in reasons(loose["skipped"])["0.wav"]
    assert [row["line"] for row in strict["skipped"]] == [2, 13, 14, 15]
    assert {(item["speaker"], item["language"]) for item in loose["items"]} >= {("anna", "en-us"), ("cyrus", "fa")}
    train_voice(voices, tmp_path / "run", "data.max_seconds=1.15", steps=1)
    warnings = capsys.readouterr().err
    assert all(f"metadata.csv:{row['line']}: {row['path']}: {row['reason']}" in warnings for row in strict["skipped"])


def test_warnings_and_the_printed_report(voices, capsys):
    wave = babble(3, 1, 8000)
    for name, waveform in {
        "3": wave,
        "4": wave,
        "5": (30 * wave).clip(-1, 1),
        "7": np.tile(wave, 40),
    }.items():
        soundfile.write(voices / f"wavs/{name}.wav", waveform, 8000)
    report = checked(capsys, voices)
    doubts = reasons(report["doubts"] + report["skipped"])
    expected = {"4.wav": "same audio", "5.wav": "clipped", "7.wav": "too short"}
    assert all(word in doubts[name] for name, word in expected.items()), doubts
    assert main(["check", str(voices)]) == 0
    printed = capsys.readouterr().out
    assert all(
        fact in printed for fact in ("11 clips", "8,000 Hz", "1 to 2 s       6", "anna (4 clips", "'q' (U+0071)")
    )


def test_unchanged_files_are_not_decoded_again_and_nothing_is_written_beside_them(corpus, capsys, monkeypatch):
    for path in (before := sorted(corpus.iterdir())):
        os.utime(path, (1e9, 1e9))
    first, decoded, inspect = checked(capsys, corpus), [], inspection.inspect
    monkeypatch.setattr(inspection, "inspect", lambda path, _: decoded.append(path.name) or inspect(path))
    assert checked(capsys, corpus) == first
    soundfile.write(before[3], np.zeros(4000), 8000)  # of the same size, and then of the same date
    os.utime(before[3], (1e9, 1e9))
    assert reasons(checked(capsys, corpus)["skipped"]) == {before[3].name: "it is silent"}
    assert (decoded, sorted(corpus.iterdir())) == ([before[3].name], before)


def test_nothing_usable_is_reported_and_is_an_error(tmp_path, capsys):
    (tmp_path / "a.wav").touch()
    assert len(checked(capsys, tmp_path, status=2)["skipped"]) == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_a_spreadsheets_list_with_names_in_another_case(corpus, capsys, encoding):
    text = "My corpus;;\r\n;;\r\nFILE;Speaker;TEXT\r\n"
    text += 'BABBLE_001.WAV;Zoé;"Yes; ""so"" it is."\r\n;;\r\nbabble_002;Zoé;No.\r\n'
    (corpus / "list.csv").write_bytes(text.encode(encoding))
    source = str(corpus / "list.csv")
    if encoding == "cp1252":
        assert main(["check", source]) == 2
        assert "list.csv:4: the byte 0xE9 is not utf-8" in capsys.readouterr().err
        source += f",encoding={encoding}"
    found = [(item["path"], item["speaker"], item["text"]) for item in checked(capsys, source)["items"]]
    assert found == [
        (str(corpus / "babble_001.wav"), "Zoé", 'Yes; "so" it is.'),
        (str(corpus / "babble_002.wav"), "Zoé", "No."),
    ]
