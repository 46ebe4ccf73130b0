import json
import shutil

import numpy as np
import pytest
import torch

import tenuto
from helpers import GENERATORS, TINY_QUICK, stored, train, train_voice, write_voices
from tenuto.checkpoints.best import lead_of_best
from tenuto.checkpoints.progress import Progress
from tenuto.cli import main
from tenuto.data.synthetic import babble
from tenuto.export import onnx_graphs as graphs
from tenuto.export import piper as piper_export

onnx = pytest.importorskip("onnx", reason="needs the onnx extra")
runtime = pytest.importorskip("onnxruntime", reason="needs the onnx extra")
pytest.importorskip("onnxscript", reason="needs the onnx extra")


def export(model, path):
    return main(["export", str(model), "-o", str(path)])


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize("name", GENERATORS)
def test_every_generator_runs_at_any_length_and_loads_again(name, corpus, tmp_path):
    window = ["audio.n_fft=256", "audio.window=256"] * ("source filter" in name)  # to show the speaker's pitch
    run = train(corpus, tmp_path / "run", *GENERATORS[name], *window, steps=1)
    assert export(run, tmp_path / "a.onnx") == export(run, tmp_path / "a.safetensors") == 0
    vocoder, session = tenuto.load(run, "cpu"), runtime.InferenceSession(tmp_path / "a.onnx")
    assert onnx.load(tmp_path / "a.onnx").ir_version == 8  # onnxruntime 1.14.1 reads no later one
    norms = [node for node in onnx.load(tmp_path / "a.onnx").graph.node if node.op_type == "LayerNormalization"]
    assert all(len(node.input) == 3 for node in norms)  # and it crashes on one without a bias
    for frames in (1 + ("centered" in name), 700):  # one centred frame has no samples
        mels = np.stack([vocoder.mel(babble(seed, 3, 8000))[:, 9 : 9 + frames] for seed in range(2)])
        assert_close(session.run(None, {"mel": mels})[0][1], vocoder.vocode(mels[1]))
    assert np.array_equal(tenuto.load(tmp_path / "a.safetensors", "cpu").vocode(mels[0]), vocoder.vocode(mels[0]))
    assert_close(tenuto.load(tmp_path / "a.onnx", "cpu").vocode(mels[0]), vocoder.vocode(mels[0]))


def test_rndvoc_exports_by_tracing_as_on_older_pytorch(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("tenuto.export.onnx_graphs.USE_TRACING", True)
    run = train(corpus, tmp_path / "run", *GENERATORS["rndvoc centered"], steps=1)
    assert export(run, tmp_path / "a.onnx") == 0
    vocoder, mels = tenuto.load(run, "cpu"), np.random.default_rng(0).normal(-3, 1, (2, 16, 9)).astype(np.float32)
    assert_close(runtime.InferenceSession(tmp_path / "a.onnx").run(None, {"mel": mels})[0][1], vocoder.vocode(mels[1]))
    assert_close(tenuto.load(tmp_path / "a.onnx", "cpu").vocode(mels[0]), vocoder.vocode(mels[0]))


def in_piper(path, text, speaker=None):
    piper = pytest.importorskip("piper", reason="needs the phonemes extra")
    voice = piper.PiperVoice.load(path)
    no_noise = piper.SynthesisConfig(voice.config.speaker_id_map.get(speaker), 1, 0, 0, normalize_audio=False)
    return np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(text, no_noise)])


def in_sherpa(path, text, speaker=0, phonemes=()):
    sherpa = pytest.importorskip("sherpa_onnx", "2", reason="needs sherpa-onnx")
    files = {"model": str(path), "tokens": str(path.with_suffix(".tokens.txt"))}
    model = sherpa.OfflineTtsModelConfig(vits=sherpa.OfflineTtsVitsModelConfig(**files, noise_scale=0, noise_scale_w=0))
    options = sherpa.GenerationConfig()
    options.sid = speaker
    options.phoneme_codepoints = [list(map(ord, sentence)) for sentence in phonemes]
    return np.array(sherpa.OfflineTts(sherpa.OfflineTtsConfig(model)).generate(text, options).samples)


def test_a_multilingual_voice_speaks_in_piper_and_sherpa_onnx(voice_run, tmp_path):
    assert export(voice_run, tmp_path / "v.onnx") == 0
    assert {path.name for path in tmp_path.iterdir()} == {
        f"v.{code}.{end}" for code in ("en-us", "fa") for end in ("onnx", "onnx.json", "tokens.txt")
    }
    voice = tenuto.load(voice_run, "cpu")
    for language in voice.languages:
        options = {"speaker": "ben", "language": language, "noise": 0, "duration_noise": 0}
        expected = voice.say("The Dog.", **options)
        assert_close(in_piper(tmp_path / f"v.{language}.onnx", "The Dog.", "ben"), expected)
    assert_close(tenuto.load(tmp_path / "v.fa.onnx", "cpu").say("The Dog.", **options), expected)
    by_default = tenuto.load(tmp_path / "v.fa.onnx", "cpu").say("The Dog.", noise=0, duration_noise=0)
    assert_close(by_default, voice.say("The Dog.", **options | {"speaker": "cyrus"}))
    expected = voice.say("The Dog", speaker="ben", noise=0, duration_noise=0)
    assert_close(in_sherpa(tmp_path / "v.en-us.onnx", "The Dog", speaker=1), expected)


def test_a_voice_with_a_mel_latent_speaks_in_both_runtimes_and_loads_again(tmp_path, capsys):
    clips = write_voices(tmp_path / "clips", speakers=("anna", "ben"))
    run = tenuto.train(TINY_QUICK, clips, tmp_path / "run", device="cpu")
    assert export(run, tmp_path / "v.onnx") == 0
    expected = tenuto.load(run, "cpu").say("The Dog", speaker="ben", noise=0)
    assert_close(in_piper(tmp_path / "v.onnx", "The Dog", "ben"), expected)
    assert_close(in_sherpa(tmp_path / "v.onnx", "The Dog", speaker=1), expected)
    assert_close(tenuto.load(tmp_path / "v.onnx", "cpu").say("The Dog", speaker="ben", noise=0), expected)
    assert main(["export", str(run), "--format=transformers", "-o", str(tmp_path / "folder")]) == 2
    assert "only a learnt latent" in capsys.readouterr().err


def test_an_espeak_voice_speaks_in_both_runtimes_and_the_graph_draws_noise(tmp_path):
    pytest.importorskip("piper", reason="needs the phonemes extra")
    options = ("text.symbols=espeak", "model.durations=deterministic", "delivery.noise=0.3")
    run = train_voice(write_voices(tmp_path / "clips", speakers=("anna",)), tmp_path / "run", *options, steps=1)
    assert export(run, tmp_path / "v.onnx") == 0
    text = "Hello there. Good morning."
    assert_close(in_piper(tmp_path / "v.onnx", text), tenuto.load(run, "cpu").say(text, noise=0, pause=0))
    assert json.loads((tmp_path / "v.onnx.json").read_bytes())["inference"]["noise_scale"] == pytest.approx(0.3)
    session = runtime.InferenceSession(tmp_path / "v.onnx")
    inputs = {"input": np.array([[1]]), "input_lengths": np.array([1]), "scales": np.ones(3, np.float32)}
    assert not np.array_equal(session.run(None, inputs)[0], session.run(None, inputs)[0])
    voice = tenuto.load(run, "cpu")
    assert_close(in_sherpa(tmp_path / "v.onnx", text, phonemes=voice.symbols(text)), voice.say(text, noise=0, pause=0))


@pytest.fixture
def front_end(tmp_path, monkeypatch):
    """Train on one text and export all but the graph. Gives the JSON, and a test of whether Piper's ids are ours."""
    piper = pytest.importorskip("piper", reason="needs the phonemes extra")
    monkeypatch.setattr(piper_export, "verified_onnx", lambda *_: b"")

    def build(transcript, language, *options):
        clips = write_voices(tmp_path / "clips", 4, seconds=(1, 1.2))
        (clips / "metadata.csv").write_text("".join(f"{name}|{transcript}\n" for name in range(4)), encoding="utf-8")
        run = train_voice(f"{clips},language={language}", tmp_path / "run", *options, steps=1)
        assert export(run, tmp_path / "v.onnx") == 0
        settings, ours = json.loads((tmp_path / "v.onnx.json").read_bytes()), tenuto.load(run, "cpu")
        theirs = piper.PiperVoice(None, piper.PiperConfig.from_dict(settings))
        return (
            settings,
            lambda text: (
                ours._vocabulary.ids(ours.symbols(text)[0]) == theirs.phonemes_to_ids(theirs.phonemize(text)[0])
            ),
        )

    return build


def test_turkish_capitals_reach_piper_or_are_named(front_end, capsys):
    _, agrees = front_end("Irmak İzmir çok", "tr")
    assert agrees("IRMAK izmir Çok")
    assert not agrees("İzmir")
    assert "Piper will misread 'İ' (U+0130)." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("language", "text", "code"),
    [("ar", "ذهب الولد", "ar"), ("ar_JO", "ذهب الولد", "ar_JO"), ("en_GB", "Only", "en_GB")],
)
def test_piper_phonemises_as_training_did(front_end, language, text, code):
    settings, agrees = front_end(text, language, "text.symbols=espeak")
    assert agrees(text)
    assert (settings["language"]["code"], settings["dataset"], settings["audio"]["quality"]) == (code, "v", "low")


def test_a_graph_that_is_right_only_at_its_traced_length_is_not_written(model, tmp_path, monkeypatch, capsys):
    def forward(self, mel):
        return self.network(mel) * (torch.ones_like(mel[0, 0]).sum() / graphs.EXPORT_LENGTH)

    monkeypatch.setattr(graphs.VocoderGraph, "forward", forward)
    assert export(model, tmp_path / "a.onnx") == 1
    assert "nothing was written" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_an_export_never_replaces_its_source(model, tmp_path):
    assert export(model, tmp_path / "a.safetensors") == 0
    assert export(tmp_path / "a.safetensors", tmp_path / "a.safetensors") == export(model, tmp_path / "a.pt") == 2


def test_an_export_says_what_it_replaces_and_what_it_leaves(model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tenuto.export.write.verified_onnx", lambda *_: b"graph")
    for name in ("a.onnx", "a.onnx.json"):
        (tmp_path / name).write_bytes(b"an earlier voice")
    assert export(model, tmp_path / "a.onnx") == 0
    printed = capsys.readouterr()
    assert f"Replaced {tmp_path / 'a.onnx'}." in printed.out
    assert "a.onnx.json is not part of this export" in printed.err


def test_a_clearly_better_best_checkpoint_is_taken(model, tmp_path, capsys):
    run = shutil.copytree(model, tmp_path / "run")
    progress = stored(run / "checkpoints/final.pt")["progress"]
    for factor, count in ((1.02, 0), (1.5, 2)):
        line = {"step": progress["step"], "val/mel": factor * progress["best"]}
        (run / "metrics.jsonl").write_text(json.dumps(line), encoding="utf-8")
        assert export(run, tmp_path / "a.safetensors") == 0
        tenuto.load(run, "cpu")
        tenuto.load(run / "checkpoints/final.pt", "cpu")
        assert capsys.readouterr().err.count("gives best.pt") == count


@pytest.mark.parametrize(("best", "last", "leads"), [(8.5, 8.0, True), (8.5, 8.45, False), (2.4, 1.9, False)])
def test_a_higher_score_is_a_better_one(tmp_path, best, last, leads):
    (tmp_path / "metrics.jsonl").write_text(json.dumps({"step": 4, "val/mel": 1, "val/score": last}), encoding="utf-8")
    progress = Progress(step=5, best=1.0, best_score=best, best_by="val/score")
    assert bool(lead_of_best(tmp_path, progress, is_voice=True)) == leads
