"""Processes that start together in a new install do not fill numba's cache at the same time."""

import os

import librosa
import numba
import numpy as np
import pytest
from filelock import FileLock, Timeout

from helpers import TINY, python
from tenuto.dsp import AudioSpec, mel_bank
from tenuto.evaluation.numba_lock import CompilerLock


def test_training_and_vocoding_compile_nothing(corpus, tmp_path):
    code = "import sys, tenuto, numpy; run = tenuto.train(*sys.argv[1:], steps=1, device='cpu'); "
    code += "tenuto.load(run, 'cpu').vocode(numpy.zeros(800))"
    python("-c", code, TINY, corpus, tmp_path / "run", env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "numba")})
    assert not list(tmp_path.rglob("*.nb[ic]"))


@pytest.mark.filterwarnings("ignore:Empty filters")
@pytest.mark.parametrize("htk", [False, True])
@pytest.mark.parametrize(
    ("rate", "n_fft", "bands", "fmin", "fmax"),
    [(22050, 1024, 80, 0, 8000), (24000, 1024, 100, 0, None), (44100, 2048, 128, 40, 16000), (22050, 32, 40, 0, None)],
)
def test_the_mel_filters_equal_librosas(rate, n_fft, bands, fmin, fmax, htk):
    audio = AudioSpec(rate, n_fft, n_fft, n_fft // 4, bands, fmin, fmax, mel_scale="htk" if htk else "slaney")
    settings = {"n_mels": bands, "fmin": fmin, "fmax": fmax, "htk": htk, "norm": None if htk else "slaney"}
    expected = librosa.filters.mel(sr=rate, n_fft=n_fft, **settings)
    np.testing.assert_array_equal(mel_bank(audio).numpy(), expected, strict=True)


def test_a_process_holds_the_file_lock_while_it_compiles(tmp_path, monkeypatch):
    monkeypatch.setattr(CompilerLock, "file", FileLock(tmp_path / "lock"))
    other, refusals = FileLock(tmp_path / "lock", timeout=0), []

    def one():
        raise NotImplementedError

    @numba.extending.overload(one)
    def while_compiling():
        with pytest.raises(Timeout) as refusal:
            other.acquire()
        refusals.append(refusal)
        return lambda: 1

    assert numba.njit(lambda: one())() == 1
    assert refusals
    with other:
        assert other.is_locked
