"""`tenuto eval`: its table, its JSON and its page."""

import json
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import soundfile

import tenuto
from helpers import CPU, GENERATORS, train, write_voices
from tenuto.cli import main
from tenuto.data.audio import read_pieces
from tenuto.data.synthetic import babble, write_corpus
from tenuto.evaluation import evaluate, metrics
from tenuto.evaluation.asr import Transcriber
from tenuto.evaluation.results import Scores
from tenuto.inference.vocoder import Vocoder

HOSTILE = "<img src=x onerror=\"document.title='hacked'\"> & [bold]"


def scored(capsys, *arguments):
    capsys.readouterr()
    assert main(["eval", *map(str, arguments), "--json", "--device=cpu"]) == 0
    printed = capsys.readouterr()
    return {row["name"]: row for row in json.loads(printed.out)["models"]}, printed.err


@pytest.fixture(scope="module")
def whisper():
    for module in ("transformers", "jiwer"):
        pytest.importorskip(module, reason="needs the whisper extra")
    try:
        return Transcriber("openai/whisper-tiny", CPU)
    except tenuto.TenutoError:
        pytest.skip("needs the Hugging Face Hub")


def test_models_of_any_sample_rate_and_mel_convention_are_scored_alike(model, tmp_path, capsys, monkeypatch):
    write_corpus(tmp_path / "clips", clips=3, seconds=1, sample_rate=22050)
    options = *GENERATORS["vocos centered"], "audio.sample_rate=12000"
    other = train(tmp_path / "clips", tmp_path / "run", *options, steps=1)
    rows, _ = scored(capsys, model, other, "--data", tmp_path / "clips")
    assert list(rows) == [str(model), str(other), "Griffin-Lim"]
    assert rows[str(other)]["parameters"] == sum(weight.numel() for weight in tenuto.load(other).network.parameters())
    assert all(rows[str(name)][cost] > 0 for name in (model, other) for cost in ("speed", "peak_mib"))
    errors = [row["metrics"]["mel_l1"] for row in rows.values()]
    assert all(error["interval"][0] < error["mean"] < error["interval"][1] for error in errors)
    assert errors[2]["mean"] < 0.3 < errors[0]["mean"]

    monkeypatch.setattr(Vocoder, "stream", lambda _, pieces: pieces)  # a perfect vocoder
    rows, _ = scored(capsys, model, other, "--data", tmp_path / "clips")
    assert rows[str(model)]["metrics"]["mel_l1"]["mean"] == 0
    assert rows[str(other)]["metrics"]["mel_l1"]["mean"] < 0.02


def test_a_clip_on_which_a_metric_fails_is_counted_and_named(model, tmp_path, capsys):
    soundfile.write(tmp_path / "good.wav", babble(0, 1, 8000), 8000)
    soundfile.write(tmp_path / "click.wav", np.eye(1, 4000, 2000)[0], 8000)
    soundfile.write(tmp_path / "nan.wav", np.full(900, np.nan), 8000, "FLOAT")
    rows, warnings = scored(capsys, model, "--data", tmp_path)
    griffin_lim = rows["Griffin-Lim"]["metrics"]
    assert f"left out {tmp_path / 'nan.wav'}" in warnings
    assert griffin_lim["pitch_error"]["failed"][str(tmp_path / "click.wav")] == "no frame is voiced in both"
    assert list(griffin_lim["pitch_error"]["clips"]) == [str(tmp_path / "good.wav")]
    assert f"has no pitch_error for {tmp_path / 'click.wav'}" in warnings
    assert main(["eval", str(model), "--data", str(tmp_path), "--device=cpu"]) == 0
    assert "1 failed" in capsys.readouterr().out


def test_a_long_clip_takes_no_more_memory(model, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluate, "BLOCK_SECONDS", 2)
    monkeypatch.setattr(evaluate.librosa.feature.inverse, "nnls", lambda bank, mel: bank.T @ mel)
    monkeypatch.setattr(metrics.librosa, "pyin", lambda waves, **_: [np.ones((2, 1))])  # slow, and as local as the rest
    peaks = []
    for seconds in (1, 40, 120):  # the first does the imports, and the second fills every buffer
        soundfile.write(tmp_path / "clip.wav", babble(0, seconds, 8000), 8000)
        tracemalloc.start()
        evaluate.evaluate([str(model)], [str(tmp_path)], None, "none", "cpu", keep_audio=True)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.1 * peaks[1]


def test_the_bootstrap_interval_and_the_weighted_mean():
    samples = np.random.default_rng(1).normal(5, 2, 400)
    low, high = Scores(dict(enumerate(samples)), [1] * 400).summary()["interval"]
    assert (high - low, (high + low) / 2) == pytest.approx((2 * 1.96 * samples.std() / 20, samples.mean()), rel=0.08)
    assert Scores({"a": 1, "b": 0}, [1, 9]).summary()["mean"] == pytest.approx(0.1)
    assert Scores({"a": 1}, [1]).summary()["interval"] is None


def test_whisper_transcribes_speech_and_errors_are_counted_after_normalising(whisper, tmp_path):
    rates = whisper.error_rates("Twenty cats sat, on the mat.", " 20 cats sat on a mat", "en-us")
    assert rates == {"wer": (pytest.approx(1 / 6), 6), "cer": (pytest.approx(3 / 22), 22)}
    if not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng")
    text = "This is a very good day for all of us."
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", tmp_path / "said.wav", text], check=True)
    heard = whisper.transcribe(read_pieces(tmp_path / "said.wav", 22050), 22050, "en-us")
    right, wrong = (
        whisper.error_rates(each, heard, "en")["wer"][0] for each in (text, "Seven green bottles hung there.")
    )
    assert right <= 0.6 < 1 <= wrong  # the smallest Whisper hears espeak badly


def test_a_voice_and_the_recordings_get_error_rates(whisper, voice_run, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(Transcriber, "transcribe", lambda _, pieces, *__: "Hello there." if len(list(pieces)) else "")
    data = write_voices(tmp_path, clips=3, speakers=("anna", "ben", "stranger"))
    rows, _ = scored(capsys, voice_run, "--data", data, "--whisper=openai/whisper-tiny")
    assert list(rows["recordings"]["metrics"]) == ["wer", "cer"]
    errors = rows[str(voice_run)]["metrics"]["wer"]
    assert (list(errors["clips"].values()), errors["mean"]) == ([0, 1], pytest.approx(4 / 6))
    assert "no speaker 'stranger'" in errors["failed"][str(data / "wavs/2.wav")]


def test_the_report_never_overwrites_another_page(model, tmp_path, capsys):
    (tmp_path / "index.html").write_text("mine", encoding="utf-8")
    assert main(["eval", str(model), "--data", str(tmp_path), "--report", str(tmp_path)]) == 2
    assert "would overwrite" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="needs < and > in file names")
def test_the_page_in_a_browser(model, voice_run, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api", reason="needs the dev extra")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium")
    transcript = f"Hello there <script>document.title='hacked'</script> {HOSTILE}"
    soundfile.write(tmp_path / f"{HOSTILE}.wav", babble(0, 1.5, 8000), 8000)
    (tmp_path / f"{HOSTILE}.txt").write_text(transcript, encoding="utf-8")
    named = shutil.copy(model / "checkpoints/final.pt", tmp_path / f"{HOSTILE}.pt")
    options = ["--data", f"{tmp_path},speaker=anna", "--report", str(tmp_path / "report"), "--whisper=none"]
    assert main(["eval", str(named), str(voice_run), *options, "--device=cpu"]) == 0

    requests = []
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "report/index.html").as_uri())
        assert page.title() == "tenuto eval"
        assert (page.inner_text("h2"), page.inner_text("section p")) == (f"{HOSTILE}.wav", transcript)
        captions = ["recordings", str(named), str(voice_run), f"{voice_run}, from the text", "Griffin-Lim"]
        assert page.locator("figcaption").all_inner_texts() == captions
        assert page.locator("th").all_inner_texts()[1] == str(named)
        assert page.evaluate("[...document.images].map(image => image.naturalHeight)") == [80] * 5
        assert len({figure.bounding_box()["y"] for figure in page.locator("figure").all()}) == 1
        page.click("h1")  # a page may play sound only after a gesture
        for player in page.locator("audio").all()[:3]:
            played = "audio => audio.play().then(() => audio.duration)"
            assert player.evaluate(played) == pytest.approx(1.5, abs=0.01)
    assert len([url for url in requests if not url.startswith("data:")]) == 1
