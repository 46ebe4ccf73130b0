"""`tenuto mel` writes what `vocode` and `data.mels` read."""

import tracemalloc

import numpy as np
import pytest
import soundfile

import tenuto
from helpers import TINY, train
from tenuto.cli import main
from tenuto.data.audio import read_whole
from tenuto.data.batches.mels import write_mel_pieces
from tenuto.data.synthetic import babble

SPEECH = babble(0, 10, 8000)


def mel(*arguments):
    return main(["mel", *map(str, arguments)])


def test_files_and_folders_give_the_models_own_mels_and_vocode_reads_them(model, tmp_path):
    (tmp_path / "in/deep").mkdir(parents=True)
    soundfile.write(tmp_path / "in/deep/long.1.flac", SPEECH[:70001], 8000)
    soundfile.write(tmp_path / "fast.wav", SPEECH[:900], 16000)
    assert mel(model, tmp_path / "in", tmp_path / "fast.wav", "-o", tmp_path / "mels") == 0
    assert main(["vocode", str(model), str(tmp_path / "mels"), "-o", str(tmp_path / "out"), "--device", "cpu"]) == 0
    vocoder = tenuto.load(model, "cpu")
    for source, name in {"in/deep/long.1.flac": "deep/long.1", "fast.wav": "fast"}.items():
        expected, written = vocoder.mel(read_whole(tmp_path / source, 8000)), np.load(tmp_path / f"mels/{name}.npy")
        assert written.dtype == np.float32
        np.testing.assert_allclose(written, expected, atol=1e-3)
        np.testing.assert_allclose(soundfile.read(tmp_path / f"out/{name}.wav")[0], vocoder.vocode(expected), atol=1e-3)


@pytest.mark.parametrize("framing", ["same", "centered"])
def test_training_takes_a_recipes_mels(corpus, tmp_path, capsys, framing):
    soundfile.write(corpus / "odd.wav", SPEECH[:8003], 16000)  # just over a whole number of hops, once resampled
    (tmp_path / "mine.yaml").write_text(f"base: {TINY}\naudio: {{framing: {framing}}}", encoding="utf-8")
    assert mel(tmp_path / "mine.yaml", corpus, "-o", tmp_path / "mels") == 0
    train(corpus, tmp_path / "run", f"audio.framing={framing}", f"data.mels={tmp_path / 'mels'}", steps=1)
    printed = " ".join(capsys.readouterr().out.split())
    assert "correlating 1.000" in printed
    assert "shifted" not in printed


def test_a_bad_file_costs_only_itself(tmp_path, capsys):
    soundfile.write(tmp_path / "good.wav", SPEECH[:2400], 24000)
    soundfile.write(tmp_path / "late_nan.wav", np.append(SPEECH, np.nan), 24000, "FLOAT")
    soundfile.write(tmp_path / "huge.wav", 1e30 * SPEECH[:2400], 24000, "FLOAT")
    soundfile.write(tmp_path / "one_sample.wav", SPEECH[:1], 96000)
    (tmp_path / "bad.wav").write_bytes(b"RIFF")
    (tmp_path / "late_nan.npy").write_bytes(b"precious")
    assert mel("vocos", tmp_path, tmp_path / "absent.wav", "-o", tmp_path) == 2
    assert {path.name for path in tmp_path.iterdir() if path.suffix != ".wav"} == {"good.npy", "late_nan.npy"}
    assert (tmp_path / "late_nan.npy").read_bytes() == b"precious"
    assert np.load(tmp_path / "good.npy").shape == (100, 11)
    printed = capsys.readouterr().err
    assert all(f"{name}.wav" in printed for name in ("late_nan", "huge", "one_sample", "bad", "absent"))
    assert "5 of 6 files" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("vits a.wav -o mels", "is a voice"),
        ("vocos a.wav -o mels --config config.json", "Leave out --config"),
        ("vocos a.wav -o a.npy", "must name a folder"),
        ("vocos a.wav a.flac -o mels", "would both become"),
        ("vocos empty -o mels", "holds no file that ends in .aac, .aif"),
    ],
)
def test_mel_refuses_and_writes_nothing(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    soundfile.write("a.wav", SPEECH[:900], 8000)
    assert mel(*arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert {path.name for path in tmp_path.iterdir()} == {"a.wav", "empty"}


def test_a_long_mel_is_never_held_whole(tmp_path):
    tracemalloc.start()
    write_mel_pieces(tmp_path / "long.npy", (np.full((80, 256), n, np.float32) for n in range(100)), tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    written = np.load(tmp_path / "long.npy")
    np.testing.assert_array_equal(written, np.arange(100).repeat(256)[None].repeat(80, 0))
    assert peak < written.nbytes / 10
