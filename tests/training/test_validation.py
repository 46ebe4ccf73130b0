"""What validation and the monitor decide and report: val/mos, best.pt, and the warnings about a run's quality."""

import sys
from importlib.util import find_spec

import pytest
import soxr
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from tensorboard.plugins.hparams import metadata

import tenuto
from helpers import assert_identical, stored, tiny, train, train_voice, write_voices
from tenuto import mos
from tenuto.checkpoints.progress import Progress, read_metrics
from tenuto.checkpoints.reader import read_model
from tenuto.data.audio import read_whole
from tenuto.data.batches.shape import Shape
from tenuto.gan.plan import Plan
from tenuto.losses import LeastSquares
from tenuto.memory.planner import Planner
from tenuto.runtime.messages import TenutoError
from tenuto.training import monitor, selection, validation
from tenuto.training.sentence_scores import summarise_scores

AUTO = "train.mos=null"


@pytest.fixture
def opinions(monkeypatch):
    """The predictor counts as installed, and gives the values in this list in turn."""
    values = []
    monkeypatch.setattr(mos, "find_spec", lambda _: True)
    monkeypatch.setattr(mos, "mos_predictor", lambda: lambda *_: values.pop(0))
    monkeypatch.setattr(validation, "MOS_CLIPS", 1)
    return values


def best_step(run):
    return stored(run / "checkpoints/best.pt")["progress"]["step"]


def test_the_real_predictor_logs_val_mos_and_leaves_training_unchanged(corpus, tmp_path):
    pytest.importorskip("distillmos", reason="needs the mos extra")
    with_mos, without = (train(corpus, tmp_path / each, f"train.mos={each}", steps=2) for each in ("null", "false"))
    assert [1 <= line["val/mos"] <= 5 for line in read_metrics(tmp_path / "null") if "val/mel" in line] == [True] * 2
    assert not any("val/mos" in line for line in read_metrics(tmp_path / "false"))
    assert_identical(stored(with_mos)["state"], stored(without)["state"])


def test_the_real_scorers_score_the_test_sentences_and_choose_best_pt(tmp_path, monkeypatch):
    """An untrained voice makes no speech, so it is replaced: it says the speaker's own clip only at step 1."""
    pytest.importorskip("distillmos", reason="needs the mos extra")
    if not find_spec("resemblyzer"):
        pytest.skip("needs Resemblyzer")
    data = write_voices(tmp_path / "clips", clips=3, speakers=("anna",), seconds=(1.5, 2))
    own = read_whole(data / "wavs/1.wav", 8000)
    speech = iter([0 * own, own, soxr.resample(own, 2, 1)])
    monkeypatch.setattr(validation, "_speak", lambda *_: validation.Spoken("sentence", next(speech), [1]))
    monkeypatch.setattr(validation, "MOS_CLIPS", 1)
    options = (
        "train.score_sentences=true",
        "train.whisper=null",
        "train.validate_every=1",
        "text.test_sentences=[Hello]",
    )
    train_voice(data, tmp_path / "run", AUTO, *options, steps=2)

    silent, alike, higher = (line for line in read_metrics(tmp_path / "run") if "val/mel" in line)
    assert silent["val/similarity"] == 0 < higher["val/similarity"] < alike["val/similarity"]
    assert silent["val/tts_mos"] == pytest.approx(mos.mos_predictor()(0 * own, 8000), abs=0.05)
    assert alike["val/tts_mos"] == pytest.approx(mos.mos_predictor()(own, 8000), abs=1e-3)
    assert alike["val/score"] == pytest.approx(alike["val/tts_mos"] + 5 * alike["val/similarity"], abs=1e-3)
    assert higher["val/mel"] < alike["val/mel"]  # so the mel error would choose another step
    best = stored(tmp_path / "run/checkpoints/best.pt")["progress"]
    assert (best["step"], best["best_by"]) == (1, "val/score")


def test_val_score_weighs_the_scores_that_all_sentences_have():
    first = {"val/tts_mos": 4.0, "val/similarity": 0.6, "val/wer": 0.1}
    assert summarise_scores([first, first | {"val/wer": 0.3}])["val/score"] == pytest.approx(4 + 3 - 0.4)
    assert summarise_scores([first, {"val/tts_mos": 3.0, "val/similarity": 0.6}])["val/score"] == pytest.approx(6.5)


def test_best_follows_mos_across_resumes_until_the_user_says_otherwise(corpus, tmp_path, opinions, monkeypatch, capsys):
    run = tmp_path / "run"
    opinions += [3.0, 3.5, 3.2, 3.4]
    for steps in (6, 8):  # they validate at steps 0, 4 and 6, and then at 8
        train(corpus, run, AUTO, steps=steps)
    assert (best_step(run), opinions) == (4, [])

    monkeypatch.setattr(mos, "find_spec", lambda _: None)
    with pytest.raises(TenutoError, match=r"chooses best\.pt by val/mos.*pip install distillmos"):
        train(corpus, run, steps=9)
    assert best_step(run) == 4

    train(corpus, run, "train.mos=false", steps=10)
    assert "best.pt, from step 4, now has a val/mel of" in capsys.readouterr().out
    assert best_step(run) == 10


def test_the_mel_error_decides_among_scores_too_low_to_rank():
    progress = Progress(step=1, best_by="val/mos")
    validations = [(1.0, 2.3), (0.5, 1.9), (0.6, 2.4), (0.7, 2.8), (0.1, 2.7), (0.1, float("nan"))]
    chosen = [selection.record_scores(progress, {"val/mel": a, "val/mos": b}, 1, False) for a, b in validations]
    assert chosen == [True, True, False, True, False, False]


@pytest.mark.parametrize(("base", "is_replaced"), [(None, True), ("base", False)])
def test_the_mos_of_step_0_counts_only_for_pretrained_weights(base, is_replaced):
    progress = Progress(best_by="val/mos", base=base)
    selection.record_scores(progress, {"val/mel": 3.2, "val/mos": 2.61}, 0, False)
    assert selection.record_scores(progress, {"val/mel": 0.3, "val/mos": 2.45}, 3000, False) == is_replaced


def test_a_run_takes_up_the_mos_once_it_can_and_keeps_a_best_pt_that_scores_higher(corpus, tmp_path, opinions):
    run = tmp_path / "run"
    train(corpus, run, steps=4)
    opinions += [4.0, 3.0, 3.5]  # for best.pt, and for steps 4 and 6
    progress = stored(train(corpus, run, AUTO, steps=6))["progress"]
    assert (progress["best_by"], progress["best_score"], best_step(run)) == ("val/mos", 4, 4)


def test_without_a_score_of_its_sentences_a_voices_best_pt_is_the_latest_that_has_not_collapsed():
    progress = Progress()
    chosen = [selection.record_scores(progress, {"val/mel": mel}, 1, True) for mel in (0.5, 0.3, 0.3, 0.31, 0.6)]
    assert chosen == [True, True, True, True, False]


def test_a_predictor_that_fails_to_import_is_refused_only_if_it_was_asked_for(corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(mos, "find_spec", lambda _: True)
    monkeypatch.setitem(sys.modules, "distillmos", None)
    mos.mos_predictor.cache_clear()
    with pytest.raises(TenutoError, match="pip install distillmos"):
        train(corpus, tmp_path / "run", "train.mos=true")
    assert not (tmp_path / "run").exists()
    train(corpus, tmp_path / "run", AUTO, steps=1)
    assert "val/mos is left out" in capsys.readouterr().err


def test_the_planner_counts_the_predictor_only_in_the_memory_of_a_cpu():
    def counted(setting, process):
        planner = Planner(tiny(f"train.mos={setting}"), None, [Shape(4, 0, 0)], False, process)
        return planner.breakdown(Plan()).get("MOS predictor")

    assert [counted("true", 1e8), counted("false", 1e8), counted("true", None)] == [mos.MEMORY, None, None]


@pytest.mark.parametrize(("final", "step"), [(2.9, 1), (3.65, 2), (float("nan"), 1)])
def test_a_run_folder_gives_best_pt_if_that_leads_clearly(model, corpus, tmp_path, opinions, capsys, final, step):
    run = tmp_path / "run"
    opinions += [3.5, 3.7, final]
    train(corpus, run, AUTO, "train.validate_every=1", "train.discriminator_warmup_steps=0", base=model, steps=2)
    assert ("gives best.pt" in capsys.readouterr().out) == (step == 1)
    assert read_model(run).progress.step == step
    assert f"gives {'best.pt' if step == 1 else 'its last checkpoint'}, from step {step}" in capsys.readouterr().err
    given = tenuto.load(run, "cpu").network.state_dict()
    assert_identical(given, stored(run / f"checkpoints/step_{step:08d}.pt")["state"]["generator"])


@pytest.mark.parametrize(("best", "warnings"), [(0.52, 1), (0.8, 0)])
def test_discriminators_near_chance_get_one_warning(corpus, tmp_path, monkeypatch, capsys, best, warnings):
    calls = iter(range(10**6))  # the tiny recipe has four sub-discriminators, and the first is the best
    monkeypatch.setattr(LeastSquares, "correct", lambda _, real, __: real.new_tensor(0.5 if next(calls) % 4 else best))
    monkeypatch.setattr(monitor, "CHANCE_STEPS", 3)
    train(corpus, tmp_path / "run")
    assert capsys.readouterr().err.count("near chance") == warnings
    line = next(line for line in read_metrics(tmp_path / "run") if "loss/mel" in line)
    assert [line[f"accuracy/{name}"] for name in ("mpd0", "msd1")] == pytest.approx([best, 0.5])


def test_tensorboard_gets_the_hyperparameters(model):
    (events,) = (model / "tensorboard").iterdir()
    values = (value for event in EventFileLoader(str(events)).Load() for value in event.summary.value)
    (start,) = (value for value in values if value.tag == metadata.SESSION_START_INFO_TAG)
    hparams = metadata.parse_session_start_info_plugin_data(start.metadata.plugin_data.content).hparams
    assert hparams["train.ema"].number_value == 0.9
    assert (hparams["model.kind"].string_value, hparams["model.strides"].string_value) == ("hifigan", "[8, 4]")
