import signal

import pytest

pytest.register_assert_rewrite("helpers", "upstream")

# This imports tenuto, which turns onnxruntime's telemetry off before any test can import that.
from helpers import train, train_voice, write_voices  # noqa: E402
from tenuto.data.synthetic import write_corpus  # noqa: E402
from tenuto.evaluation.metrics import claim_numba_cache  # noqa: E402

claim_numba_cache()  # parallel tests call librosa

if hasattr(signal, "SIGHUP"):  # nohup ignores it, and so would the runs that tests send it to
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def voices(tmp_path):
    return write_voices(tmp_path / "voices é")


@pytest.fixture(scope="session")
def voice_run(tmp_path_factory):
    """A finished run with three speakers and two languages. Tests only read it."""
    folder = tmp_path_factory.mktemp("voice")
    train_voice(write_voices(folder / "clips", clips=24), folder / "run")
    return folder / "run"


@pytest.fixture
def corpus(tmp_path):
    folder = tmp_path / "my clips é"
    write_corpus(folder, clips=11, seconds=0.5, sample_rate=8000)
    return folder


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A finished run. Tests only read it."""
    folder = tmp_path_factory.mktemp("model")
    write_corpus(folder / "clips", clips=5, seconds=0.5, sample_rate=8000)
    train(folder / "clips", folder / "run", "train.ema=0.9")
    return folder / "run"
