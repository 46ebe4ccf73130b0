"""Files with wrong headers, odd folder entries, a full disk, and audio that is on both sides of the split."""

import errno
import io
import os
import re
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import soundfile

from helpers import python
from tenuto.cli import main
from tenuto.cli.check import check
from tenuto.data.audio import AudioError, read_pieces, write_pieces
from tenuto.data.clips.inspection import inspect
from tenuto.data.clips.scanning import load_split, recordings
from tenuto.data.synthetic import babble

RATE = 22050
WAVE = babble(0, 3, RATE)


def encoded(kind, wave=WAVE, **options):
    soundfile.write(content := io.BytesIO(), wave, RATE, format=kind, **options)
    return content.getvalue()


def without_xing_frame():
    """The decoder then estimates the length from the first frame, whose noise makes it the largest."""
    noise = np.random.default_rng(0).normal(0, 0.3, RATE // 4)
    mp3 = encoded("MP3", np.concatenate([noise, WAVE / 20]), bitrate_mode="VARIABLE", compression_level=0.2)
    return mp3[mp3.index(mp3[:2], 40) :]


def stating(wav, size):
    return wav[:40] + struct.pack("<I", size) + wav[44:]


def without_length(flac):
    """As when it is written to a pipe, with no number of samples and no checksum."""
    return flac[:21] + bytes([flac[21] & 0xF0]) + bytes(20) + flac[42:]


@pytest.mark.parametrize(
    ("make", "seconds"),
    [
        (without_xing_frame, 3.25),
        (lambda: 2 * (encoded("MP3") + b"TAG" + bytes(125)), 6),
        (lambda: encoded("OGG") + encoded("OGG"), 6),
        (lambda: without_length(encoded("FLAC")), 3),
    ],
)
def test_a_file_that_states_too_little_or_no_length_is_read_whole(tmp_path, make, seconds):
    (tmp_path / "a").write_bytes(make())
    assert inspect(tmp_path / "a").samples / RATE == pytest.approx(seconds, abs=0.2)


@pytest.mark.parametrize(
    ("make", "cause"), [(lambda wav: stating(wav, RATE), "more audio"), (lambda wav: wav[:RATE], "truncated")]
)
def test_a_wav_of_a_wrong_length_is_refused_by_every_reader(tmp_path, make, cause):
    (tmp_path / "a.wav").write_bytes(make(encoded("WAV")))
    assert cause in inspect(tmp_path / "a.wav").problem
    with pytest.raises(AudioError, match=cause):
        list(read_pieces(tmp_path / "a.wav", RATE))


@pytest.mark.parametrize(
    ("kind", "tail"),
    [("WAV", b"LIST" + struct.pack("<I", 9000)), ("WAV", b"ID3\3"), ("MP3", b"APETAGEX"), ("MP3", None), ("WAV", None)],
)
def test_tags_and_padding_after_the_audio_are_no_problem(tmp_path, kind, tail):
    (path := tmp_path / f"a.{kind}").write_bytes(encoded(kind) + (tail + b"x" * 9000 if tail else bytes(9000)))
    assert inspect(path)[:2] == ("", pytest.approx(len(WAVE), abs=1152))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs links and FIFOs")
def test_odd_entries_get_their_true_reasons_and_cost_only_themselves(tmp_path, capsys, monkeypatch):
    soundfile.write(tmp_path / "stereo.wav", np.stack([WAVE, -WAVE], 1), RATE)
    soundfile.write(tmp_path / ("n" * 250 + ".wav"), WAVE, RATE)
    soundfile.write(tmp_path / "bytes.wav", WAVE, RATE)
    os.mkfifo(tmp_path / "fifo.wav")
    for name, target in {"gone.wav": "nowhere", "circle.wav": "circle.wav", "unplugged": "nowhere"}.items():
        (tmp_path / name).symlink_to(target)
    for path in list(tmp_path.iterdir()):
        path.with_suffix(".txt").write_bytes(b"\xff" if path.stem == "bytes" else b"Words.")
    soundfile.write(tmp_path / "talk.wav", WAVE, RATE)
    os.mkfifo(tmp_path / "talk.txt")
    soundfile.write(tmp_path / "unreadable.wav", WAVE, RATE)
    (tmp_path / "unreadable.txt").write_bytes(b"Words.")

    def deny(path, *arguments, open_file=Path.open, **options):  # chmod would not stop root
        if path.name == "unreadable.txt":
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return open_file(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", deny)
    report = check([f"{tmp_path},encoding=utf-8"], None, [])
    assert [item["text"] for item in report["items"]] == ["Words."]
    causes = {
        "bytes": "0xFF",
        "circle": "links",
        "fifo": "pipe",
        "gone": "link",
        "stereo": "phase",
        "talk": "no talk.txt",
        "unreadable": "denied",
    }
    for each, (name, cause) in zip(report["skipped"], causes.items(), strict=True):
        assert (name in each["path"], cause in each["reason"]) == (True, True), each
    assert "unplugged: it is a link" in capsys.readouterr().err


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs links and FIFOs")
def test_odd_entries_cost_only_themselves_in_vocode(model, tmp_path, capsys):
    (source := tmp_path / "in").mkdir()
    long_name = "n" * 250 + ".wav"
    soundfile.write(source / long_name, np.stack([WAVE, WAVE], 1), RATE)
    soundfile.write(source / "stereo.wav", np.stack([WAVE, -WAVE], 1), RATE)
    (source / "half.wav").write_bytes(encoded("WAV")[:RATE])
    os.mkfifo(source / "audio.wav")
    os.mkfifo(source / "mel.npy")
    (source / "circle.wav").symlink_to("circle.wav")
    assert main(["vocode", str(model), str(source), "-o", str(tmp_path / "out")]) == 2
    assert {path.name for path in (tmp_path / "out").iterdir()} == {long_name}
    causes = [
        "audio.wav.*pipe",
        "circle.wav.*links",
        "half.wav.*truncated",
        "mel.npy.*pipe",
        "stereo.wav.*phase",
        "5 of 6",
    ]
    for line, cause in zip(capsys.readouterr().err.splitlines()[1:], causes, strict=True):
        assert re.search(cause, line)

    (tmp_path / "loop").symlink_to("loop")
    assert main(["vocode", str(model), str(source), "-o", str(tmp_path / "loop")]) == 2
    assert "loop" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("suffix", ["flac", "ogg"])
def test_a_disk_that_fills_in_the_last_block_leaves_no_file(tmp_path, suffix):
    pytest.importorskip("resource", reason="needs a limit on file sizes")
    write_pieces(whole := tmp_path / f"whole.{suffix}", [WAVE], RATE)
    script = f"""if True:
        import pathlib, resource, sys
        from tenuto.data import audio, synthetic
        resource.setrlimit(resource.RLIMIT_FSIZE, 2 * [{whole.stat().st_size - 100}])
        try:
            audio.write_pieces(pathlib.Path(sys.argv[1]), [synthetic.babble(0, 3, {RATE})], {RATE})
        except audio.AudioError as error:
            print(error)"""
    assert f"out.{suffix}: it cannot be written" in python("-c", script, tmp_path / f"out.{suffix}")
    assert list(tmp_path.iterdir()) == [whole]


def test_a_copy_of_a_validation_clip_is_not_trained_on(corpus, capsys):
    for path in list(corpus.iterdir()):
        shutil.copy(path, path.with_stem(f"{path.stem}_again"))
    split = load_split([recordings(corpus)], None, 0.2, [], None)
    held_out = {clip.path.stem[:10] for clip in split.validation}
    assert not held_out & {clip.path.stem[:10] for clip in split.training}
    assert len(split.training) == 22 - 2 * len(held_out)
    assert "validation has the same audio" in capsys.readouterr().err


def test_rewritten_audio_changes_only_the_audio_fingerprint(corpus):
    before = load_split([recordings(corpus)], None, 0.05, ["babble_000.wav"], None).training
    write_pieces(corpus / "babble_001.wav", [babble(99, 0.5, 8000)], 8000)
    after = load_split([recordings(corpus)], None, 0.05, ["babble_000.wav"], None).training
    assert before.fingerprint == after.fingerprint
    assert before.audio_fingerprint != after.audio_fingerprint


def test_a_changed_held_out_fraction_is_said_to_have_no_effect(corpus, capsys):
    first = load_split([recordings(corpus)], None, 0.01, [], None).held_out
    assert load_split([recordings(corpus)], None, 0.01, first, None).held_out == first
    assert not capsys.readouterr().out
    assert load_split([recordings(corpus)], None, 0.6, first, None).held_out == first
    assert "data.held_out=0.6 has no effect" in capsys.readouterr().out
