"""Fine-tuning in stages: vits_finetune at a tiny size, its advice, its scores and blending."""

import json
import shutil
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

import tenuto
from helpers import TINY_VOICE, assert_identical, build_voice, speech, stored, train, write_voices
from tenuto.checkpoints.reader import read_model
from tenuto.cli import main
from tenuto.config.recipes import load_recipe
from tenuto.dsp import STFT, AudioSpec
from tenuto.models.output_filter import OutputFilter
from tenuto.pitch import track_pitch
from tenuto.staging import advice, own_speech
from tenuto.staging.hook import add_stage_losses
from tenuto.staging.perturb import perturb_timbre
from tenuto.training import sentence_scores, validation

STAGES = ("posterior", "control", "pitch", "rate", "timbre")
SHORT = (
    *(f"stages.{name}.steps=2" for name in STAGES),
    "data.segment=512",
    "model.posterior_layers=1",
    "train.mos=false",
    "train.save_every=1",
    "train.keep_checkpoints=99",
    "train.log_every=1",
)


def finetune(base, data, out, *overrides, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(own_speech, "POOL_FRAMES", 600)
        changed = {override.split("=")[0] for override in overrides}
        overrides = [*(each for each in SHORT if each.split("=")[0] not in changed), *overrides]
        return tenuto.train("vits_finetune", data, out, base=base, overrides=overrides, device="cpu", **options)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_voices(tmp_path_factory.mktemp("speaker"), speakers=("anna", "dora"))


@pytest.fixture(scope="module")
def run(voice_run, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("staged") / "run"
    finetune(voice_run, data, folder)
    return folder


def state_at(run, step):
    return stored(run / "checkpoints" / f"step_{step:08d}.pt")["state"]


def changed(first, second):
    return {name.split(".")[0] for name in first if not torch.equal(first[name], second[name])}


def said(model, **options):
    return tenuto.load(model, "cpu", **options).say("Hello there.", speaker="anna")


def test_each_stage_trains_its_own_parts_on_its_own_losses(run):
    weights = [state_at(run, 2)["base"], *(state_at(run, step)["generator"] for step in range(2, 11, 2))]
    parts = [changed(before, after) for before, after in pairwise(weights)]
    assert parts == [{"posterior"}, set(), {"flow"}, {"durations"}, {"output_filter"}]
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text(encoding="utf-8").splitlines()]
    losses = [[key for key in line if key.startswith("loss/")] for line in lines if "skipped" in line]
    assert losses[::2] == [[f"loss/{name}"] for name in ("posterior", "kl", "kl", "rate", "mel")]
    assert [line["step"] for line in lines if "val/mel" in line] == [0, 6, 8, 10]


def test_without_the_scoring_extras_best_pt_has_the_stages_that_copy_synthesis_cannot_see(run):
    assert stored(run / "checkpoints/best.pt")["progress"]["step"] == 10


def test_the_controls_change_is_subtracted_from_the_next_stages(voice_run, data, run, tmp_path):
    finetune(voice_run, data, tmp_path / "kept", "stages.control.control=false", steps=4)
    before, control = state_at(run, 2)["generator"], state_at(tmp_path / "kept", 4)["generator"]
    # With a learning rate of nearly zero the control changes nothing, and the next stage gets the same batches.
    finetune(voice_run, data, tmp_path / "plain", "stages.control.learning_rate=1e-30", steps=6)
    plain = state_at(tmp_path / "plain", 6)["generator"]
    assert changed(before, control) == {"flow"}
    expected = {name: plain[name] - 0.85 * (control[name] - before[name]) for name in plain}
    torch.testing.assert_close(state_at(run, 6)["generator"], expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("step", [1, 2, 3, 4, 5, 7, 9])
def test_a_run_resumes_exactly_from_any_stage_without_its_base(run, data, tmp_path, step):
    shutil.copytree(run, tmp_path / "run")
    for path in (tmp_path / "run" / "checkpoints").iterdir():
        if path.name != f"step_{step:08d}.pt":
            path.unlink()
    finetune(None, data, tmp_path / "run")
    assert_identical(state_at(tmp_path / "run", 10), state_at(run, 10))


@pytest.mark.parametrize("change", ["rate.steps=3", "pitch.blend.flow=1", "timbre.learning_rate=1", "timbre.steps=1"])
def test_a_stage_that_has_ended_cannot_change(run, data, tmp_path, change):
    shutil.copytree(run, tmp_path / "run")
    with pytest.raises(tenuto.TenutoError, match=f"the stages up to there cannot change: {change.split('.')[0]} would"):
        finetune(None, data, tmp_path / "run", f"stages.{change}")


def test_the_last_stage_can_get_longer_but_cannot_lose_its_blend(run, data, tmp_path):
    shutil.copytree(run, run := tmp_path / "run")
    longer = tenuto.train(run / "config.yaml", data, run, overrides=["stages.timbre.steps=3"], device="cpu")
    assert stored(longer)["progress"]["step"] == 11
    finetune(None, data, run, "stages.timbre.steps=5", steps=12)
    with pytest.raises(tenuto.TenutoError, match="cannot change: timbre would"):
        finetune(None, data, run, "stages.timbre.steps=4")


def test_a_vocoder_follows_stages_from_scratch(corpus, tmp_path):
    """Stages that are written out give the run that train.reconstruction_steps implies."""
    first = "stages.first={steps: 2, parts: [all], losses: [mel]}"
    written = train(corpus, tmp_path / "a", first, "stages.rest={parts: [all], losses: [mel, adversarial]}")
    implied = train(corpus, tmp_path / "b", "train.reconstruction_steps=2")
    assert_identical(stored(written)["state"], stored(implied)["state"])
    with pytest.raises(tenuto.TenutoError, match=r"stages\.rest is for a voice"):
        train(corpus, tmp_path / "c", first, "stages.rest={parts: [all], losses: [kl, adversarial]}")


def test_a_blend_reaches_the_moving_average(model, corpus, tmp_path):
    stage = "stages.only={steps: 2, parts: [all], losses: [mel, adversarial], blend: {stages: {'0': 0}}}"
    state = stored(train(corpus, tmp_path / "run", stage, "train.ema=0.9", base=model, steps=2))["state"]
    moved = {name[:8] for name, weight in state["base"].items() if not torch.equal(state["average"][name], weight)}
    assert "stages.1" in moved and "stages.0" not in moved


def test_a_part_that_a_stage_cannot_reach_is_named(voice_run, data, tmp_path, capsys):
    stages = "stages.posterior=null", "stages.control=null", "stages.pitch.losses=[mel]", "model.posterior_layers=2"
    finetune(voice_run, data, tmp_path / "run", *stages, "stages.pitch.parts=[flow,decoder]", steps=1)
    assert "stages.pitch does not change flow:" in " ".join(capsys.readouterr().err.split())


def test_dotted_parts_and_gpu_keys_can_be_typed(capsys):
    options = ["stages.timbre.blend.output_filter.output=1", "gpu.train.batch_size=4"]
    config = load_recipe("vits_finetune", options, gpu=True)
    assert (config.stages["timbre"].blend, config.train.batch_size) == ({"output_filter.output": 1}, 4)
    assert load_recipe("vits_finetune", options).train.batch_size == 2
    assert "gpu.train.batch_size=4 does nothing here" in capsys.readouterr().err


def test_the_blend_goes_from_the_base_to_the_tuned_voice(voice_run, run, tmp_path):
    np.testing.assert_allclose(said(run, blend=0), said(voice_run), atol=1e-5)
    np.testing.assert_allclose(said(run, blend=1), said(run), atol=1e-6)
    assert not main(["export", str(run), "--blend", "0.25", "-o", str(tmp_path / "blend.safetensors")])
    name, state = "output_filter.equaliser", state_at(run, 10)
    exported = tenuto.load(tmp_path / "blend.safetensors", "cpu").network.state_dict()
    assert state["generator"][name].any()
    torch.testing.assert_close(exported[name], state["generator"][name] / 4)
    for model, blend, message in [(run, 1.5, "goes from 0"), (voice_run, 0.5, "does not hold the weights of a base")]:
        with pytest.raises(tenuto.TenutoError, match=message):
            tenuto.load(model, "cpu", blend=blend)


@pytest.mark.parametrize("loss", ["rate", "duration"])
def test_duration_layers_that_no_stage_trained_count_as_missing(voice_run, data, tmp_path, loss):
    base = stored(voice_run / "checkpoints" / "final.pt")
    weights = base["state"]["generator"]
    lacking = [name for name in weights if name.startswith("durations.frames.")]
    base["state"]["generator"] = {name: weights[name] for name in weights.keys() - lacking}
    torch.save(base, tmp_path / "base.pt")
    finetune(tmp_path / "base.pt", data, tmp_path / "run", f"stages.rate.losses=[{loss}]")
    assert lacking and read_model(tmp_path / "run").network()[1] == (lacking if loss == "rate" else [])


def test_the_output_filter_is_exact_in_chunks(run):
    voice = tenuto.load(run, "cpu")
    model, latent = voice.network, torch.randn(4, 700)
    model.output_filter.output.weight.normal_(std=0.1)
    whole = model.decode(latent[None], model.embed(*torch.zeros(2, 1).long()).speaker)[0]
    np.testing.assert_allclose(np.concatenate(list(voice._synthesizer.decode([latent], 0))), whole, atol=1e-5)


@pytest.mark.parametrize(("log_gain", "factor"), [(-1, np.exp(-1)), (0.1, np.exp(0.1)), (1, 1.2)])
def test_the_varying_filter_cannot_make_a_frame_much_louder(log_gain, factor):
    output_filter, wave = OutputFilter(AudioSpec(), 4, 0).eval().requires_grad_(False), buzz(200)[None]
    output_filter.equaliser += np.log(2) / 10  # the equaliser may
    output_filter.output.bias[0] = 4 * log_gain
    filtered = output_filter(wave, torch.zeros(1, 4, wave.shape[1] // 256), None)
    torch.testing.assert_close(filtered[:, 2000:-2000], 2 * factor * wave[:, 2000:-2000], atol=1e-3, rtol=0)


def test_the_long_recipes_stages_warm_up_the_discriminators_and_then_train_everything(voice_run, data, tmp_path):
    stages = load_recipe("vits_finetune_long").to_dict()["stages"]
    added = [f"stages.{name}={json.dumps(stages[name] | {'steps': 2})}" for name in list(stages)[len(STAGES) :]]
    finetune(voice_run, data, tmp_path / "run", *added, "discriminators.log_stft={windows: [64], width: 0.25}")
    start, warm, end = (state_at(tmp_path / "run", step) for step in (12, 14, 16))
    assert not changed(start["generator"], warm["generator"])
    assert changed(start["discriminators"], warm["discriminators"]) == {"log_stft0"}
    assert changed(warm["generator"], end["generator"]) >= {"decoder", "posterior", "flow", "durations"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["stages.pitch.stpes=3"], r"Did you mean stages\.pitch\.steps"),
        (["stages.pich.steps=3"], r"stages\.pich\.parts is missing"),
        (["stages.posterior.data=recordings"], "needs `data: base`"),
        (["stages.timbre.control=true"], "another stage must follow"),
        (["stages.timbre.losses=[mel,adversarial]"], "both discriminators and a stage"),
        (["train.reconstruction_steps=5"], "train.reconstruction_steps would be ignored"),
        (["stages.pitch.steps=null"], "needs steps"),
        (["train.steps=99999"], r"lengthen a stage, as in stages\.timbre\.steps"),
    ],
)
def test_stages_that_cannot_work_are_refused(overrides, message):
    with pytest.raises(tenuto.TenutoError, match=message):
        load_recipe("vits_finetune", overrides)


def test_stages_need_a_base_and_parts_that_exist(voice_run, data, tmp_path):
    with pytest.raises(tenuto.TenutoError, match="Name the model to start from with --from"):
        finetune(None, data, tmp_path / "run")
    with pytest.raises(tenuto.TenutoError, match=r"stages\.rate\.parts: there is no part duration\. Did you mean dura"):
        finetune(voice_run, data, tmp_path / "run", "stages.rate.parts=[duration]")
    assert not (tmp_path / "run").exists()


def test_the_gpu_section_applies_on_a_gpu_and_loses_to_the_user(tmp_path):
    (mine := tmp_path / "mine.yaml").write_text("base: vocoder_finetune\ntrain: {steps: 7}\ngpu: {data: {segmnt: 1}}\n")
    for gpu in (False, True):
        with pytest.raises(tenuto.TenutoError, match=r"mine\.yaml:3: there is no key data\.segmnt"):
            load_recipe(mine, gpu=gpu)
    mine.write_text("base: vocoder_finetune\ngpu: {train: {steps: 7, batch_size: 9}}\n")
    assert (load_recipe(mine, gpu=True).train.batch_size, load_recipe(mine).train.batch_size) == (9, 4)
    assert load_recipe(mine, ["train.steps=8"], gpu=True).train.steps == 8


def test_best_pt_follows_the_score_of_the_test_sentences(voice_run, data, tmp_path, monkeypatch):
    """The scorers are stand-ins. MOS falls and similarity rises, and their weighted sum is best at the second."""
    validations = iter([(4.3, 0.6), (4.2, 0.8), (3.0, 0.9), (3.1, 0.9)])

    def summarise(sentences):
        assert sentences
        mos, similarity = next(validations)
        return sentence_scores.summarise_scores([{"val/tts_mos": mos, "val/similarity": similarity, "val/wer": 0.1}])

    monkeypatch.setattr(validation, "sentence_scorer", lambda *_: lambda *_: {})
    monkeypatch.setattr(validation, "summarise_scores", summarise)
    finetune(voice_run, data, tmp_path / "run")
    progress = stored(tmp_path / "run" / "checkpoints" / "best.pt")["progress"]
    assert (progress["step"], progress["best_by"], progress["best_score"]) == (6, "val/score", pytest.approx(8.0))


def buzz(pitch, seconds=1.0, top=8000, sample_rate=22050):
    time = torch.arange(int(seconds * sample_rate) // 256 * 256, dtype=torch.float64) / sample_rate
    wave = sum((2 * torch.pi * k * pitch * time).sin() / k for k in range(1, int(top / pitch) + 1))
    return (wave / wave.std()).float()


def test_speech_is_measured_in_hz_and_db():
    torch.manual_seed(0)
    wave = torch.cat([0.1 * buzz(125, top=4000), torch.zeros(11008)])
    pitch, level, snr, bandwidth = advice.measure([wave + 1e-3 * torch.randn(len(wave))], AudioSpec())
    assert (pitch, level, snr) == pytest.approx((125, -20, 40), abs=1)
    assert bandwidth == pytest.approx(4000, abs=150)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pitch": 110}, "10 semitones lower"),
        ({"snr": 15}, "noise is only 15 dB below"),
        ({"bandwidth": 4000}, "little above 4,000 Hz"),
        ({"bandwidth": 20000}, "it has nothing above 10,000 Hz"),
    ],
)
def test_a_poor_match_gets_one_warning(change, message):
    base = advice.Measures(pitch=200, level=-20, snr=40, bandwidth=10000)
    assert not advice.problems(base._replace(pitch=160, level=-30, snr=30), base)
    [problem] = advice.problems(base._replace(**change), base)
    assert message in problem


def test_perturbing_the_timbre_keeps_the_harmonics():
    torch.manual_seed(0)
    stft = STFT(AudioSpec())
    spectrogram = stft.magnitude(buzz(215.33)[None].repeat(8, 1))  # a harmonic in every tenth bin
    perturbed = perturb_timbre(spectrogram, stft.audio)
    harmonics = perturbed[:, 5:105, 40].reshape(8, 10, 10)
    assert (harmonics.argmax(2) == 5).all()
    assert harmonics[..., 5].log().std(0).min() > 0.1


@pytest.mark.parametrize("pitch", [70, 133.3, 440])
@pytest.mark.parametrize("sample_rate", [16000, 22050])
def test_the_pitch_tracker_finds_a_tone_and_not_noise(pitch, sample_rate):
    stft = STFT(replace(AudioSpec(), sample_rate=sample_rate))
    tone = buzz(pitch, top=4000, sample_rate=sample_rate)
    found, confidence = track_pitch(torch.stack([tone, torch.randn(len(tone))]), stft, 60, 500)
    assert found[0, 3:-3].tolist() == pytest.approx([pitch] * (found.shape[1] - 6), rel=0.005)
    assert confidence[1].mean() < 0.05 < confidence[0, 3:-3].min()


@pytest.mark.parametrize("durations", ["stochastic", "deterministic"])
def test_the_rate_loss_gives_sentences_the_length_of_their_recordings(durations):
    stage = "stages.rate={steps: 6, parts: [durations], losses: [rate], learning_rate: 1}"
    options = ["discriminators.mpd=null", "discriminators.light_scale=null", "delivery.duration_noise=0"]
    options += [stage, f"model.durations={durations}", "train.checkpointing=false"]
    gan = build_voice(*options)
    add_stage_losses(gan, load_recipe(TINY_VOICE, options))
    gan.task.select(("rate",))
    batch = [speech(frames=(200, 160), tokens=(41, 33))]
    losses = [gan(batch, 0, 5e-3)["loss/rate"] for _ in range(60)]
    assert min(losses[-10:]) < losses[0] / 10


def test_a_language_that_the_base_does_not_speak_is_refused_unless_the_command_names_it(voice_run, tmp_path, capsys):
    listing = write_voices(tmp_path / "clips", 5, ["anna"]) / "metadata.csv"
    finetune(voice_run, f"{listing},language=en-gb", tmp_path / "english", steps=1)
    assert "does not speak" not in capsys.readouterr().err
    listing.write_text(listing.read_text(encoding="utf-8").replace("en-us", "nl"), encoding="utf-8")
    with pytest.raises(tenuto.TenutoError, match=r"does not speak nl.*PATH,language=nl"):
        finetune(voice_run, listing, tmp_path / "run", steps=1)
    finetune(voice_run, f"{listing},language=nl", tmp_path / "run", steps=1)
    assert "does not speak nl" in capsys.readouterr().err
