"""--from, and training on an acoustic model's mels."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch

import tenuto
from helpers import GENERATORS, assert_identical, stored, tiny, train, train_voice, write_voices
from tenuto.checkpoints.progress import read_metrics
from tenuto.checkpoints.reader import read_model
from tenuto.data.synthetic import babble
from tenuto.dsp import LogMel
from tenuto.export.write import export
from tenuto.training.dataset import load_data

NO_WARM_UP = ("train.discriminator_warmup_steps=0", "train.save_every=1", "train.keep_checkpoints=9")


def at_step(run, step):
    return run / "checkpoints" / f"step_{step:08d}.pt"


def changed_modules(first, second, part="generator"):
    before, after = (stored(path)["state"][part] for path in (first, second))
    return {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])}


def said(model, **options):
    return tenuto.load(model, "cpu").say("Hello there.", **options)


def test_a_run_starts_at_step_0_as_its_base_and_never_writes_it(model, corpus, tmp_path, capsys):
    before = {path: path.read_bytes() for path in model.rglob("*") if path.is_file()}
    options = ["data.segment=512", "audio.fmin=0", "discriminators.msd=null", "train.ema=0.5", *NO_WARM_UP]
    final = tenuto.train("hifigan_v1", corpus, tmp_path / "run", base=model, steps=1, batch_size=2, overrides=options)
    start, base = stored(at_step(tmp_path / "run", 0))["state"], stored(model / "checkpoints/final.pt")["state"]
    assert_identical([start["generator"], start["average"]], [base["average"]] * 2)
    assert_identical(start["discriminators"], {k: v for k, v in base["discriminators"].items() if k[:3] == "mpd"})
    config = stored(final)["config"]
    assert (config["audio"]["sample_rate"], config["optimizer"]["learning_rate"]) == (8000, 2e-4)
    assert "dropped         msd, any optimiser state" in capsys.readouterr().out
    with pytest.raises(tenuto.TenutoError, match="already holds a run"):
        train(corpus, model, base=model)
    assert before == {path: path.read_bytes() for path in model.rglob("*") if path.is_file()}


def test_new_discriminators_warm_up_first_and_a_resume_needs_no_base(model, corpus, tmp_path, capsys):
    export(str(model), base := tmp_path / "alone.safetensors")
    options = ("train.discriminator_warmup_steps=3", *NO_WARM_UP[1:])
    whole = train(corpus, run := tmp_path / "whole", *options, base=base)
    assert not changed_modules(at_step(run, 0), at_step(run, 3))
    assert changed_modules(at_step(run, 0), at_step(run, 3), "discriminators") == {"mpd0", "mpd1", "msd0", "msd1"}
    assert changed_modules(at_step(run, 3), at_step(run, 4)) == {"input", "stages", "output"}
    assert "learns nothing" not in capsys.readouterr().err
    train(corpus, tmp_path / "parts", *options, base=base, steps=1)
    assert "the pretrained generator weights will not change" in capsys.readouterr().err
    base.unlink()
    train(corpus, tmp_path / "parts", *options, base=base, steps=2)
    assert_identical(stored(train(corpus, tmp_path / "parts", *options))["state"], stored(whole)["state"])


def test_the_recipe_chooses_the_discriminators_and_a_changed_setting_is_reported(corpus, tmp_path, capsys):
    base = train(corpus, tmp_path / "base", "discriminators.mrd={width: 0.1, resolutions: [[128, 30, 100]]}", steps=1)
    options = ["data.segment=512", "audio.fmax=3000", "discriminators.cqt=null"]
    tenuto.train("bigvgan_v2", corpus, tmp_path / "run", base=base, steps=1, batch_size=1, overrides=options)
    printed = capsys.readouterr()
    assert "dropped         msd, mrd," in printed.out
    assert [line.split()[2] for line in printed.err.splitlines() if "replaces" in line] == ["audio.fmax"]


def test_frozen_modules_do_not_change(voice_run, voices, tmp_path):
    final = train_voice(
        voices, tmp_path / "run", "train.freeze=[text_encoder,decoder]", *NO_WARM_UP, base=voice_run, steps=2
    )
    changed = changed_modules(at_step(tmp_path / "run", 0), final)
    assert changed == {"posterior", "flow", "durations", "decoder_speaker", "speakers", "languages"}


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("audio.sample_rate=16000", r"another audio.sample_rate \(8000 -> 16000\)"),
        ("model.channels=32", "leave out any option that changes a size"),
        ("train.freeze=[stage]", "Did you mean stages"),
        ("train.freeze=[input,stages,output]", "leaves nothing"),
    ],
)
def test_what_cannot_be_fine_tuned_is_refused(model, corpus, tmp_path, option, message):
    with pytest.raises(tenuto.TenutoError, match=message):
        train(corpus, tmp_path / "run", option, base=model)
    with pytest.raises(tenuto.TenutoError, match="is a vocoder, and the recipe is not"):
        train_voice(corpus, tmp_path / "run", base=model)
    assert not (tmp_path / "run").exists()


def test_speakers_languages_and_symbols_are_matched_by_name(voice_run, tmp_path, capsys):
    data = write_voices(tmp_path / "data", speakers=("ben", "aaron"))
    listed = data / "metadata.csv"
    listed.write_text(listed.read_text(encoding="utf-8").replace("!", " þ#"), encoding="utf-8")
    train_voice(data, tmp_path / "run", *NO_WARM_UP, base=voice_run, steps=1)
    start = at_step(tmp_path / "run", 0)
    assert np.array_equal(said(start, speaker="ben"), said(voice_run, speaker="ben"))
    assert np.array_equal(said(start, speaker="aaron"), said(voice_run, speaker="anna"))
    symbols, old = (stored(path)["vocabulary"]["symbols"] for path in (start, voice_run / "checkpoints/final.pt"))
    assert old.items() < symbols.items()
    assert len(set(symbols.values())) == len(symbols) == len(old) + 2
    printed = capsys.readouterr().out
    assert "1 speaker kept: ben; 1 speaker new and starting as anna: aaron; 2 speakers dropped: anna, cyrus" in printed
    assert "2 new: '#' (U+0023), 'þ' (U+00FE)" in printed


@pytest.mark.parametrize("durations", ["stochastic", "deterministic"])
def test_adding_or_removing_speakers_keeps_the_output_at_step_0(durations, voices, tmp_path):
    kind, alone = f"model.durations={durations}", write_voices(tmp_path / "alone", speakers=("ben",))
    one = train_voice(alone, tmp_path / "one", kind)
    many = train_voice(voices, tmp_path / "many", kind, *NO_WARM_UP, base=one)
    for speaker in ("anna", "cyrus"):
        np.testing.assert_allclose(said(at_step(tmp_path / "many", 0), speaker=speaker), said(one), atol=1e-6)
    assert not np.array_equal(said(many, speaker="anna"), said(many, speaker="ben"))
    train_voice(alone, tmp_path / "back", kind, *NO_WARM_UP, base=many, steps=1)
    assert np.array_equal(said(at_step(tmp_path / "back", 0)), said(many, speaker="ben"))


def test_an_onnx_voice_is_distilled_with_its_imported_weights_frozen(voice_run, voices, tmp_path, capsys, monkeypatch):
    pytest.importorskip("onnx", reason="needs the onnx extra")
    monkeypatch.setattr("tenuto.export.onnx_graphs.USE_TRACING", True)  # it is quicker, and no other test runs it
    export(str(voice_run), tmp_path / "voice.onnx")
    options = ("train.rebuild_steps=20", "train.log_every=5", "train.discriminator_warmup_steps=2")
    options += "train.save_every=2", "train.keep_checkpoints=9"
    monkeypatch.setattr("tenuto.staging.own_speech.POOL_FRAMES", 600)
    final = train_voice(voices, run := tmp_path / "run", *options, base=tmp_path / "voice.fa.onnx", steps=3)
    assert "posterior distillation (20 steps), duration distillation (6 steps), warm-up" in " ".join(
        capsys.readouterr().out.split()
    )
    losses = [line["loss/posterior"] for line in read_metrics(run) if "loss/posterior" in line]
    assert losses[-1] < losses[0] - 0.01
    assert stored(at_step(run, 0))["state"]["generator"]["durations.posterior_flow.shift"].any()
    np.testing.assert_allclose(said(at_step(run, 2), speaker="ben"), said(voice_run, speaker="ben"), atol=1e-5)
    assert changed_modules(at_step(run, 0), at_step(run, 2)) == {"posterior", "durations"}
    assert "decoder" in changed_modules(at_step(run, 2), final)

    whole = stored(final)["state"]
    assert "base" not in whole
    assert "posterior.input.bias" in read_model(at_step(run, -10)).network()[1]
    for path in set(final.parent.iterdir()) - {at_step(run, -10)}:
        path.unlink()
    assert_identical(stored(train_voice(voices, run, *options, steps=3))["state"], whole)


def write_mels(corpus, folder, change=lambda mel: mel, **settings):
    analyse = LogMel(replace(tiny().audio, **settings))
    folder.mkdir()
    for path in corpus.rglob("*.wav"):
        np.save(folder / path.stem, change(analyse(torch.tensor(soundfile.read(path)[0])[None])[0].numpy()))
    return f"data.mels={folder}"


@pytest.mark.parametrize("given", ["same", "centered"])
@pytest.mark.parametrize("own", ["same", "centered"])
def test_external_mels_are_aligned_with_their_audio(corpus, tmp_path, given, own):
    soundfile.write(corpus / "short.wav", babble(0, 0.04, 8000), 8000)
    soundfile.write(corpus / "square.wav", babble(0, 1, 8000)[999 : 999 + 32 * (15 + (given == "same"))], 8000)
    config = tiny(write_mels(corpus, tmp_path / "mels", np.transpose, framing=given), f"audio.framing={own}")
    batches = load_data(config, [corpus], None, tmp_path / "run").loader.batches(0, 0, 0)
    for batch in (next(batches) for _ in range(4)):
        waves, mels = map(torch.from_numpy, batch.arrays)
        long = [path.stem not in ("short", "square") for path in batch.paths]
        torch.testing.assert_close(LogMel(config.audio)(waves)[long, :, 2:-3], mels[long, :, 2:-3], atol=1e-3, rtol=0)
    pairing = load_data(config, [corpus], None, tmp_path / "run").mels.pairing
    mel = pairing.read(corpus / "square.wav", tmp_path / "mels/square.npy", 512, 0)[1]
    assert np.array_equal(mel[:, 0], np.load(tmp_path / "mels/square.npy")[int(pairing.shift < 0)])


def test_training_and_validation_read_the_external_mels(model, corpus, tmp_path):
    def first_lines(name, *options):
        train(corpus, tmp_path / name, *options, base=model, steps=2)
        lines = (tmp_path / name / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
        return json.loads(lines[0])["val/mel"], json.loads(lines[1])["loss/mel"]

    own, exact = first_lines("own"), first_lines("exact", write_mels(corpus, tmp_path / "a"))
    shifted = first_lines("shifted", write_mels(corpus, tmp_path / "b", lambda mel: mel + 0.9))
    assert exact[0] == pytest.approx(own[0], rel=1e-5)
    assert all(first != second for first, second in zip(exact, shifted, strict=True))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda mel: mel[:, :-9], "it has 116 frames, and its recording makes 125"),
        (lambda mel: mel[:12], r"takes floats \(16, frames\)"),
        (lambda mel: mel / np.log(10), "base-10 logarithms: multiply them by 2.30259"),
        (lambda mel: (mel - mel.mean()) / mel.std(), "Undo their normalisation"),
        (lambda mel: np.random.default_rng(0).permuted(mel), "correlate only"),
    ],
)
def test_mels_that_do_not_fit_are_refused_before_step_1(corpus, tmp_path, change, message):
    with pytest.raises(tenuto.TenutoError, match=message):
        train(corpus, tmp_path / "run", write_mels(corpus, tmp_path / "mels", change))
    assert not (tmp_path / "run").exists()


def test_a_recording_without_a_mel_is_named(corpus, tmp_path):
    option = write_mels(corpus, tmp_path / "mels")
    shutil.copy(next(corpus.rglob("*.wav")), corpus / "extra.wav")
    with pytest.raises(tenuto.TenutoError, match=r"does not fit 1 recording: .*extra\.wav: .* has no file"):
        train(corpus, tmp_path / "run", option)


@pytest.mark.parametrize(("keep", "names"), [(False, {"log_stft"}), (True, {"log_stft", "mpd", "msd"})])
def test_vocoder_finetune_can_keep_the_bases_discriminators(model, corpus, tmp_path, keep, names):
    options = [f"train.keep_discriminators={keep}", "data.segment=1024", "train.mos=false"]
    for steps in (1, 2):  # the second resumes
        final = tenuto.train(
            "vocoder_finetune", corpus, tmp_path / "run", base=model, steps=steps, overrides=options, device="cpu"
        )
        assert {name.split(".")[0][:-1] for name in stored(final)["state"]["discriminators"]} == names


def test_the_amplitude_prior_follows_changed_mel_filters(corpus, tmp_path):
    base = train(corpus, tmp_path / "base", *GENERATORS["vocos with prior"], steps=1)
    (mine := tmp_path / "mine.yaml").write_text("base: vocoder_finetune\ndata: {segment: 1024}\naudio: {fmax: 3000}\n")
    tuned = tenuto.train(
        mine, corpus, tmp_path / "run", base=base, steps=1, overrides=["train.mos=false"], device="cpu"
    )
    assert not stored(tuned)["state"]["generator"]["prior.inverse"][-10:].abs().gt(1e-6).any()
