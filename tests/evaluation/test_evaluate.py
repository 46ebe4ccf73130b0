"""`tenuto eval`: its table, its JSON and its page."""

import csv
import json
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

import tenuto
from helpers import CPU, GENERATORS, stored, train, write_voices
from tenuto.cli import main
from tenuto.data.audio import read_pieces
from tenuto.data.synthetic import babble, write_corpus
from tenuto.evaluation import evaluate, metrics
from tenuto.evaluation.asr import Transcriber
from tenuto.evaluation.metrics import Score
from tenuto.evaluation.results import interval, mean
from tenuto.inference.vocoder import Vocoder

HOSTILE = "<img src=x onerror=\"document.title='hacked'\"> & [bold]"


def scored(capsys, *arguments):
    capsys.readouterr()
    assert main(["eval", *map(str, arguments), "--json", "--device=cpu"]) == 0
    printed = capsys.readouterr()
    answer = json.loads(printed.out)
    return {row["name"]: row for row in (answer["recordings"], *answer["models"])}, printed.err


@pytest.fixture(autouse=True)
def quick_scorers(monkeypatch):
    """Stand-ins for the two slow networks, which test_metrics.py covers. The level takes the place of MOS."""
    encoder = SimpleNamespace(embed_utterance=lambda _: np.ones(1))
    monkeypatch.setattr(metrics, "speaker_encoder", lambda: (encoder, lambda wave: wave))
    monkeypatch.setattr(metrics, "mos_predictor", lambda: lambda wave, _: float(wave.std()))


@pytest.fixture
def quick_pitch(monkeypatch):
    monkeypatch.setattr(metrics.librosa, "pyin", lambda wave, **_: [np.ones(1)])


@pytest.fixture
def clip(tmp_path):
    """A recording that no model was trained on."""
    soundfile.write(tmp_path / "unseen.wav", babble(99, 0.5, 8000), 8000)
    return tmp_path / "unseen.wav"


@pytest.fixture(scope="module")
def whisper():
    for module in ("transformers", "jiwer"):
        pytest.importorskip(module, reason="needs the whisper extra")
    try:
        return Transcriber("openai/whisper-tiny", CPU)
    except tenuto.TenutoError:
        pytest.skip("needs the Hugging Face Hub")


def test_a_vocoders_list_is_read_in_the_encoding_that_is_named(tmp_path):
    soundfile.write(tmp_path / "голос.wav", babble(0, 0.1, 8000), 8000)
    (tmp_path / "list.txt").write_text("голос.wav\n", encoding="cp1251")
    listing = evaluate.recordings(f"{tmp_path / 'list.txt'},encoding=cp1251")
    assert evaluate.scan([listing])[0].path.name == "голос.wav"


def test_models_of_any_sample_rate_and_mel_convention_are_scored_alike(model, corpus, tmp_path, capsys, monkeypatch):
    write_corpus(tmp_path / "clips", clips=3, seconds=1, sample_rate=22050)
    options = *GENERATORS["vocos centered"], "audio.sample_rate=12000"
    other = train(corpus, tmp_path / "run", *options, steps=1)
    rows, _ = scored(capsys, model, other, "--data", tmp_path / "clips")
    assert list(rows) == ["recordings", str(model), str(other), "Griffin-Lim"]
    assert list(rows.pop("recordings")["metrics"]) == ["median_pitch", "mos"]
    assert [row["steps"] for row in rows.values()] == [6, 1, None]
    assert rows[str(other)]["parameters"] == sum(weight.numel() for weight in tenuto.load(other).network.parameters())
    assert all(rows[str(name)][cost] > 0 for name in (model, other) for cost in ("speed", "peak_mib"))
    errors = [row["metrics"]["mel_l1"] for row in rows.values()]
    assert all(error["interval"][0] < error["mean"] < error["interval"][1] for error in errors)
    assert errors[2]["mean"] < 0.3 < errors[0]["mean"]

    monkeypatch.setattr(Vocoder, "stream", lambda _, pieces: pieces)  # a perfect vocoder
    rows, _ = scored(capsys, model, other, "--data", tmp_path / "clips")
    assert rows[str(model)]["metrics"]["mel_l1"]["mean"] == 0
    assert rows[str(other)]["metrics"]["mel_l1"]["mean"] < 0.02


def test_clips_that_a_model_or_its_base_trained_on_are_left_out(corpus, clip, tmp_path, capsys, quick_pitch):
    base = train(corpus, tmp_path / "private/base", steps=1)
    write_corpus(tmp_path / "other", clips=2, seconds=0.6, sample_rate=8000)
    tuned = train(tmp_path / "other", tmp_path / "tuned", base=base, steps=1)
    rows, warnings = scored(capsys, tuned, "--data", corpus, "--data", clip)
    scored_clips = [Path(name).name for name in rows["Griffin-Lim"]["metrics"]["mel_l1"]["clips"]]
    assert scored_clips == [*stored(base)["progress"]["held_out"], clip.name]
    assert f"left out 10 clips that {tuned} was trained on" in warnings
    assert rows[str(tuned)]["base"] == "final.pt"
    trained_on = next(path for path in corpus.iterdir() if path.name not in scored_clips)
    assert main(["eval", str(tuned), "--data", str(trained_on)]) == 2
    assert "was trained on these clips" in capsys.readouterr().err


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


def test_a_long_clip_takes_no_more_memory(model, tmp_path, monkeypatch, quick_pitch):
    monkeypatch.setattr(evaluate, "BLOCK_SECONDS", 2)
    monkeypatch.setattr(evaluate.librosa.feature.inverse, "nnls", lambda bank, mel: bank.T @ mel)
    peaks = []
    for seconds in (1, 40, 120):  # the first does the imports, and the second fills every buffer
        soundfile.write(tmp_path / "clip.wav", babble(0, seconds, 8000), 8000)
        tracemalloc.start()
        evaluate.evaluate([str(model)], [str(tmp_path)], None, "none", "cpu", keep_audio=True)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.1 * peaks[1]


def test_the_network_is_scored_alone_and_refinement_gets_its_own_column(corpus, clip, tmp_path, capsys, quick_pitch):
    run = train(corpus, tmp_path / "run", *GENERATORS["vocos refined"], steps=1)
    data = "--data", clip
    alone, messages = scored(capsys, run, *data)
    assert "scored without the refinements" in messages
    both, _ = scored(capsys, run, *data, "--refine")
    refined = both[f"{run} + 2 refinements"]
    assert both[str(run)]["metrics"] == alone[str(run)]["metrics"]
    assert (both[str(run)]["refinements"], refined["refinements"]) == (0, 2)
    assert refined["metrics"]["mel_l1"]["mean"] < both[str(run)]["metrics"]["mel_l1"]["mean"] - 0.3


def test_the_baseline_does_not_change_with_the_rate_of_scoring(model, clip, capsys, quick_pitch):
    rows, messages = scored(capsys, model, "--data", clip, "--rate=6000", "--refine")
    assert rows["Griffin-Lim"]["sample_rate"] == 8000
    assert "--refine changed nothing" in messages


def test_a_voice_is_also_scored_from_text(voice_run, tmp_path, capsys, quick_pitch):
    rows, _ = scored(capsys, voice_run, "--data", write_voices(tmp_path, clips=2, seconds=(0.4, 1)), "--whisper=none")
    scores = rows[str(voice_run)]["metrics"]
    assert len(scores["tts_mos"]["clips"]) == len(scores["tts_median_pitch"]["clips"]) == 2
    assert scores["tts_mos"]["mean"] != scores["mos"]["mean"]


def test_the_audio_that_a_model_wrote_and_its_mels_get_its_scores(model, tmp_path, capsys, quick_pitch):
    write_corpus(clips := tmp_path / "clips", clips=3, seconds=1, sample_rate=8000)
    assert main(["vocode", str(model), str(clips), "-o", str(tmp_path / "written")]) == 0
    assert main(["mel", str(model), str(clips), "-o", str(tmp_path / "mels")]) == 0
    (tmp_path / "written/babble_001.wav").unlink()
    np.save(tmp_path / "mels/babble_001.npy", np.load(tmp_path / "mels/babble_001.npy")[:, :100])
    rows, _ = scored(capsys, model, tmp_path / "written", "--data", clips)
    from_mels, _ = scored(capsys, model, "--data", clips, "--mels", tmp_path / "mels")
    assert [row["label"] for row in rows.values()] == ["recordings", "run", "written", "Griffin-Lim"]
    own, missing = rows[str(model)]["metrics"], str(clips / "babble_001.wav")
    for row, reason in ((rows[str(tmp_path / "written")], "no file of that name"), (from_mels[str(model)], "forced")):
        assert reason in row["metrics"]["mel_l1"]["failed"][missing]
        for metric in ("mel_l1", "mos", "stft_error"):
            expected = {clip: score for clip, score in own[metric]["clips"].items() if clip != missing}
            assert row["metrics"][metric]["clips"] == pytest.approx(expected, rel=0.01)


def test_audio_of_other_lengths_is_text_to_speech_and_csv_keeps_text_as_text(tmp_path, capsys, quick_pitch):
    write_corpus(tmp_path / "clips", clips=1, seconds=1, sample_rate=8000)
    write_corpus(tmp_path / "theirs", clips=1, seconds=1.5, sample_rate=16000)
    (tmp_path / "clips/babble_000.txt").write_text('=1+1, "she" said', encoding="utf-8")
    options = tmp_path / "theirs", "--data", tmp_path / "clips", "--whisper=none", "--labels=@X", "--csv"
    rows, _ = scored(capsys, *options, tmp_path / "scores.csv")
    with (tmp_path / "scores.csv").open(encoding="utf-8-sig", newline="") as file:
        line = list(csv.DictReader(file))[1]
    assert (line["model"], line["text"], line["mel_l1"]) == ("'@X", '\'=1+1, "she" said', "")
    assert float(line["tts_mos"]) == rows[str(tmp_path / "theirs")]["metrics"]["tts_mos"]["mean"]
    assert main(["eval", *map(str, options), str(tmp_path / "clips/babble_000.txt")]) == 2
    assert "would overwrite" in capsys.readouterr().err


def test_a_file_that_stops_early_is_not_scored_and_clips_of_one_name_stay_apart(tmp_path, capsys, quick_pitch):
    for name in ("real/anna", "real/ben", "system/anna", "system/ben"):
        write_corpus(tmp_path / name, clips=1, seconds=0.5 if name == "system/ben" else 1, sample_rate=8000)
    data = "--data", tmp_path / "real/anna", "--data", tmp_path / "real/ben"
    rows, _ = scored(capsys, tmp_path / "system", *data, "--csv", tmp_path / "scores.csv")
    [reason] = rows[str(tmp_path / "system")]["metrics"]["mel_l1"]["failed"].values()
    assert "lasts 0.50 s, and its recording 1.00" in reason
    with (tmp_path / "scores.csv").open(encoding="utf-8-sig", newline="") as file:
        assert len({line["clip"] for line in csv.DictReader(file)}) == 2


def test_the_verdict_is_between_the_runs_and_says_how_they_differ(model, tmp_path, capsys, quick_pitch):
    other = train(model.parent / "clips", tmp_path / "other", "train.ema=0.9", "train.seed=2", "loss.mel=1")
    write_corpus(tmp_path / "clips", clips=13, seconds=0.3, sample_rate=8000)
    arguments = model, other, "--labels=A,B", "--data", tmp_path / "clips", "--report", tmp_path / "report"
    assert main(["eval", *map(str, arguments), "--device=cpu"]) == 0
    printed = capsys.readouterr().out
    assert "B minus A" in printed
    assert "The runs differ in loss.mel, train.seed." in printed
    assert "Griffin-Lim is best" not in printed
    assert "<td>loss.mel</td><td>45.0</td><td>1.0</td>" in (tmp_path / "report/index.html").read_text(encoding="utf-8")


def test_the_bootstrap_interval_and_the_weighted_mean():
    samples = np.random.default_rng(1).normal(5, 2, 400)
    low, high = interval([*map(Score, samples)])
    assert (high - low, (high + low) / 2) == pytest.approx((2 * 1.96 * samples.std() / 20, samples.mean()), rel=0.08)
    assert mean([Score(1, 1), Score(0, 9)]) == pytest.approx(0.1)
    assert interval([Score(1)]) is None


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


def test_a_whisper_folder_needs_neither_its_normaliser_nor_is_multilingual(whisper, tmp_path):
    whisper.processor.save_pretrained(tmp_path)
    whisper.model.save_pretrained(tmp_path)
    (tmp_path / "normalizer.json").unlink(missing_ok=True)
    settings = json.loads((tmp_path / "generation_config.json").read_bytes())
    del settings["is_multilingual"]
    (tmp_path / "generation_config.json").write_text(json.dumps(settings), encoding="utf-8")
    saved = Transcriber(str(tmp_path), CPU)
    assert saved.prompt("de_AT") == {"language": "de", "task": "transcribe"}
    assert saved.error_rates("Twenty cats.", "20 cats", "en")["wer"].value == 0


def test_a_voice_and_the_recordings_get_error_rates(whisper, voice_run, tmp_path, capsys, monkeypatch, quick_pitch):
    monkeypatch.setattr(Transcriber, "transcribe", lambda _, pieces, *__: "Hello there." if len(list(pieces)) else "")
    data = write_voices(tmp_path, clips=3, speakers=("anna", "ben", "stranger"), seconds=(0.4, 1))
    rows, _ = scored(capsys, voice_run, "--data", data, "--whisper=openai/whisper-tiny")
    assert list(rows["recordings"]["metrics"]) == ["median_pitch", "mos", "wer", "cer"]
    errors = rows[str(voice_run)]["metrics"]["wer"]
    assert (list(errors["clips"].values()), errors["mean"]) == ([0, 1], pytest.approx(4 / 6))
    assert "no speaker 'stranger'" in errors["failed"][str(data / "wavs/2.wav")]


def test_the_report_never_overwrites_another_page(model, tmp_path, capsys):
    (tmp_path / "index.html").write_text("mine", encoding="utf-8")
    assert main(["eval", str(model), "--data", str(tmp_path), "--report", str(tmp_path)]) == 2
    assert "would overwrite" in capsys.readouterr().err


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_the_scores_are_printed_when_the_report_cannot_be_written(model, clip, capsys, quick_pitch, options):
    assert main(["eval", str(model), "--data", str(clip), "--report", str(clip / "report"), *options]) == 2
    printed = capsys.readouterr()
    assert ("mel_l1" if options else "mel L1") in printed.out
    assert f"error: {clip / 'report'}" in printed.err


@pytest.mark.skipif(sys.platform == "win32", reason="needs < and > in file names")
def test_the_page_in_a_browser(model, voice_run, tmp_path, quick_pitch):
    playwright = pytest.importorskip("playwright.sync_api", reason="needs the dev extra")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium")
    transcript = f"Hello there <script>document.title='hacked'</script> {HOSTILE}"
    soundfile.write(tmp_path / f"{HOSTILE}.wav", babble(0, 1.5, 8000), 8000)
    (tmp_path / f"{HOSTILE}.txt").write_text(transcript, encoding="utf-8")
    named = shutil.copy(model / "checkpoints/final.pt", tmp_path / f"{HOSTILE}.pt")
    options = ["--data", f"{tmp_path},speaker=anna", "--report", str(tmp_path / "report"), "--whisper=none"]
    assert main(["eval", str(named), str(voice_run), f"--labels={named},{voice_run}", *options, "--device=cpu"]) == 0

    requests = []
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "report/index.html").as_uri())
        assert page.title() == "tenuto eval"
        assert (page.inner_text("section h2"), page.inner_text("section p")) == (f"{HOSTILE}.wav", transcript)
        captions = ["recordings", str(named), str(voice_run), f"{voice_run}, from the text", "Griffin-Lim"]
        assert page.locator("figcaption").all_inner_texts() == captions
        assert page.locator("th").all_inner_texts()[1:3] == ["recordings", str(named)]
        assert page.evaluate("[...document.images].map(image => image.naturalHeight)") == [300] + [280] * 5
        assert f"■ {voice_run}" in page.inner_text("#curves + p")
        assert len({figure.bounding_box()["y"] for figure in page.locator("figure").all()[:2]}) == 1
        page.click("h1")  # a page may play sound only after a gesture
        for player in page.locator("audio").all()[:3]:
            played = "audio => audio.play().then(() => audio.duration)"
            assert player.evaluate(played) == pytest.approx(1.5, abs=0.01)
    assert len([url for url in requests if not url.startswith("data:")]) == 1


def test_each_speaker_has_means_of_their_own(model, tmp_path, capsys, quick_pitch):
    for speaker, level in (("anna", 0.1), ("ben", 0.02)):
        (tmp_path / speaker).mkdir()
        for seed in (90, 91):
            wave = babble(seed, 0.5, 8000)
            soundfile.write(tmp_path / speaker / f"{seed}.wav", level * wave / wave.std(), 8000)
    command = ["eval", str(model), f"--data={tmp_path / 'anna'}", f"--data={tmp_path / 'ben'},speaker=Benjamin"]
    assert main([*command, "--device=cpu", "--json"]) == 0
    means = json.loads(capsys.readouterr().out)["speakers"]
    levels = {speaker: models["recordings"]["mos"] for speaker, models in means.items()}
    assert levels == pytest.approx({"anna": 0.1, "Benjamin": 0.02}, rel=0.02)
    assert main([*command, "--device=cpu", "--by-speaker", f"--report={tmp_path / 'report'}"]) == 0
    assert "<td>Benjamin</td><td>recordings</td><td>0.02</td>" in (tmp_path / "report/index.html").read_text("utf-8")
