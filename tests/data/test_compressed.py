"""Compressed audio and video, and the cache into which long files are decoded."""

import os

import av
import numpy as np
import pytest
import soundfile

from helpers import scan
from tenuto.data import compressed
from tenuto.data.audio import AudioError, Span, read_whole
from tenuto.data.synthetic import babble

RATE = 48000
WAVE = babble(0, 2, RATE)


def encode(path, codec, container=None):
    with av.open(str(path), "w", format=container) as file:
        stream = file.add_stream(codec, RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(WAVE[None], "flt", "mono")
        frame.sample_rate, frame.pts = RATE, 0
        file.mux([*stream.encode(frame), *stream.encode(None)])


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(compressed, "SHORT_SECONDS", 1)
    return tmp_path / "cache/tenuto/decoded"


@pytest.mark.parametrize(
    ("name", "codec", "container"), [("a.m4a", "aac", None), ("a.webm", "libopus", None), ("a.wav", "libopus", "webm")]
)
def test_what_phones_and_browsers_write_is_read(tmp_path, name, codec, container):
    encode(tmp_path / name, codec, container)
    [clip] = scan([tmp_path])
    assert clip.seconds == pytest.approx(2, abs=0.03)
    assert np.corrcoef(read_whole(clip.path, RATE)[: len(WAVE)], WAVE)[0, 1] > 0.95


def test_a_video_beside_its_converted_copy_is_not_used_twice(tmp_path, capsys):
    encode(tmp_path / "talk.mp4", "aac")
    soundfile.write(tmp_path / "talk.flac", WAVE, RATE)
    assert [clip.name for clip in scan([tmp_path])] == ["talk.flac"]
    assert "talk.mp4, since a converted copy" in capsys.readouterr().err


def test_a_playlist_is_not_followed(tmp_path):
    soundfile.write(tmp_path / "other.wav", WAVE, RATE)
    (tmp_path / "a.mp3").write_text("ffconcat version 1.0\nfile other.wav\n", encoding="utf-8")
    with pytest.raises(AudioError, match="cannot be decoded"):
        read_whole(tmp_path / "a.mp3", RATE)


def test_a_long_file_is_decoded_once_and_again_when_it_changes(tmp_path, cache, monkeypatch):
    soundfile.write(path := tmp_path / "talk.mp3", WAVE, RATE)
    whole = read_whole(path, RATE)
    with monkeypatch.context() as patch:
        patch.setattr(av, "open", None)
        np.testing.assert_array_equal(read_whole(path, RATE, span=Span(70_001, 80_000)), whole[70_001:80_000])
    next(cache.glob("*.flac")).unlink()
    np.testing.assert_array_equal(read_whole(path, RATE), whole)
    soundfile.write(path, WAVE[::-1], RATE)
    assert np.corrcoef(read_whole(path, RATE), WAVE[::-1])[0, 1] > 0.95


def test_the_cache_drops_the_files_that_were_read_longest_ago(tmp_path, cache, monkeypatch):
    for name in "abc":
        soundfile.write(tmp_path / f"{name}.mp3", WAVE, RATE)
    first, second = (compressed.decoded(tmp_path / f"{name}.mp3") for name in "ab")
    monkeypatch.setattr(compressed, "CACHE_BYTES", 2.5 * first.stat().st_size)
    for age, path in enumerate((first, second)):
        os.utime(path, (age, age))
    compressed.decoded(tmp_path / "a.mp3")
    third = compressed.decoded(tmp_path / "c.mp3")
    assert set(cache.glob("*.flac")) == {first, third}
