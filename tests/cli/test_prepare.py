"""`tenuto prepare`, and `tenuto check --whisper`. The networks are replaced, so no speech or download is needed."""

import csv
import os
import sys

import numpy as np
import pytest
import soundfile

from tenuto.cli import main
from tenuto.cli.check import check
from tenuto.evaluation import asr
from tenuto.preparation.vad import SpeechDetector

silero_vad = pytest.importorskip("silero_vad", reason="needs the prepare extra")
for module in ("transformers", "jiwer", "langcodes"):
    pytest.importorskip(module, reason="needs the whisper extra")

RATE = 16000
WORDS = {1: "Einer kam.", 2: "Es waren 2.", 3: "Drei gingen fort."}  # what is said at each level
SPEECH = [(1, 3, 1), (5, 9, 2), (58, 63, 3)]  # start, end and level; the last crosses into the second minute


class LevelDetector:
    def reset_states(self):
        pass

    def __call__(self, frame, _):
        return (frame.abs().max() > 0.05).float()


@pytest.fixture
def heard(monkeypatch, tmp_path):
    """The levels of the clips that Whisper was run on."""
    levels = []

    def transcribe(_, pieces, *__):
        levels.append(round(10 * max(piece.max() for piece in pieces)))
        return asr.Transcript(WORDS[levels[-1]], 0.9)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(silero_vad, "load_silero_vad", lambda onnx: LevelDetector())
    monkeypatch.setattr(asr.Transcriber, "__init__", lambda self, name, _: setattr(self, "name", name))
    monkeypatch.setattr(asr.Transcriber, "prompt", lambda *_: {})
    monkeypatch.setattr(asr.Transcriber, "_transcribe", transcribe)
    wave = np.zeros(65 * RATE)
    for start, end, level in SPEECH:
        wave[start * RATE : end * RATE] = level / 10
    soundfile.write(tmp_path / "#1 talk.flac", wave, RATE)
    return levels


def prepare(output):
    return main(["prepare", str(output.parent), "-o", str(output), "--whisper=any", "--language=de", "--device=cpu"])


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl"])
def test_the_list_has_the_speech_and_points_out_doubtful_lines(heard, tmp_path, suffix):
    listing = tmp_path / f"list.{suffix}"
    assert prepare(listing) == 0
    items = check([listing], None, [])["items"]
    assert [(item["text"], item["language"]) for item in items] == [(text, "de") for text in WORDS.values()]
    times = [(item["start"], item["start"] + item["seconds"]) for item in items]
    np.testing.assert_allclose(times, [(start - 0.2, end + 0.2) for start, end, _ in SPEECH], atol=0.04)
    assert listing.read_text(encoding="utf-8").count("digits") == 1


def test_it_resumes_and_never_overwrites_a_corrected_list(heard, tmp_path, monkeypatch, capsys):
    listing = tmp_path / "list.csv"
    with monkeypatch.context() as patch, pytest.raises(KeyError):
        patch.delitem(WORDS, 3)
        prepare(listing)
    assert not listing.exists()
    monkeypatch.delattr(LevelDetector, "__call__")
    assert (prepare(listing), heard) == (0, [1, 2, 3, 3])
    listing.write_text(corrected := listing.read_text(encoding="utf-8").replace("2.\n", "zwei.\n"), encoding="utf-8")
    assert (prepare(listing), listing.read_text(encoding="utf-8")) == (2, corrected)
    assert "corrections" in capsys.readouterr().err


def test_check_finds_digits_and_ranks_mismatched_transcripts(heard, tmp_path):
    rows = ["1|3|Einer ging.", "5|9|Es waren 2.", "58|63|Völlig anders."]
    text = "audio|start|end|text\n" + "".join(f"./#1 talk|{row}\n" for row in rows)
    (tmp_path / "list.csv").write_text(text, encoding="utf-8")
    worst, second, digits = check([f"{tmp_path / 'list.csv'},language=de"], None, [], "any", "cpu")["doubts"]
    assert [each["start"] for each in (worst, second, digits)] == [58, 1, 5]
    assert WORDS[3] in worst["reason"]
    assert "digits (2)" in digits["reason"]


def test_clips_last_one_to_fifteen_seconds_and_only_a_cut_in_speech_is_flagged():
    def cuts(*seconds):  # of silence and of speech, in turn
        frames = [np.full(round(length / 0.032), index % 2, np.float32) for index, length in enumerate(seconds)]
        return SpeechDetector().cut(np.concatenate(frames))

    found = cuts(3, 0.3, 3, 0.3, 0.8, 6, 0.2, 6, 0.35, 6, 2, 20, 1)
    assert all(1 <= cut.end - cut.start <= 15 for cut in found)
    assert [cut.in_speech for cut in found] == [False, False, False, True, True]
    assert found[1].end == pytest.approx(19.8, abs=0.1)  # in the longer of the two pauses


def test_the_real_detector_finds_no_speech_in_noise(tmp_path, capsys):
    soundfile.write(tmp_path / "a.wav", np.random.default_rng(0).normal(0, 0.01, 2 * RATE), RATE)
    assert main(["prepare", str(tmp_path), "-o", str(tmp_path / "list.csv")]) == 2
    assert "No speech" in capsys.readouterr().err


def test_the_list_is_a_spreadsheets_csv(heard, tmp_path, monkeypatch):
    monkeypatch.setitem(WORDS, 1, 'Ja, er rief "Halt", und ging.')
    listing = tmp_path / "list.csv"
    assert prepare(listing) == 0
    rows = list(csv.reader(listing.read_text(encoding="utf-8-sig").splitlines()))
    with listing.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(row + [""] * (5 - len(row)) for row in rows)
    assert [item["text"] for item in check([listing], None, [])["items"]] == list(WORDS.values())


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file system that takes any bytes")
def test_what_a_list_cannot_hold_is_named(heard, tmp_path, capsys):
    (tmp_path / os.fsdecode(b"caf\xe9.flac")).write_bytes((tmp_path / "#1 talk.flac").read_bytes())
    (tmp_path / "lecture.mov").touch()
    assert prepare(tmp_path / "list.csv") == 0
    warnings = capsys.readouterr().err
    assert "its path is not UTF-8" in warnings
    assert "lecture.mov: it cannot be decoded" in warnings


def test_no_cell_starts_like_a_formula(heard, tmp_path, monkeypatch):
    monkeypatch.setitem(WORDS, 1, "- Yes.")
    (tmp_path / "#1 talk.flac").rename(tmp_path / "+31 talk.flac")
    assert main(["prepare", str(tmp_path), "-o", str(tmp_path / "list.csv"), "--whisper=any"]) == 0
    rows = csv.reader((tmp_path / "list.csv").read_text(encoding="utf-8-sig").splitlines())
    assert not [cell for row in rows for cell in row if cell.startswith(tuple("=+-@"))]
    assert len(check([tmp_path / "list.csv"], None, [])["items"]) == len(WORDS)
